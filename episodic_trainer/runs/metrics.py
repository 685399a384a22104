"""An epoch's metrics: naming them, checking their names and timing the work."""

import collections
import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, suggestion, wrong_value
from episodic_trainer.core.protocols import Metrics


def prefixed(metrics: Any, *prefixes: str) -> dict[str, Any]:
    """Returns the metrics as plain numbers under longer names."""
    prefix = ''.join(f'{each}/' for each in prefixes if each)
    if not isinstance(metrics, dict) or not all(
        np.size(value) == 1 and np.asarray(value).dtype.kind in 'biuf' for value in metrics.values()
    ):
        raise UsageError(f"The '{prefix}' metrics must be a dict of numbers, but they are {metrics!r:.200}.")
    return {f'{prefix}{name}': np.asarray(value).item() for name, value in metrics.items()}


def check_metric(name: str, metric: Any) -> str | None:
    """Returns `metric`, which must be a metric's name or `None`."""
    if metric is not None and not isinstance(metric, str):
        raise wrong_value(name, "a name such as 'eval/return_mean'", metric)
    return metric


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
