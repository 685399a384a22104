"""Random and TPE search, and early stopping, by Optuna.

Its studies live in memory only, and are told again what the sweep's folder holds. So there is one record of
the sweep, which a kill cannot put out of step with a second.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.config.bindings import canonical
from episodic_trainer.support.imports import import_extra
from episodic_trainer.sweeps.grid import Grid, GridAxis, Point

SEARCHES = ('grid', 'random', 'tpe')
_TPE_SAMPLES, _SAMPLES = 5, 1000


def import_optuna() -> Any:
    return import_extra('optuna', 'optuna', 'Random search, TPE search or early stopping')


@contextlib.contextmanager
def _quiet_study(optuna: Any, maximize: bool) -> Iterator[Any]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action='ignore', category=optuna.exceptions.ExperimentalWarning):
            yield optuna.create_study(direction='maximize' if maximize else 'minimize')
    finally:
        optuna.logging.set_verbosity(level)


class Search:
    """Proposes points of the grid. A proposal depends only on the seed and on what has been tried."""

    def __init__(self, kind: str, grid: Grid, maximize: bool, n_startup: int, seed: int) -> None:
        self._optuna = import_optuna()
        self._kind, self._maximize = kind, maximize
        self._n_startup, self._seed = n_startup, seed
        self._axes = {' '.join(sorted(axis.keys)): axis for axis in grid.axes}
        self._space = {name: self._distribution(self._axes[name]) for name in sorted(self._axes)}

    def _distribution(self, axis: GridAxis) -> Any:
        kinds, span = self._optuna.distributions, axis.range
        if span is None:
            return kinds.CategoricalDistribution(range(len(axis.rows)))
        kind = kinds.IntDistribution if span.is_whole else kinds.FloatDistribution
        return kind(span.low, span.high, log=span.log)

    def propose(self, tried: Sequence[tuple[Point, float | None]]) -> Point | None:
        """Returns a point that is new, or `None` if none is left.

        Args:
            tried: The points so far, with their scores: `None` while one runs, and NaN if it failed or was
                stopped, which counts as the worst so far.
        """
        optuna, known = self._optuna, {canonical(point) for point, _ in tried}
        seed = int(np.random.default_rng([self._seed, len(tried)]).integers(2**31))
        with _quiet_study(optuna, self._maximize) as study:
            study.sampler = optuna.samplers.RandomSampler(seed)
            if self._kind == 'tpe':
                study.sampler = optuna.samplers.TPESampler(
                    seed=seed, n_startup_trials=self._n_startup, multivariate=True, constant_liar=True
                )
                study.add_trials([self._trial(point, score) for point, score in tried])
            for attempt in range(_SAMPLES):
                if attempt == _TPE_SAMPLES:  # It keeps naming what has been tried.
                    study.sampler = optuna.samplers.RandomSampler(seed)
                point = self._point(study.ask(self._space).params)
                if canonical(point) not in known:
                    return point
        return None

    def _trial(self, point: Point, score: float | None) -> Any:
        states = self._optuna.trial.TrialState
        state = states.RUNNING if score is None else states.PRUNED if math.isnan(score) else states.COMPLETE
        return self._optuna.trial.create_trial(
            state=state,
            value=score if state == states.COMPLETE else None,
            params={name: axis.coordinate(point) for name, axis in self._axes.items()},
            distributions=self._space,
        )

    def _point(self, parameters: dict[str, Any]) -> Point:
        point: Point = {}
        for name, axis in self._axes.items():
            value, span = parameters[name], axis.range
            if span is None:
                point.update(zip(axis.keys, axis.rows[value], strict=True))
            else:  # Fewer digits read better, unless the range needs them.
                short = value if span.is_whole else float(f'{value:.4g}')
                point[name] = short if abs(short - value) < (span.high - span.low) / 1000 else value
                point[name] = min(max(point[name], span.low), span.high)
        return point


class MedianRule:
    """Stops a trial whose best value so far is worse than the median of the finished ones at that epoch."""

    def __init__(self, maximize: bool, n_startup: int, grace_epochs: int) -> None:
        self._optuna = import_optuna()
        self._pruner = self._optuna.pruners.MedianPruner(n_startup, n_warmup_steps=grace_epochs)
        with _quiet_study(self._optuna, maximize) as study:
            self._study = study

    def add_finished(self, curve: dict[int, float]) -> None:
        self._study.add_trial(self._optuna.trial.create_trial(value=0.0, intermediate_values=curve))

    def stopping_epoch(self, curve: dict[int, float], after: int) -> int | None:
        """Returns the first epoch later than `after` at which the trial should stop, if there is one."""
        trial = self._optuna.trial
        for epoch in (epoch for epoch in curve if epoch > after):
            so_far = {each: value for each, value in curve.items() if each <= epoch}
            with warnings.catch_warnings(action='ignore', category=RuntimeWarning):  # NumPy's, about NaN.
                state = trial.create_trial(state=trial.TrialState.RUNNING, intermediate_values=so_far)
                if self._pruner.prune(self._study, state):
                    return epoch
        return None
