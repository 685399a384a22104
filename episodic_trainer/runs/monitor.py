"""Judging a run's epochs: which is the best, whether the goal is met, and whether they still improve."""

import math
import numbers
import pathlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from episodic_trainer.core.errors import UsageError, wrong_value
from episodic_trainer.core.protocols import provides
from episodic_trainer.runs.directions import DeclaresDirections, Direction, Directions, usual_metric
from episodic_trainer.runs.metrics import check_metric
from episodic_trainer.runs.plateau import LONG_PATIENCE, is_plateau
from episodic_trainer.runs.schedules.timeline import STAGE

_ELO = 'rating/elo'


class Monitor:
    """Holds `Run`'s `goal`, `best_metric` and `directions`, and the best score so far.

    Args:
        watched: Further metrics that the run acts on, such as that of `EarlyStopping`.

    Attributes:
        has_turned: Whether the restored best epoch was chosen in the other direction, and so is void.
    """

    def __init__(
        self, goal: Any, best_metric: str | None, directions: Any, watched: Iterable[str | None]
    ) -> None:
        self.goal = {} if goal is None else goal
        if not isinstance(self.goal, dict) or not all(
            isinstance(name, str) and isinstance(value, numbers.Real) for name, value in self.goal.items()
        ):
            raise wrong_value('goal', "a dict of numbers, such as {'eval/return_mean': 495}", goal)
        self.best_metric = self._stated_metric = check_metric('best_metric', best_metric)
        self._watched = [name for name in (best_metric, *watched) if name]
        self.directions = self._stated = Directions.stated(directions, self._watched, self.goal)
        self._best_score: float | None = None
        self._best_stage = 1
        self.has_turned = False

    def find_directions(self, networks: Mapping[str, object], resumed_dir: pathlib.Path | None) -> None:
        """Adds to the stated directions those of earlier starts, and those that the networks declare."""
        declared: dict[str, Direction] = {STAGE: 'max'} if STAGE in self.goal else {}
        for name, network in networks.items():
            own = network.metric_directions() if provides(network, DeclaresDirections) else {}
            for group in ('train', 'valid'):
                prefix = f'{group}/{name}/' if name else f'{group}/'
                declared |= {prefix + metric: direction for metric, direction in own.items()}
        recorded = Directions.read(resumed_dir).known if resumed_dir else {}
        self.directions = self._stated.over(recorded).over(declared)
        one_sided = [name for name in self.goal if f'-{name}' not in self.goal]
        for metric in dict.fromkeys([*self._watched, *one_sided]):
            self.directions.warn_if_unsure(metric)

    def meets_goal(self, metrics: dict[str, Any]) -> bool:
        return bool(self.goal) and self.directions.meets(self.goal, metrics)

    def offer(self, metrics: dict[str, Any]) -> bool:
        """Takes the next epoch's metrics, and says whether it is now the best."""
        self.best_metric = self.best_metric or usual_metric(metrics)
        score = self.directions.score(self.best_metric, metrics)
        # Evaluations and ratings are always of the last stage. Any other metric starts anew in each.
        stage = 1 if re.match('-?(eval|rating)/', self.best_metric or '') else metrics.get(STAGE, 1)
        if score is None:
            return False
        if self._best_score is not None and (stage, score) < (self._best_stage, self._best_score):
            return False
        self._best_stage, self._best_score = stage, score
        return True

    def has_stalled(self, evaluated: Sequence[dict[str, Any]]) -> bool:
        """Says whether the run no longer improves, given the metrics of its evaluated epochs."""
        # The returns of self-play say nothing, and those against a fixed opponent soon reach their top.
        is_rated = bool(evaluated) and _ELO in evaluated[-1]
        metric = self._stated_metric or (_ELO if is_rated else self.best_metric)
        scores, errors = [], []
        for metrics in evaluated:
            if (score := self.directions.score(metric, metrics)) is not None:
                scores.append(score)
                errors.append(_standard_error(str(metric), metrics))
        return is_plateau(scores, errors) or (not scores and len(evaluated) >= LONG_PATIENCE)

    def get_state(self) -> dict[str, Any]:
        direction = self.best_metric and self.directions.of(self.best_metric)
        best = {'score': self._best_score, 'stage': self._best_stage}
        return {'metric': self.best_metric, 'direction': direction, **best}

    def set_state(self, state: dict[str, Any]) -> None:
        metric, score = state['metric'], state['score']
        if score is not None and self.best_metric not in (None, metric):
            raise UsageError(
                f"The run has kept its best network by '{metric}', so best_metric cannot become "
                f"'{self.best_metric}'. Leave it as it was, or choose a new folder."
            )
        self.best_metric = self.best_metric or metric
        # Version 0.1 saved no direction, and minimized only a loss or a name with a '-'.
        assumed = 'min' if re.fullmatch('-.*|.*loss', metric or '') else 'max'
        self.has_turned = score is not None and state.get('direction', assumed) != self.directions.of(metric)
        self._best_score = None if self.has_turned else score
        self._best_stage = state.get('stage', 1)


def _standard_error(metric: str, metrics: dict[str, Any]) -> float:
    """Returns that of an evaluation's mean, such as 'eval/return_mean', if it has a deviation; or else 0."""
    mean = re.fullmatch('-?(eval/.*)_mean', metric)
    deviation = (mean and metrics.get(f'{mean[1]}_std')) or 0.0
    n_episodes = metrics.get('eval/n_episodes') or math.inf
    return deviation / math.sqrt(n_episodes)
