"""The private parts of Gymnasium that have no public equivalent. setup.py bounds its version for them."""

from typing import Any

CONSTANT_ATTRIBUTES = frozenset({'metadata', '_metadata', '_saved_kwargs'})
"""What no step changes in an environment or a wrapper, so that copies can share it."""


NO_STATE = ('.render_mode', '._np_random_seed')
"""The attributes in which a sound copy may differ from its original."""


def constant_attributes(kind: type) -> frozenset[str]:
    """Returns `CONSTANT_ATTRIBUTES`, and for a toy text environment its large transition table too."""
    is_toy_text = any(base.__module__.startswith('gymnasium.envs.toy_text') for base in kind.__mro__)
    return CONSTANT_ATTRIBUTES | {'P'} if is_toy_text else CONSTANT_ATTRIBUTES


def max_episode_steps(time_limit: Any) -> int:
    """Returns how many steps a `TimeLimit` wrapper allows in an episode."""
    return time_limit._max_episode_steps


def steps_left(time_limit: Any) -> int:
    """Returns how many more steps a `TimeLimit` wrapper allows."""
    return time_limit._max_episode_steps - (time_limit._elapsed_steps or 0)


def own_generator(owner: Any) -> Any:
    """Returns the `np_random` of an environment or a space, or `None` where reading it would make one."""
    return getattr(owner, '_np_random', None)


def set_default_generator(env: Any, rng: Any) -> None:
    """Gives `rng` to an environment that was never seeded, and would seed itself from the system."""
    if getattr(env, '_np_random', rng) is None:
        env._np_random = rng


def restore_with_decoy(env: Any, state: Any, decoy: Any, rng: Any) -> None:
    """Calls `restore_state` while the generator is `decoy`, so that `rng` is not rewound."""
    env._np_random = decoy
    env.restore_state(state)
    env._np_random = rng


def holds_generator(space: Any) -> bool:
    """Says whether a space or a part of it has been seeded or sampled. Reading `np_random` would seed it."""
    attributes = space.__dict__
    if attributes.get('_np_random') is not None:
        return True
    if 'spaces' not in attributes:
        return False
    parts = attributes['spaces']
    return any(map(holds_generator, parts.values() if isinstance(parts, dict) else parts))
