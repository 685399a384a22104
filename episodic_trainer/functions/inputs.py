"""What a network is shown: functions from an episode to `[T, ...]`."""

import zlib

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.horizons import Horizons
from episodic_trainer.core.pytree import PyTree, leaves, named_leaves
from episodic_trainer.core.signatures import STATE, as_numbers
from episodic_trainer.functions import episode_fields


@configurable
def input_observation(episode: Episode) -> PyTree:
    """Returns the episode's observation at each step, in the nesting and dtypes that were recorded."""
    return episode_fields.field(episode, 'observation')


@configurable
def input_numeric_observation(episode: Episode) -> dict[str, np.ndarray]:
    """Returns the numeric leaves of the episode's observations in a flat dict by path, leaving out text."""
    by_path = named_leaves(episode_fields.field(episode, 'observation'))
    return {path: leaf for path, leaf in by_path.items() if np.asarray(leaf).dtype.kind in 'biuf'}


@configurable
def input_history(episode: Episode, horizons: Horizons) -> PyTree:
    """Returns each step's observation together with those before it, as `Horizons.inputs` describes.

    Args:
        episode: The episode whose observations are used.
        horizons: How many observations to include, and how to encode pictures and text.
    """
    return horizons.inputs(episode_fields.field(episode, 'observation'))


@configurable
def input_action(episode: Episode, n_actions: int | None = None) -> PyTree:
    """Returns discrete actions one-hot, as `[T, A]` float32, and continuous ones as they are.

    Args:
        episode: An episode of T steps. Discrete actions may be `[T]` or `[T, 1]`.
        n_actions: A, the number of discrete actions. `None` stands for `episode.action_space_size`.
    """

    def encode(action: np.ndarray) -> np.ndarray:
        if episode_fields.is_continuous(episode, action, n_actions):
            return action
        return episode_fields.one_hot(action, episode_fields.action_count(episode, n_actions))

    indices = episode_fields.action_indices(episode, episode_fields.field(episode, 'action'), n_actions)
    return episode_fields.map_arrays(encode, indices, 'action')


@configurable
def input_state(episode: Episode, size: int, stored: bool = True) -> np.ndarray:
    """Returns `[T, size]` float32: the recurrent state that the agent held before each step.

    Args:
        episode: An episode of T steps, whose `agent_info['state']` holds the states.
        size: The length of the state vector.
        stored: False gives zeros instead, for episodes that no recurrent agent played.
    """
    shape = (episode_fields.n_steps(episode), check_count('size', size))
    if not stored:
        return np.zeros(shape, np.float32)
    what = f'agent_info[{STATE!r}]'
    state = as_numbers(
        episode_fields.agent_info(episode, STATE, 'pass stored=False to start from zeros'), what
    )
    if state.shape != shape:
        raise UsageError(
            f'{what} has shape {state.shape}, but size={size} needs {shape}. Give the size of the state '
            'that the agent recorded, or pass stored=False to start from zeros.'
        )
    return state.astype(np.float32, copy=False)


@configurable
def input_noise(episode: Episode, size: int) -> np.ndarray:
    """Returns `[T, size]` standard normal float32, seeded by the actions, for the input 'noise'.

    Validation uses these numbers. A training step replaces them with fresh ones.

    Args:
        episode: An episode of T steps.
        size: How many numbers each step gets. `FlowMatching` needs one more than its target has elements.
    """
    seed = [
        zlib.crc32(np.asarray(leaf).tobytes()) for leaf in leaves(episode_fields.field(episode, 'action'))
    ]
    shape = (episode_fields.n_steps(episode), check_count('size', size))
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@configurable
def input_agent_info(episode: Episode, key: str) -> PyTree:
    """Returns an entry of `agent_info` as it was recorded.

    Args:
        episode: An episode whose agent recorded that entry.
        key: The entry's name in `episode.transition_batch.agent_info`.
    """
    return episode_fields.agent_info(episode, key)
