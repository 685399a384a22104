"""Turns lines of metrics into curves that are short enough to draw.

A curve is a dict. 'epoch' and 'value' are its points, each the mean of up to 'window' logged values, and
'missing' counts the values that were logged as null. It may have a band, 'low' and 'high'.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from episodic_trainer.findings.facts import LARGEST

MAX_POINTS = 240
_NUMERIC = {float, int, bool, type(None)}

Curve = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class MetricValues:
    """One metric of one run: its finite values by rising epoch, and how many were not finite."""

    epochs: np.ndarray
    values: np.ndarray
    missing: int = 0


def columns(
    lines: Iterable[dict[str, Any]], keep: Callable[[str], bool] | None = None
) -> dict[str, MetricValues]:
    """Returns a run's numeric metrics by name: all, or those that `keep` accepts."""
    lines = [line for _, line in sorted({line['epoch']: line for line in lines}.items())]
    result = {}
    for name in filter(keep, dict.fromkeys(itertools.chain.from_iterable(lines))):
        held = [line for line in lines if type(line.get(name, '')) in _NUMERIC]
        if held and name != 'epoch':
            epochs, values = (np.array([line[key] for line in held], float) for key in ('epoch', name))
            known = np.abs(values) < LARGEST  # `None` has become NaN.
            result[name] = MetricValues(epochs[known], values[known], int((~known).sum()))
    return result


def run_curve(column: MetricValues) -> Curve:
    """Returns one run's curve. Where points are merged, a band spans them, so that no spike is lost."""
    curve, starts, sizes = _windows(column.epochs, column.missing, MAX_POINTS)
    curve['value'] = (np.add.reduceat(column.values, starts) / sizes).tolist()
    if curve['window'] > 1:
        curve['low'] = np.minimum.reduceat(column.values, starts).tolist()
        curve['high'] = np.maximum.reduceat(column.values, starts).tolist()
    return curve


def seeds_curve(seeds: Sequence[MetricValues], max_points: int = MAX_POINTS) -> Curve:
    """Returns the mean over seeds, with a band of one standard error either way, and their count in 'seeds'.

    A seed is interpolated between its own points, so that it does not drop out at an epoch in which only
    another was evaluated. It is never continued past its ends.
    """
    epochs = np.unique(np.concatenate([seed.epochs for seed in seeds]))
    curve, starts, _ = _windows(epochs, sum(seed.missing for seed in seeds), max_points)
    if not len(epochs):
        return curve | {'value': []}
    values = np.ma.masked_invalid(
        [np.interp(epochs, s.epochs, s.values, left=np.nan, right=np.nan) for s in seeds if len(s.epochs)]
    )  # [seed, epoch]
    counts = np.add.reduceat(~np.ma.getmaskarray(values), starts, axis=1, dtype=int)
    means = np.ma.divide(np.add.reduceat(values.filled(0), starts, axis=1), counts)  # [seed, window]
    mean, count = means.mean(0), means.count(0)
    # The band can reach the outermost seed but not pass it. Rounding must not leave 1e-17 in place of 0.
    error = (1 + 1e-12) * means.std(0) / np.sqrt(np.maximum(count - 1, 1))
    low, high = np.maximum(mean - error, means.min(0)), np.minimum(mean + error, means.max(0))
    summary = {'value': mean, 'low': low, 'high': high, 'seeds': count}
    return curve | {name: each.tolist() for name, each in summary.items()}


def _windows(epochs: np.ndarray, missing: int, max_points: int) -> tuple[Curve, np.ndarray, np.ndarray]:
    """Returns a curve that lacks its values, and the starts and sizes of the runs of points to merge."""
    length = len(epochs)
    # The first and last points stay as they are.
    size = math.ceil((length - 2) / (max_points - 2)) if length > max_points else 1
    starts = np.unique([0, *range(1, length, size), length - 1]) if length else np.zeros(0, int)
    sizes = np.diff(starts, append=length)
    middles = [int(epoch) for epoch in epochs[starts + sizes // 2]]
    return {'window': int(sizes.max(initial=1)), 'missing': missing, 'epoch': middles}, starts, sizes
