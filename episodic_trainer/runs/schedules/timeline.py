"""A run's side of schedules and curricula: its position, the values that it logs, and the next stage."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from episodic_trainer.config.referrers import callers, referrers
from episodic_trainer.core.errors import UsageError
from episodic_trainer.runs.directions import Directions
from episodic_trainer.runs.metrics import warn_if_missing
from episodic_trainer.runs.schedules.position import CurriculumReading, Moment, Position, ScheduleReading, at

STAGE = 'curriculum/stage'


class Timeline:
    """Follows one start of a run.

    Args:
        state: The checkpoint that it resumes from, or `{}`.
        history: The metrics up to there.
        is_asynchronous: Whether each epoch's episodes are played before the epoch before it has ended.
    """

    def __init__(
        self, state: dict[str, Any], history: Sequence[dict[str, Any]], is_asynchronous: bool
    ) -> None:
        n_steps = sum(metrics.get('collect/steps', 0) for metrics in history)
        self._next = Position(*state.get('next_position', (state.get('epoch', 0) + 1, n_steps, 1)))
        self._moment = Moment(Position(*state.get('position', ())))
        self._is_asynchronous, self._has_old_episodes = is_asynchronous, False

    @contextlib.contextmanager
    def next_epoch(self) -> Iterator[None]:
        """Inside it, schedules have the values of the next epoch."""
        with at(self._next) as self._moment:
            yield

    @property
    def _curriculum(self) -> CurriculumReading | None:
        found = [each for each in self._moment.readings if isinstance(each, CurriculumReading)]
        if len({(each.metric, each.thresholds) for each in found}) > 1:
            raise UsageError(
                'A run has one curriculum, so every use of from_curriculum needs as many stages, and the '
                'same metric and advance_at.'
            )
        return found[0] if found else None

    @property
    def n_stages_left(self) -> int | None:
        """How many come after the present one; `None` if this epoch has shown no curriculum."""
        curriculum = self._curriculum
        return curriculum and max(len(curriculum.thresholds) + 1 - (self._moment.position.stage or 1), 0)

    def metrics(self) -> dict[str, Any]:
        """Returns the stage, and the values that this epoch has read so far."""
        metrics: dict[str, Any] = {STAGE: self._moment.position.stage} if self._curriculum else {}
        values: dict[tuple[str, float], None] = {}
        for reading in self._moment.readings:
            if isinstance(reading, ScheduleReading):
                labels = [each.label for each in callers(referrers('from_schedule'), reading.scope)]
                values[reading.name or [*labels, 'value'][0], reading.value] = None
        for name, value in values:
            keys = (f'schedule/{name}' + f'_{number}' * (number > 1) for number in itertools.count(1))
            metrics[next(key for key in keys if key not in metrics)] = value
        return metrics

    def advance(self, metrics: dict[str, Any], directions: Directions) -> None:
        """Ends the epoch that gave these metrics."""
        epoch, steps, stage = self._moment.position
        curriculum, is_passed = self._curriculum, False
        if curriculum and stage and self.n_stages_left and not self._has_old_episodes:
            metric = curriculum.metric
            named = metric if directions.is_sure(metric) else _as_evaluation(metric)
            if epoch == 1:
                warn_if_missing(metric, metrics, "The curriculum's metric")
                directions.warn_if_unsure(named)
            goal = {metric: curriculum.thresholds[stage - 1]}
            is_passed = Directions({metric: directions.of(named)}).meets(goal, metrics)
        self._has_old_episodes = is_passed and self._is_asynchronous
        self._next = Position(epoch + 1, steps + metrics.get('collect/steps', 0), (stage or 1) + is_passed)
        if epoch == 1:
            self._warn_of_unfollowed()

    def _warn_of_unfollowed(self) -> None:
        for name, kind in (('from_schedule', ScheduleReading), ('from_curriculum', CurriculumReading)):
            bound = referrers(name)
            scopes = [each.scope for each in self._moment.readings if isinstance(each, kind)]
            followed = {each for scope in scopes for each in callers(bound, scope)}
            if keys := [each.key for each in bound if each not in followed]:
                warnings.warn(
                    f'{name} cannot change {", ".join(keys)}, which the run reads only once or not at all. '
                    "It changes the arguments of Experiment's agents, and of what is called in every epoch.",
                    stacklevel=1,
                )

    def of_present_stage(self, history: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the epochs of the stage that comes next, with its own evaluations as their 'eval/...'."""
        return [
            metrics | {_as_evaluation(name): value for name, value in metrics.items() if name[:6] == 'stage/'}
            for metrics in history
            if metrics.get(STAGE, self._next.stage) == self._next.stage
        ]

    def get_state(self) -> dict[str, Any]:
        return {'position': list(self._moment.position), 'next_position': list(self._next)}


def _as_evaluation(metric: str) -> str:
    return re.sub('^stage/', 'eval/', metric)
