"""From a run's epochs to one number, and from the seeds' numbers to an interval."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

from episodic_trainer.runs.directions import Direction, in_words

SCORES = ('last', 'mean', 'best')


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How a trial is scored. `Sweep` describes the fields."""

    metric: str
    maximize: bool
    score: str = 'last'
    window: int | None = None

    @property
    def direction(self) -> Direction:
        return 'max' if self.maximize else 'min'

    def __str__(self) -> str:
        span = f'its last {self.window} values' if self.window else 'all epochs'
        taken = 'last value' if self.score == 'last' else f'{self.score} of {span}'
        return f'{self.metric} ({taken}; {in_words(self.direction)})'

    def curve(self, epochs: Sequence[dict[str, Any]]) -> dict[int, float]:
        """Returns the metric by epoch, where it was logged. What is not a number becomes NaN."""
        values = {each['epoch']: each[self.metric] for each in epochs if self.metric in each}
        return {epoch: float(v) if isinstance(v, int | float) else math.nan for epoch, v in values.items()}

    def of(self, epochs: Sequence[dict[str, Any]]) -> float | None:
        """Returns the score, or `None` if the metric is missing or not finite."""
        values = list(self.curve(epochs).values())[-1 if self.score == 'last' else -(self.window or 0) :]
        if self.score == 'best':
            return (max if self.maximize else min)(filter(math.isfinite, values), default=None)
        return statistics.fmean(values) if values and all(map(math.isfinite, values)) else None


def mean_interval(values: Sequence[float]) -> tuple[float | None, float | None, float | None]:
    """Returns the mean and the ends of its 95% Student's t interval, which takes two values."""
    if len(values) < 2:
        return values[0] if values else None, None, None
    mean = statistics.fmean(values)
    margin = _t_95(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return mean, mean - margin, mean + margin


def _t_95(degrees: int) -> float:
    """Solves P(|T| < t) = 0.95 by bisection on the angle atan(t / √degrees), to do without SciPy."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        # The probability is ∫cos^(degrees − 1) up to the angle, as a share of that up to π/2.
        sin, cos = math.sin(angle), math.cos(angle)
        part, whole = (angle, math.pi / 2) if degrees % 2 else (sin, 1.0)
        for power in range(3 - degrees % 2, degrees, 2):
            part = (cos ** (power - 1) * sin + (power - 1) * part) / power
            whole *= (power - 1) / power
        low, high = (angle, high) if part < 0.95 * whole else (low, angle)
    return math.sqrt(degrees) * math.tan(low)
