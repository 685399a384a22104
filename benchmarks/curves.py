"""Draws learning curves from runs' metrics.jsonl: a panel for each metric, and a line for each run.

python benchmarks/curves.py RUN [RUN ...] --metrics eval/return_mean train/loss --output curves.png
"""

import argparse
import itertools
import json
import pathlib
from collections.abc import Sequence
from typing import Any


def read_metrics(run: str) -> list[dict[str, Any]]:
    """Returns a run's lines, with the 'minutes' so far added. A line still being written is left out."""
    path = pathlib.Path(run)
    lines = (path / 'metrics.jsonl' if path.is_dir() else path).read_text(encoding='utf-8').split('\n')[:-1]
    rows = [json.loads(line) for line in lines]
    seconds = itertools.accumulate(row.get('time/epoch', 0.0) for row in rows)
    return [row | {'minutes': total / 60} for row, total in zip(rows, seconds, strict=True)]


def curve(rows: Sequence[dict[str, Any]], x: str, metric: str, smooth: int = 1) -> tuple[list, list]:
    """Returns the points that have both, each y being the mean of the latest `smooth`."""
    points = [row for row in rows if row.get(x) is not None and row.get(metric) is not None]
    windows = (points[max(0, index + 1 - smooth) : index + 1] for index in range(len(points)))
    return [row[x] for row in points], [sum(row[metric] for row in rows) / len(rows) for rows in windows]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument('runs', nargs='+', metavar='RUN', help="a run's folder, or its metrics.jsonl")
    parser.add_argument('--metrics', nargs='+', default=['eval/return_mean'], metavar='NAME')
    parser.add_argument('--labels', nargs='+', metavar='TEXT', help="one for each run; its folder's name")
    parser.add_argument('--x', default='minutes', metavar='NAME', help='minutes (default), or any metric')
    parser.add_argument('--smooth', type=int, default=1, metavar='N', help='average the latest N points')
    parser.add_argument('--title', metavar='TEXT')
    parser.add_argument('--output', required=True, metavar='PNG')
    args = parser.parse_args(argv)
    labels = args.labels or [pathlib.Path(run).name for run in args.runs]
    if len(labels) != len(args.runs) or args.smooth < 1:
        parser.error('Give one label for each run, and a --smooth of at least 1.')
    try:
        runs = [read_metrics(run) for run in args.runs]
    except (OSError, ValueError) as error:
        parser.error(f'The metrics cannot be read: {error}')
    known = sorted({name for rows in runs for row in rows for name in row})
    if missing := [name for name in (args.x, *args.metrics) if name not in known]:
        parser.error(f'No run has {", ".join(missing)}. They have: {", ".join(known)}.')

    from matplotlib.figure import Figure

    figure = Figure((4 * len(args.metrics), 3), layout='constrained')
    panels = figure.subplots(1, len(args.metrics), squeeze=False)[0]
    for axes, metric in zip(panels, args.metrics, strict=True):
        for rows, label in zip(runs, labels, strict=True):
            axes.plot(*curve(rows, args.x, metric, args.smooth), label=label)
        axes.set(xlabel=args.x, title=metric)
        axes.grid(alpha=0.3)
        axes.spines[['top', 'right']].set_visible(False)
    if len(runs) > 1:
        panels[0].legend(frameon=False)
    if args.title:
        figure.suptitle(args.title)
    pathlib.Path(args.output).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output, dpi=90)


if __name__ == '__main__':
    main()
