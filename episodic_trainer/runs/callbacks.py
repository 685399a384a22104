"""Hooks into the epoch loop, for logging and for stopping early."""

import collections
import math
from typing import Any

from episodic_trainer.config.registry import MayChangeInRun, configurable
from episodic_trainer.core.errors import check_count, check_range, wrong_value
from episodic_trainer.core.hooks import state_holder
from episodic_trainer.runs.metrics import check_metric, warn_if_missing


class Callback:
    """The base class of callbacks, which a `Run` calls as it goes. Override the methods that you need.

    A plain function `(run, metrics)` can be used in place of a class that has only `on_epoch`. A callback
    with `get_state` and `set_state` is saved in checkpoints.
    """

    def on_start(self, run: Any) -> None:
        """Called with the `run` before its epochs. After a resume, `run.history` holds the earlier ones."""

    def on_epoch(self, run: Any, metrics: dict[str, Any]) -> None:
        """Called after each epoch, before it is saved.

        Args:
            run: The `Run`. Call `run.stop()` to end it.
            metrics: A copy of the epoch's metrics, by names such as 'train/loss'.
        """

    def on_end(self, run: Any) -> None:
        """Called with the `run` when it ends, also after an error or an interruption."""


class _Function(Callback):
    def __init__(self, function: Any) -> None:
        self.on_epoch = function  # type: ignore[method-assign]


def check_callbacks(callbacks: Any) -> list[Callback]:
    """Returns the user's `callbacks`, each with all three methods."""
    if not isinstance(callbacks, list | tuple) or not all(
        isinstance(each, Callback) or (callable(each) and not isinstance(each, type)) for each in callbacks
    ):
        expected = 'a list of Callback objects or functions (run, metrics)'
        raise wrong_value('callbacks', expected, callbacks, ' In gin: [@EarlyStopping(), @my_function].')
    return [each if isinstance(each, Callback) else _Function(each) for each in callbacks]


def stateful_callbacks(callbacks: Any) -> dict[str, Any]:
    """Returns those with state, named by their class, since the list may differ at a resume."""
    named, counts = {}, collections.Counter[str]()
    for callback in callbacks:
        if (holder := state_holder(callback)) is not None:
            kind = type(holder).__name__
            counts[kind] += 1
            named[f'callback {kind} {counts[kind]}'] = callback
    return named


@configurable
class EarlyStopping(Callback):
    """Stops the run once a metric has not improved for a while.

    Args:
        metric: The name of the metric to watch. A '-' before it says that lower is better. By default it is
            the run's `best_metric`.
        patience: The run stops once this many values in a row have failed to improve on the best before them.
        min_change: How much better a value must be to count as an improvement.
    """

    def __init__(
        self,
        metric: MayChangeInRun[str | None] = None,
        *,
        patience: MayChangeInRun[int] = 5,
        min_change: MayChangeInRun[float] = 0.0,
    ) -> None:
        self.metric = check_metric('metric', metric)
        self._patience = check_count('patience', patience)
        self._min_change = check_range('min_change', min_change)

    def on_start(self, run: Any) -> None:
        self._best, self._n_worse = -math.inf, 0
        for metrics in run.history:
            self._count(run, metrics)

    def on_epoch(self, run: Any, metrics: dict[str, Any]) -> None:
        if run.epoch == 1:
            warn_if_missing(self.metric, metrics, "EarlyStopping's metric")
        self._count(run, metrics)
        if self._n_worse >= self._patience:
            run.stop()

    def _count(self, run: Any, metrics: dict[str, Any]) -> None:
        value = run.score(self.metric or run.best_metric, metrics)
        if value is not None and value > self._best + self._min_change:
            self._best, self._n_worse = value, 0
        elif value is not None:
            self._n_worse += 1
