"""Trains on an image dataset and on one ten times as large, resumes each, and reports the peak memory.

Usage: python benchmarks/large_data.py [--gigabytes 0.5 5] [--steps 200]

Linux only. It needs two and a half times the largest dataset's size free in the temporary folder. The
frames are random, so nothing compresses. A start surveys the data, fills the buffer, trains an epoch with
the defaults and saves. A resume makes the rows again and trains another. Anonymous memory is the process's
RssAnon, read 50 times a second. Resident memory, its VmHWM, also counts the pages of mapped files.
"""

import argparse
import json
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import episodic_trainer as et

FRAME, LENGTH = (84, 84, 3), 500


def episodes(gigabytes: float) -> Iterator[et.Episode]:
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(LENGTH + 1, *FRAME), dtype=np.uint8)
    for _ in range(int(np.ceil(gigabytes * 1e9 / noise[1:].nbytes))):
        frames = noise + rng.integers(256, size=FRAME, dtype=np.uint8)
        yield et.Episode.from_arrays(
            frames, rng.integers(4, size=LENGTH), rng.random(LENGTH), action_space_size=4
        )


def peak_megabytes(command: list[str]) -> dict[str, int]:
    peaks, process = {'RssAnon': 0, 'VmHWM': 0}, subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        status = pathlib.Path(f'/proc/{process.pid}/status').read_text()
        for name, size in re.findall(r'(RssAnon|VmHWM):\s+(\d+) kB', status):
            peaks[name] = max(peaks[name], int(size) * 1024 // 10**6)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(process.returncode)
    return peaks


def measure(gigabytes: float, n_steps: int, folder: pathlib.Path) -> None:
    n_rows = et.write_episodes(episodes(gigabytes), folder / 'data') * LENGTH
    train = [sys.executable, '-m', 'episodic_trainer', 'train', f'--data={folder}/data']
    train += [f'--output_dir={folder}/run', f'--gin_param=SupervisedTrainer.n_steps_per_epoch={n_steps}']
    for epoch, name in enumerate(['start', 'resume'], 1):
        peaks = peak_megabytes([*train, f'--epochs={epoch}'])
        metrics = json.loads((folder / 'run/metrics.jsonl').read_text().splitlines()[-1])
        assert metrics['replay/rows'] + metrics.get('replay/validation_rows', 0) == n_rows
        saved = max((folder / 'run/checkpoints').glob('epoch-*')).stat().st_size
        times = ', '.join(f'{x} {metrics[f"time/{x}"]:.1f} s' for x in ('train', 'validate', 'vitals'))
        print(
            f'{n_rows * np.prod(FRAME) / 1e9:.2f} GB, {name}: {peaks["RssAnon"]} MB anonymous, '
            f'{peaks["VmHWM"]} MB resident, checkpoint {saved / 1e6:.1f} MB; {times}',
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--gigabytes', type=float, nargs='+', default=[0.5, 5])
    parser.add_argument('--steps', type=int, default=200)
    args = parser.parse_args()
    for gigabytes in args.gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            measure(gigabytes, args.steps, pathlib.Path(folder))


if __name__ == '__main__':
    main()
