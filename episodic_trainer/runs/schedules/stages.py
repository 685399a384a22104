"""Making an environment whose arguments change during a run, and checking that one network fits them all."""

from collections.abc import Callable
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs.make import close_env
from episodic_trainer.envs.variables import space_text
from episodic_trainer.runs.schedules.position import Position, at, at_landmarks, present
from episodic_trainer.support.seeds import seeded_globals


def at_present_stage(make_env: Callable[[], Any], outside_run: Position) -> Any:
    """Returns a new environment, of the run's present position if there is one."""
    if present():
        return make_env()
    with at(outside_run):
        return make_env()


def check_stages(make_env: Callable[[], Any], is_replayed: bool) -> None:
    """Makes the environment at each stage and each point of a schedule, and refuses other spaces."""

    def spaces() -> dict[str, Any]:
        with seeded_globals(0):
            env = make_env()
            close_env(env)
        return {kind: getattr(env, f'{kind}_space', None) for kind in ('observation', 'action')}

    with at(Position()) as moment:
        usual = spaces()
    if moment.readings and is_replayed:
        raise UsageError(
            'Reanalysis plays old episodes again, which it cannot do once a curriculum or a schedule has '
            'changed the environment. Drop Experiment.reanalysis_fn, or keep the environment as it is.'
        )
    for place, own in at_landmarks(spaces, moment):
        for kind, space in own.items():
            if space != usual[kind]:
                raise UsageError(
                    f'At {place} the {kind} space is {space_text(space)}, but the network is built for '
                    f'{space_text(usual[kind])}. Have the environment declare the same spaces throughout, '
                    'for example by padding to the largest size.'
                )
