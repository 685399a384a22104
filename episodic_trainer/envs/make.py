"""Gymnasium environments by id."""

from collections.abc import Sequence
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_count, suggestion, wrong_value
from episodic_trainer.envs.variables import env_name
from episodic_trainer.support.imports import gym

# Entry points are named rather than imported, because defining an environment imports Gymnasium.
_TASKS = {
    'episodic_trainer/Recall-v0': {
        'entry_point': 'episodic_trainer.envs.tasks:RecallEnv',
        'reward_threshold': 0.95,
    },
    'episodic_trainer/Sokoban-v0': {
        'entry_point': 'episodic_trainer.envs.sokoban:SokobanEnv',
        'max_episode_steps': 200,
    },
    'episodic_trainer/SlidingPuzzle-v0': {
        'entry_point': 'episodic_trainer.envs.puzzles.sliding:SlidingPuzzleEnv',
        'max_episode_steps': 500,
    },
    'episodic_trainer/Cube-v0': {
        'entry_point': 'episodic_trainer.envs.puzzles.cube:CubeEnv',
        'max_episode_steps': 100,
    },
}


def _registry() -> dict[str, Any]:
    """Returns Gymnasium's registry, with this package's tasks in it."""
    for id, options in _TASKS.items():
        if id not in gym.registry:
            gym.register(id, **options)
    return gym.registry


def registered_ids() -> list[str]:
    return list(_registry())


def is_registered(id: Any) -> bool:
    """Says whether `id` is in Gymnasium's registry. It imports nothing that `id` names."""
    return isinstance(id, str) and id in _registry()


@configurable
def make_env(
    id: str,
    *,
    max_episode_steps: int | None = None,
    kwargs: dict[str, Any] | None = None,
    render_mode: str | None = None,
) -> Any:
    """Returns a new Gymnasium environment.

    Args:
        id: A Gymnasium id, such as 'CartPole-v1'. With 'module:Name-v0' the module is imported first, so do
            not pass such an id from a file that you do not trust.
        max_episode_steps: A time limit in place of the registered one.
        kwargs: Arguments of the environment's constructor.
        render_mode: One of the environment's render modes, such as 'rgb_array'.
    """
    if not isinstance(id, str):
        raise UsageError(f"An environment id is a string such as 'CartPole-v1', but got {id!r}.")
    registry = _registry()
    options = dict(kwargs or {})
    if max_episode_steps is not None:
        options['max_episode_steps'] = check_count('max_episode_steps', max_episode_steps)
    if render_mode is not None:
        options['render_mode'] = render_mode
    try:
        return gym.make(id, **options)
    except gym.error.DeprecatedEnv as error:
        raise UsageError(f"The environment '{id}' is no longer available. {error}") from error
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"The environment '{id}' needs a package that is missing: {error}") from error
    except gym.error.UnregisteredEnv as error:
        raise UsageError(
            f"No environment '{id}' is registered with Gymnasium.{suggestion(id, registry)} "
            "If a package provides it, name that too, as in 'ale_py:ALE/Pong-v5'."
        ) from error
    except gym.error.Error as error:
        raise UsageError(f"The environment '{id}' cannot be made: {error}") from error
    except TypeError as error:
        if not options:
            raise
        raise UsageError(f"The environment '{id}' does not take {options}: {error}") from error


def close_env(env: Any) -> None:
    """Closes an environment. A user's own may have no `close`."""
    getattr(env, 'close', lambda: None)()


def old_api(env: Any, symptom: str) -> UsageError:
    """Returns the error for an environment that was written for the package `gym`."""
    return UsageError(
        f'{env_name(env)} has the old Gym API: {symptom}. In Gymnasium, reset(seed=None, options=None) '
        'returns (observation, info), and step returns (observation, reward, terminated, truncated, info). '
        'Change it so, or wrap it in shimmy.GymV21CompatibilityV0.'
    )


def check_step(env: Any, result: Any) -> Any:
    """Returns what `env.step` returned, which must be five values."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise wrong_value(f'The result of {env_name(env)}.step', 'a tuple of five values', result)
    if len(result) == 4:
        raise old_api(env, 'step returns four values')
    return result


@configurable
def sokoban_from_files(
    levels: str | Sequence[str] | None = None,
    *,
    shape: Sequence[int] | None = None,
    max_episode_steps: int | None = None,
) -> Any:
    """Returns the environment 'episodic_trainer/Sokoban-v0' on the levels in files, for `Experiment.env`.

    Args:
        levels: A Boxoban, .xsb or .sok file, a folder of them, or a list of either. It must be given.
        shape: `(H, W)`, to which the levels are padded with walls. By default it just fits them all.
        max_episode_steps: A time limit in place of the registered one, which is 200 steps.
    """
    if levels is None:
        raise UsageError(
            'This config needs Sokoban levels. Name a file or a folder of them, as in '
            '--gin_param "sokoban_from_files.levels=\'boxoban-levels/unfiltered/train\'".'
        )
    options = {'levels': levels, 'shape': shape}
    return make_env('episodic_trainer/Sokoban-v0', max_episode_steps=max_episode_steps, kwargs=options)


def says_solved(info: dict[str, Any]) -> Any:
    """Returns a last step's own word on whether the task is solved; `None` if it gives none."""
    return info.get('solved', info.get('is_success'))
