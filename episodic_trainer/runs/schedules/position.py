"""How far a run has got, for the code that it calls here and on workers, and what that code has read."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from episodic_trainer.core.errors import UsageError
from episodic_trainer.parallel.pool import WorkerPool


class Position(NamedTuple):
    """All that a scheduled value may depend on.

    Attributes:
        epoch: The one under way, from 1.
        steps: The environment steps that the epochs before it have collected.
        stage: Of the curriculum, from 1; `None` for the last.
    """

    epoch: int = 1
    steps: int = 0
    stage: int | None = None


class ScheduleReading(NamedTuple):
    """A call of `from_schedule` in a gin `scope`. Its values are extreme at `landmarks`."""

    scope: tuple[str, ...]
    landmarks: tuple[Position, ...]
    name: str | None
    value: float


class CurriculumReading(NamedTuple):
    """A call of `from_curriculum` in a gin `scope`. Each stage but the last has a threshold."""

    scope: tuple[str, ...]
    metric: str
    thresholds: tuple[float, ...]

    @property
    def landmarks(self) -> tuple[Position, ...]:
        return tuple(Position(stage=stage) for stage in range(1, len(self.thresholds) + 2))


@dataclasses.dataclass
class Moment:
    """A position, and the readings that were taken at it, in their order and without repeats."""

    position: Position
    readings: dict[ScheduleReading | CurriculumReading, None] = dataclasses.field(default_factory=dict)


_moment = contextvars.ContextVar[Moment | None]('moment', default=None)


def present() -> Moment | None:
    """Returns the moment of the innermost `at`, if there is one."""
    return _moment.get()


@contextlib.contextmanager
def at(position: Position) -> Iterator[Moment]:
    """Inside it, schedules and curricula have their values of `position`."""
    token = _moment.set(moment := Moment(position))
    try:
        yield moment
    finally:
        _moment.reset(token)


def now() -> Moment:
    """Returns the present moment, or outside a run one at the start."""
    return present() or Moment(Position())


@contextlib.contextmanager
def at_last_stage() -> Iterator[None]:
    """Inside it, the position is the present one in all but its stage. What is read counts for both."""
    outer = now()
    with at(outer.position._replace(stage=None)) as moment:
        yield
    outer.readings |= moment.readings


def at_landmarks(make: Callable[[], Any], moment: Moment) -> Iterator[tuple[str, Any]]:
    """Calls `make` at the landmarks of what `moment` has read, and yields each in words with the result."""
    for position in dict.fromkeys(each for reading in moment.readings for each in reading.landmarks):
        count = f'step {position.steps}' if position.steps else f'epoch {position.epoch}'
        place = f'stage {position.stage} of the curriculum' if position.stage else f'{count} of the schedule'
        try:
            with at(position):
                made = make()
        except (ValueError, TypeError, AssertionError) as error:
            raise UsageError(f'At {place}: {error}') from error
        yield place, made


class Relay:
    """Stands in for a `WorkerPool`, or for none. Jobs run at a moment's position, and add to its readings."""

    def __init__(self, pool: WorkerPool | None, moment: Moment) -> None:
        self._pool, self._moment = pool, moment

    def prepare(self, function: Callable[..., Any], name: str, shared: Any) -> Callable[..., Any]:
        job = functools.partial(_call_at, self._moment.position, function)
        send = None if self._pool is None else self._pool.prepare(job, name, shared)

        def submit(*arguments: Any) -> Callable[[], Any]:
            wait = send(*arguments) if send else functools.partial(job, shared, *arguments)
            return functools.partial(self._result, wait)

        return submit

    def _result(self, wait: Callable[[], tuple[Any, Moment]]) -> Any:
        result, moment = wait()
        self._moment.readings |= moment.readings
        return result


def _call_at(position: Position, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Moment]:
    with at(position) as moment:
        return function(*arguments), moment
