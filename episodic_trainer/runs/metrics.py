"""An epoch's metrics: naming them, comparing them and timing the work."""

import collections
import contextlib
import math
import numbers
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, suggestion
from episodic_trainer.core.protocols import AGENT, Metrics

_USUAL_METRICS = (
    'eval/return_mean',
    'valid/loss',
    f'valid/{AGENT}/loss',
    'collect/return_mean',
    'train/loss',
)


def prefixed(metrics: Any, *prefixes: str) -> dict[str, Any]:
    """Returns the metrics as plain numbers under longer names."""
    prefix = ''.join(f'{each}/' for each in prefixes if each)
    if not isinstance(metrics, dict) or not all(
        np.size(value) == 1 and np.asarray(value).dtype.kind in 'biuf' for value in metrics.values()
    ):
        raise UsageError(f"The '{prefix}' metrics must be a dict of numbers, but they are {metrics!r:.200}.")
    return {f'{prefix}{name}': np.asarray(value).item() for name, value in metrics.items()}


def usual_metric(metrics: dict[str, Any]) -> str | None:
    """Returns the metric by which a run is judged if nobody has chosen one."""
    return next((name for name in _USUAL_METRICS if name in metrics), None)


def check_metric(name: str, metric: Any) -> str | None:
    """Returns `metric`, which must be a metric's name or `None`."""
    if metric is not None and not isinstance(metric, str):
        raise UsageError(f"{name} must be a name such as 'eval/return_mean', but it is {metric!r:.80}.")
    return metric


def score(metric: str | None, metrics: dict[str, Any]) -> float | None:
    """Returns the metric, negated if less is better: if its name begins with '-' or ends in 'loss'."""
    value = metrics.get(metric.removeprefix('-')) if metric else None
    if metric is None or value is None or not math.isfinite(value):
        return None
    return _sign(metric) * value


def _sign(metric: str) -> int:
    return -1 if metric.startswith('-') or metric.endswith('loss') else 1


def check_goal(goal: Any) -> dict[str, float]:
    """Returns `goal`, which must be a dict of numbers; an empty one for `None`."""
    if goal is not None and not (
        isinstance(goal, dict)
        and all(isinstance(name, str) and isinstance(value, numbers.Real) for name, value in goal.items())
    ):
        raise UsageError(
            f"goal must be a dict of numbers, such as {{'eval/return_mean': 495}}, not {goal!r}."
        )
    return goal or {}


def meets(goal: dict[str, float], metrics: dict[str, Any]) -> bool:
    """Says whether every metric of `goal` is at least as good as its value there."""
    return all(
        (value := score(name, metrics)) is not None and value >= _sign(name) * wanted
        for name, wanted in goal.items()
    )


class BestScore:
    """The best `score` so far of a metric, which is by default the run's `usual_metric`."""

    def __init__(self, metric: str | None) -> None:
        self.metric = check_metric('best_metric', metric)
        self._score: float | None = None

    def offer(self, metrics: dict[str, Any]) -> bool:
        """Takes the next epoch's metrics, and says whether it is now the best."""
        self.metric = self.metric or usual_metric(metrics)
        value = score(self.metric, metrics)
        if value is None or (self._score is not None and value < self._score):
            return False
        self._score = value
        return True

    def get_state(self) -> dict[str, Any]:
        return {'metric': self.metric, 'score': self._score}

    def set_state(self, state: dict[str, Any]) -> None:
        if state['score'] is not None and self.metric not in (None, state['metric']):
            raise UsageError(
                f"The run has kept its best network by '{state['metric']}', so best_metric cannot become "
                f"'{self.metric}'. Leave it as it was, or choose a new folder."
            )
        self.metric, self._score = self.metric or state['metric'], state['score']


def warn_if_missing(metric: str | None, metrics: dict[str, Any], role: str) -> None:
    """Points out a metric that the first epoch did not give."""
    if metric is not None and (name := metric.removeprefix('-')) not in metrics:
        warnings.warn(
            f"{role} '{name}' is not a metric of this run.{suggestion(name, metrics)}", stacklevel=1
        )


class Stopwatch:
    """Adds up the seconds spent on each kind of work. Those of an inner block count for it alone."""

    def __init__(self) -> None:
        self._seconds: Metrics = collections.defaultdict(float)
        self._total = 0.0

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start, before = time.perf_counter(), self._total
        yield
        seconds = time.perf_counter() - start - (self._total - before)
        self._seconds[name] += seconds
        self._total += seconds

    def read(self) -> Metrics:
        """Returns the seconds since the last reading, with their sum as 'epoch'."""
        seconds = self._seconds | {'epoch': sum(self._seconds.values())}
        self._seconds.clear()
        return seconds
