"""What heads are trained on, read straight from an episode. Returns are in `returns.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_choice, check_count
from episodic_trainer.core.pytree import PyTree, named_leaves, take, tree_map
from episodic_trainer.core.signatures import without_text
from episodic_trainer.functions import episode_fields
from episodic_trainer.functions.loaded_kernels import loaded_kernels

_ZERO = np.zeros((), np.float32)  # NumPy would convert a plain 0 at every call.


@configurable
def target_solved(episode: Episode) -> np.ndarray:
    """Returns `[T, 1]` for an episode of T steps: all ones if it is solved, and otherwise zeros."""
    return np.full((episode_fields.n_steps(episode), 1), episode_fields.solved(episode), np.float32)


@configurable
def target_value(episode: Episode) -> np.ndarray:
    """Returns `[T, 1]` for an episode of T steps: the agent's own estimate, `agent_info['value']`.

    With `agent_info['player_rewards']` for P players it is `[T, P]`: the value for the player to move, then
    for the next player, and so on.
    """
    if episode_fields.has_player_rewards(episode):
        values, shape = (
            episode_fields.agent_info(episode, 'value'),
            episode_fields.player_rewards(episode).shape,
        )
        return episode_fields.player_values(values, "agent_info['value']", shape).astype(np.float32)
    return _recorded(episode, 'value')


@configurable
def target_qualities(episode: Episode) -> np.ndarray:
    """Returns `agent_info['qualities']`: the agent's value for each action, at each step of the episode."""
    return _recorded(episode, 'qualities')


@configurable
def target_action(
    episode: Episode, one_hot: bool = True, n_actions: int | None = None, start: int | None = None
) -> PyTree:
    """Returns the action taken: one-hot `[T, A]` if it is discrete, and `[T, ...]` if not, as float32.

    Args:
        episode: An episode of T steps. Discrete actions may be `[T]` or `[T, 1]`.
        one_hot: False gives discrete actions as `[T]` int32 labels (`[T, D]` if a step has D of them).
        n_actions: A, the number of discrete actions. `None` stands for `episode.action_space_size`.
        start: The discrete action that has the index 0; by default `episode.action_start`, or else 0.
    """

    def encode(action: np.ndarray) -> np.ndarray:
        if episode_fields.is_continuous(episode, action, n_actions):
            return episode_fields.columns(action, 'action')
        if one_hot:
            return episode_fields.one_hot(action, episode_fields.action_count(episode, n_actions))
        size = getattr(episode, 'action_space_size', None) if n_actions is None else n_actions
        return episode_fields.labels(action[:, 0] if action.shape[1:] == (1,) else action, size)

    indices = episode_fields.action_indices(
        episode, episode_fields.field(episode, 'action'), n_actions, start
    )
    return episode_fields.map_arrays(encode, indices, 'action')


@configurable
def target_action_part(
    episode: Episode, path: str = '', n_values: int | None = None, start: Any = None
) -> np.ndarray:
    """Returns one leaf of a nested action as float32: one-hot on a new last axis if `n_values` is given.

    Args:
        episode: An episode whose actions may be any pytree.
        path: The path of the leaf, such as 'arm/0'; '' for an action that is one array.
        n_values: For a discrete leaf, how many values each of its elements can take; `None` for a continuous
            one.
        start: The first of those values, for all elements or for each. `None` stands for that in
            `episode.action_start`, or else 0.
    """
    parts = named_leaves(episode_fields.field(episode, 'action'))
    part = np.asarray(parts[check_choice('path', path, parts)])
    if n_values is None:
        return episode_fields.columns(part, 'action')
    if start is None:
        start = named_leaves(getattr(episode, 'action_start', None)).get(path, 0)
    part = episode_fields.action_indices(episode, part, start=start)
    return episode_fields.one_hot(part.ravel(), n_values).reshape(*part.shape, n_values)


@configurable
def target_chunk(
    episode: Episode, target: Callable[[Episode], PyTree] = target_action, length: int = 16
) -> PyTree:
    """Returns `[T, length, ...]`: a target at each step and at the steps after it, such as an action chunk.

    Args:
        episode: An episode of T steps. Beyond its end, the last step's target is repeated.
        target: A target function, `episode -> [T, ...]`.
        length: The number of steps in a chunk, the present one included.
    """
    size = episode_fields.n_steps(episode)
    steps = np.arange(size)[:, None] + np.arange(check_count('length', length))
    return take(target(episode), np.minimum(steps, size - 1))


@configurable
def target_action_histogram(episode: Episode) -> np.ndarray:
    """Returns `agent_info['action_histogram']`, scaled to sum to 1 at each step of the episode.

    The histogram holds visit counts or probabilities. A row of zeros stays zero.
    """
    counts = episode_fields.columns(
        episode_fields.agent_info(episode, 'action_histogram'), "agent_info['action_histogram']"
    )
    if (kernels := loaded_kernels()) and counts.ndim == 2 and counts.shape[1] <= 128 and counts.flags.carray:
        shares = np.empty(counts.shape, np.float32)
        if kernels.shares(counts, shares):
            return shares
    if np.count_nonzero(counts < _ZERO):
        raise UsageError(
            f"agent_info['action_histogram'] holds {counts.min()}, but it must be visit counts or "
            "probabilities. For logits, use target_agent_info with key='action_histogram'."
        )
    totals = np.add.reduce(counts, tuple(range(1, counts.ndim)), keepdims=True)
    if np.count_nonzero(totals) < len(totals):
        totals[totals == 0] = 1
    return counts / totals


@configurable
def target_next_observation(episode: Episode) -> PyTree:
    """Returns the observation after each step of the episode, as float32.

    If the final observation was not recorded, the last row is NaN. The trainer raises an error for that,
    unless `mask_has_next_observation` masks it out.
    """
    if episode_fields.has_final_observation(episode):
        return _as_columns(without_text(episode.transition_batch.next_observation), 'next_observation')

    def shift(rows: np.ndarray) -> np.ndarray:
        rows = episode_fields.columns(rows, 'observation')
        return np.concatenate([rows[1:], np.full_like(rows[:1], np.nan)])

    return episode_fields.map_arrays(
        shift, without_text(episode_fields.field(episode, 'observation')), 'observation'
    )


@configurable
def target_observation_change(episode: Episode) -> PyTree:
    """Returns the next observation minus the present one, at each step of the episode, as float32.

    Scalar observations get a last axis of 1. If the final observation was not recorded, the last row is NaN,
    as in `target_next_observation`.
    """
    present = _as_columns(without_text(episode_fields.field(episode, 'observation')), 'observation')
    return tree_map(np.subtract, target_next_observation(episode), present)


@configurable
def target_reward(episode: Episode) -> np.ndarray:
    """Returns `[T, 1]` for an episode of T steps: each step's reward."""
    return episode_fields.columns(episode_fields.field(episode, 'reward'), 'reward')


@configurable
def target_done(episode: Episode) -> np.ndarray:
    """Returns `[T, 1]` for an episode of T steps: 1 on the step that terminated it. Truncation gives 0."""
    return episode_fields.columns(episode_fields.done(episode), 'done')


@configurable
def target_agent_info(episode: Episode, key: str) -> PyTree:
    """Returns an entry of `agent_info` as float32. One number a step, `[T]`, becomes `[T, 1]`.

    Args:
        episode: An episode of T steps, whose agent recorded that entry.
        key: The entry's name in `episode.transition_batch.agent_info`.
    """
    return _recorded(episode, key)


def _recorded(episode: Episode, key: str) -> PyTree:
    return _as_columns(episode_fields.agent_info(episode, key), f'agent_info[{key!r}]')


def _as_columns(tree: PyTree, what: str) -> PyTree:
    return episode_fields.map_arrays(lambda rows: episode_fields.columns(rows, what), tree, what)
