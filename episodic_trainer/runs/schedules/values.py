"""The functions that give a schedule's or a curriculum's present value."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from episodic_trainer.config.active import Arguments
from episodic_trainer.config.registry import MayChangeInRun, configurable
from episodic_trainer.config.scopes import current_scope
from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range, wrong_value
from episodic_trainer.runs.schedules.position import (
    CurriculumReading,
    Moment,
    Position,
    ScheduleReading,
    now,
    present,
)


@configurable
def from_schedule(
    points: Mapping[int, float] | Callable[[int], float] | None = None,
    *,
    by: str = 'epoch',
    stepwise: bool = False,
    name: str | None = None,
) -> Any:
    """Returns a number for the run's present epoch, as in `PolicyAgent.epsilon = @from_schedule()`.

    Args:
        points: The values at some counts, such as `{1: 1.0, 20: 0.05}`. The first and the last value also
            hold before and after. If all values are integers, so is the result. It may also be a function of
            the count, such as a `LinearSchedule`.
        by: What is counted: 'epoch', from 1, or the environment 'steps' collected before this epoch.
        stepwise: Whether each value holds until the next point. Otherwise values are interpolated linearly.
        name: The value is logged as 'schedule/NAME'. By default it is the gin scope or the bound parameter.
    """
    check_choice('by', by, ('epoch', 'steps'))
    moment = _moment_for(from_schedule, 'points')
    count = getattr(moment.position, by)
    counts, value = ([], float(points(count))) if callable(points) else _interpolate(points, count, stepwise)
    # One count past a point shows a fraction to an argument that must be whole.
    landmarks = tuple(Position()._replace(**{by: each + past}) for past in (0, 1) for each in counts)
    moment.readings[ScheduleReading(tuple(current_scope()), landmarks, name, value)] = None
    return value


def _interpolate(points: Any, count: int, stepwise: bool) -> tuple[list[int], float]:
    """Returns the counts of the points, and the value at `count`."""
    if not isinstance(points, Mapping) or not points:
        raise wrong_value('from_schedule.points', 'values by count, such as {1: 1.0, 20: 0.05}', points)
    counts = sorted(check_count("A schedule's count", each, 0) for each in points)
    values = [check_range("A schedule's value", points[each], -np.inf) for each in counts]
    is_whole = all(isinstance(each, numbers.Integral) for each in points.values())
    if stepwise:
        count = max([counts[0], *(each for each in counts if each <= count)])
    elif is_whole and np.ptp(values) == 1:
        raise UsageError(
            f'The schedule {points} has only integers, so it would jump from one to the other. For a gradual '
            f'change write {values[0]} in place of {values[0]:.0f}, and for a jump set stepwise to True.'
        )
    value = float(np.interp(count, counts, values))
    return counts, round(value) if is_whole else value


@configurable
def from_curriculum(
    stages: Sequence[Any] = (),
    *,
    advance_at: MayChangeInRun[float | Sequence[float] | None] = None,
    metric: str = 'stage/return_mean',
) -> Any:
    """Returns the value of the run's present stage, as in `maze.size = @from_curriculum()`.

    The 'eval/...' metrics always measure the last stage, and the 'stage/...' metrics measure the present one.

    Args:
        stages: The values, from the first stage to the last.
        advance_at: The next stage begins once `metric` is at least as good as this. A list has one number for
            each stage but the last.
        metric: The metric that decides when to advance, such as 'stage/solved_rate' or 'collect/return_mean'.
            It cannot be one of 'eval/...'.
    """
    if not isinstance(stages, list | tuple | range) or len(stages) < 2:
        raise wrong_value('from_curriculum.stages', 'a list of two or more values', stages)
    is_list = isinstance(advance_at, list | tuple)
    thresholds: Any = advance_at if is_list else [advance_at] * (len(stages) - 1)
    if len(thresholds) != len(stages) - 1 or not all(isinstance(each, numbers.Real) for each in thresholds):
        expected = f'a number, or a list of {len(stages) - 1}: one for each stage but the last'
        raise wrong_value('from_curriculum.advance_at', expected, advance_at)
    if not isinstance(metric, str) or metric.removeprefix('-').startswith('eval/'):
        fix = (
            " The 'eval/...' metrics are of the last stage, and 'stage/...' are the same for the present one."
        )
        raise wrong_value('from_curriculum.metric', "a name such as 'stage/return_mean'", metric, fix)
    moment = _moment_for(from_curriculum, 'stages')
    moment.readings[CurriculumReading(tuple(current_scope()), metric, tuple(thresholds))] = None
    return stages[min(moment.position.stage or len(stages), len(stages)) - 1]


def _moment_for(function: Callable[..., Any], parameter: str) -> Moment:
    """Gin also calls a binding before the run begins. A call from Python at that time is a mistake."""
    if not present() and not Arguments(function).sets_any(parameter):
        raise UsageError(
            f'{function.__name__} was called outside a run, so its value would never change. Call it inside '
            'a function that makes the environment, or in one that makes the agent: '
            f'scheduled_agent(lambda: MyAgent({function.__name__}(...))). In gin, bind '
            f'{function.__name__}.{parameter}.'
        )
    return now()
