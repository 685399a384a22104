"""Which elements of a head count: functions of an episode and that head's target.

Each gives float32, with 1 for "train on it" (or "legal") and 0 for "leave it out".
"""

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.signatures import as_numbers
from episodic_trainer.functions import episode_fields


@configurable
def mask_one(episode: Episode, target: np.ndarray) -> np.ndarray:
    """Returns float32 ones shaped like the target, so that every element counts.

    Args:
        episode: Unused. Every mask function takes the episode.
        target: The head's target, with a row for each step.
    """
    return np.ones(np.shape(target), np.float32)


@configurable
def mask_nonzero(episode: Episode, target: np.ndarray) -> np.ndarray:
    """Returns a float32 mask shaped like the target: 1 where the target is not 0, and 0 elsewhere.

    Args:
        episode: Unused. Every mask function takes the episode.
        target: The head's target, with a row for each step.
    """
    return np.not_equal(target, 0).astype(np.float32)


@configurable
def mask_action_taken(episode: Episode, target: np.ndarray, n_actions: int | None = None) -> np.ndarray:
    """Returns `[T, A]` float32: 1 for the action taken, and 0 for the others.

    Args:
        episode: An episode of T steps with discrete actions.
        target: The head's target. Only its width is used, and only if A is otherwise unknown.
        n_actions: A, the number of actions. `None` stands for `episode.action_space_size`, or else the width
            of a `[T, A]` target.
    """
    shape = np.shape(target)
    unknown = n_actions is None and getattr(episode, 'action_space_size', None) is None
    if unknown and len(shape) == 2 and shape[1] > 1:
        n_actions = shape[1]
    indices = episode_fields.action_indices(episode, episode_fields.field(episode, 'action'), n_actions)
    return episode_fields.one_hot(indices, episode_fields.action_count(episode, n_actions))


@configurable
def mask_legal_actions(episode: Episode, target: np.ndarray) -> np.ndarray:
    """Returns float32 ones for the legal actions, and zeros for the others.

    For T steps it is `[T, A]` with A `Discrete` actions, and `[T, *shape, largest size]` with `MultiDiscrete`
    ones.

    Args:
        episode: An episode whose `agent_info['legal_actions']` is not 0 for the legal actions.
        target: Unused. Every mask function takes the head's target.
    """
    legal = episode_fields.agent_info(episode, 'legal_actions', 'use mask_one if every action is legal')
    return (as_numbers(legal, "agent_info['legal_actions']") != 0).astype(np.float32)


@configurable
def mask_solved(episode: Episode, target: np.ndarray) -> np.ndarray:
    """Returns ones shaped like the target if the episode is solved, and otherwise zeros.

    Args:
        episode: An episode whose `solved` is set.
        target: The head's target, with a row for each step.
    """
    return np.full(np.shape(target), episode_fields.solved(episode), np.float32)


@configurable
def mask_has_next_observation(episode: Episode, target: np.ndarray) -> np.ndarray:
    """Returns ones shaped like the target, but zeros on the last step if nothing was recorded after it.

    Args:
        episode: The episode, whose `has_final_observation` decides the last row.
        target: The head's target, with a row for each step.
    """
    mask = np.ones(np.shape(target), np.float32)
    mask[-1:] = episode_fields.has_final_observation(episode)
    return mask


@configurable
def weight_full_search(episode: Episode) -> np.ndarray:
    """Returns a row weight for each step of the episode: 0 after a quick search, and 1 after a full one.

    It reads `agent_info['full_search']`, which a tree search with `n_quick_simulations` records.
    """
    is_full = episode_fields.agent_info(episode, 'full_search', "set the agent's n_quick_simulations")
    return np.asarray(is_full, np.float32)
