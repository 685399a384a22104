"""Scales with round ticks."""

import dataclasses
import math
from collections.abc import Iterable

_SUFFIXES = ((1e9, 'B'), (1e6, 'M'), (1e3, 'k'))
_TINY = 1e-100


@dataclasses.dataclass(frozen=True)
class Scale:
    """A range of values, and the labels of its ticks by value."""

    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def percent(self, value: float) -> float:
        """Returns how far along the axis `value` lies."""
        if self.is_log:
            return 100 * math.log(value / self.low) / math.log(self.high / self.low)
        return 100 * (value - self.low) / (self.high - self.low)


def value_axis(values: Iterable[float], *, may_be_log: bool = False) -> Scale:
    """Returns an axis that holds the values. If allowed, it is logarithmic where they span over 50 times."""
    values = list(values) or [0.0]
    low, high = min(values), max(values)
    if may_be_log and low > _TINY and high > 50 * low:
        stride = math.ceil(math.log10(high / low) / 5)
        start, end = (stride * each for each in _widened(math.log10(low) / stride, math.log10(high) / stride))
        powers = (stride * each for each in _whole(start / stride, end / stride))
        ticks = {10.0**power: f'{10.0**power:,g}' if abs(power) < 4 else f'1e{power}' for power in powers}
        return Scale(10.0**start, 10.0**end, ticks, is_log=True)
    if high - low <= max(1e-6 * abs(high), _TINY):
        margin = abs(high) / 10 if abs(high) > _TINY else 1.0
        low, high = (low - margin if low else 0.0), high + margin
    if 0 < low < high / 4:
        low = 0.0
    step = _step(high - low, 5.5)
    start, end = _widened(low / step, high / step)
    return Scale(start * step, end * step, _labels(_whole(start, end), step))


def epoch_axis(epochs: Iterable[int]) -> Scale:
    """Returns an axis with whole ticks that ends with the data."""
    epochs = list(epochs) or [1]
    low, high = min(epochs), max(epochs)
    if low == high:
        return Scale(low - 1, high + 1, {low: f'{low:,}'})
    step = max(_step(high - low, 6 if high < 1000 else 4), 1)  # Long labels need more room.
    if step > 1 and low == 1:
        low = 0
    return Scale(low, high, _labels(_whole(low / step, high / step), step))


def _widened(start: float, end: float) -> tuple[float, float]:
    """Moves both ends out to whole numbers, unless that would add most of a step of emptiness."""
    below, above = math.floor(start), math.ceil(end)
    return below if start - below < 0.6 else start, above if above - end < 0.6 else end


def _whole(start: float, end: float) -> range:
    return range(math.ceil(start - 1e-6), math.floor(end + 1e-6) + 1)


def _step(span: float, most: float) -> float:
    """Returns the smallest of 1, 2 or 5 times a power of ten that cuts `span` into at most `most` parts."""
    power = 10.0 ** math.floor(math.log10(span / most))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * most >= span * (1 - 1e-9))


def _labels(multiples: range, step: float) -> dict[float, str]:
    ticks = [multiple * step for multiple in multiples]
    largest = max(map(abs, ticks))
    unit, suffix = next(
        (pair for pair in _SUFFIXES if step >= pair[0] / 2 and largest >= 5 * pair[0]), (1, '')
    )
    if not 1e-3 <= largest < 1e12:
        exponent = math.floor(math.log10(largest))
        unit, suffix = 10.0**exponent, f'e{exponent}'
    decimals = max(0, -math.floor(math.log10(step / unit) + 1e-9))
    return {tick: f'{tick / unit:,.{decimals}f}{suffix}' if tick else '0' for tick in ticks}
