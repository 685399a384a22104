"""Photographs the top of a run's or a sweep's report for the docs, with a Chromium on PATH.

python benchmarks/pictures.py RUN|SWEEP --output docs/images/run.png
"""

import argparse
import os
import pathlib
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

from PIL import Image, ImageChops

import episodic_trainer as et

BROWSERS = ('chromium', 'chromium-browser', 'google-chrome')
OFFLINE = (
    '--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking '
    '--disable-component-update --disable-sync --hide-scrollbars'
)
WIDTH, SCALE, MARGIN = 1000, 1.6, 20

# Of a run, one row: the first result and two heads' losses. Of a sweep, the ranking above two results.
COMPACT = f"""<style>
h2, .key, .time, details, .curves > :not(#results), main > section:not(#ranking, #results, #losses),
main > #results .card:nth-child(n + 2), #losses .card:nth-last-child(n + 3),
#results .card:nth-child(n + 3) {{ display: none; }}
main {{ display: grid; grid-template-columns: 1.7fr 1fr 1fr; gap: 12px; padding: {MARGIN}px; }}
main > :is(#results, #losses), main > section > .cards {{ display: contents; }}
header, #ranking, .curves {{ grid-column: 1 / -1; }}
section {{ margin: 0; }}
.about {{ margin: 0 0 6px; }}
.card {{ grid-column: auto !important; --height: 170px !important; }}
</style></head>"""

# Of a run on data, the predicted and the demonstrated actions of one episode.
ACTIONS = f"""<style>
header, h2, main > :not(#actions), details:not([open]) {{ display: none; }}
main {{ padding: {MARGIN}px; }}
section {{ margin: 0; }}
.card {{ --height: 200px !important; }}
</style></head>"""


def photograph(browser: str, path: str, output: pathlib.Path, style: str = COMPACT) -> None:
    """Saves the picture of the report of `path`, cut off under its last chart."""
    with tempfile.TemporaryDirectory() as scratch:
        page, shot = et.write_report(path, scratch), pathlib.Path(scratch, 'shot.png')
        page.write_text(page.read_text('utf-8').replace('</head>', style, 1), 'utf-8')
        flags = [f'--user-data-dir={scratch}/profile', f'--screenshot={shot}', f'--window-size={WIDTH},2000']
        flags += [f'--force-device-scale-factor={SCALE}', '--blink-settings=preferredColorScheme=1']
        if hasattr(os, 'geteuid') and os.geteuid() == 0:
            flags.append('--no-sandbox')  # Chromium does not start as root otherwise.
        command = [browser, *OFFLINE.split(), *flags, page.as_uri()]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if not shot.exists():
            raise SystemExit(f'{browser} took no picture:\n{result.stderr[-2000:]}')
        image = Image.open(shot).convert('RGB')
    background = Image.new('RGB', image.size, image.getpixel((0, 0)))
    bottom = ImageChops.difference(image, background).getbbox()[3] + round(MARGIN * SCALE)
    output.parent.mkdir(parents=True, exist_ok=True)
    image.crop((0, 0, image.width, min(bottom, image.height))).quantize().save(output, optimize=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument('path', metavar='RUN|SWEEP')
    parser.add_argument('--output', required=True, type=pathlib.Path, metavar='PNG')
    parser.add_argument('--actions', action='store_true', help='of a run on data, show its actions instead')
    args = parser.parse_args(argv)
    browser = next(filter(None, map(shutil.which, BROWSERS)), None)
    if browser is None:
        parser.error(f'None of {", ".join(BROWSERS)} is on PATH. Install Chromium.')
    try:
        photograph(browser, args.path, args.output, ACTIONS if args.actions else COMPACT)
    except et.UsageError as error:
        parser.error(str(error))


if __name__ == '__main__':
    main()
