"""Reads the parts of an episode, of our type or a user's, and explains those that are missing."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode, Transition
from episodic_trainer.core.errors import UsageError, check_count, check_range, suggestion
from episodic_trainer.core.players import (
    PLAYER_REWARDS,
    check_player_rewards,
    check_players,
    player_indices,
    signed_discount,
)
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import as_numbers

_MAX_TABULATED_ACTIONS = 64
_FLOATS, _BOOL = (np.dtype(np.float64), np.dtype(np.float32)), np.dtype(bool)


def field(episode: Episode, name: str) -> PyTree:
    """Returns a field of `episode.transition_batch` that must be there."""
    value = getattr(episode.transition_batch, name, None)
    if value is None:
        raise UsageError(f'The episode has no transition_batch.{name}. Record it, or use another function.')
    return value


def n_steps(episode: Episode) -> int:
    """Returns T, from whichever field the episode has."""
    reward = getattr(episode.transition_batch, 'reward', None)
    if reward is not None:
        return len(reward)
    observation = field(episode, 'observation')
    return len(observation if is_plain_list(observation) else pytree.leaves(observation)[0])


def per_step(values: Any, what: str, length: int) -> np.ndarray:
    """Returns `[T]` or `[T, 1]` numbers as `[T]`."""
    array = as_numbers(values, what)
    if array.shape == (length,):
        return array
    if array.shape != (length, 1):
        raise UsageError(
            f'{what} must be one number for each of the {length} steps, but it has shape {array.shape}.'
        )
    return array.reshape(length)


def columns(values: Any, what: str) -> np.ndarray:
    """Returns `values` as float32, and `[T]` as `[T, 1]`."""
    array = as_numbers(values, what).astype(np.float32, copy=False)
    return array[:, None] if array.ndim == 1 else array


def rewards(episode: Episode) -> np.ndarray:
    """Returns `[T]` float64, in memory of its own."""
    reward = field(episode, 'reward')
    return per_step(reward, 'reward', len(reward)).astype(np.float64)


def has_player_rewards(episode: Episode) -> bool:
    """Says whether the episode gives every player's reward, so that a value has an element for each."""
    return agent_infos(episode).get(PLAYER_REWARDS) is not None


def player_rewards(episode: Episode) -> np.ndarray:
    """Returns `[T, P]` float64 in the players' own order, in memory of its own."""
    table = as_numbers(agent_info(episode, PLAYER_REWARDS), f'agent_info[{PLAYER_REWARDS!r}]')
    check_player_rewards(table, _players(episode), rewards(episode), 'agent_info')
    return table.astype(np.float64)


def reward_rows(episode: Episode) -> np.ndarray:
    """Returns `rewards`; or `[P, T]`, a row for each player, if the episode gives every player's."""
    return player_rewards(episode).T if has_player_rewards(episode) else rewards(episode)


def seats(episode: Episode, n_players: int) -> np.ndarray:
    """Returns `[T + 1]` integers: who moves at each observation. The last needs `knows_final_mover`."""
    return player_indices(_movers(episode), n_players, 'agent_info')


def player_values(values: Any, what: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns recorded values, which must have the `shape` `[T, P]` or `[P]`."""
    array = as_numbers(values, what)
    if array.shape != shape:
        raise UsageError(
            f'{what} must have shape {shape}, with a value for each of the {shape[-1]} players, but it has '
            f"{array.shape}. Give the head 'value' the shape ({shape[-1]},)."
        )
    return array


def _players(episode: Episode) -> np.ndarray:
    players = agent_info(episode, 'player', "have the game give info['player']")
    return per_step(players, "agent_info['player']", n_steps(episode))


def _movers(episode: Episode) -> np.ndarray:
    """Returns the `[T + 1]` players to move. The last stands in for a final one that is not known."""
    players = _players(episode)
    # Games often name a player of its own for the terminal state, who never moves.
    final = None if terminated(episode) else final_info(episode, 'player')
    return np.append(players, players[-1:] if final is None else final_number(episode, 'player'))


def done(episode: Episode) -> np.ndarray:
    """Returns `[T]` bool: true where the environment ended the episode."""
    length = n_steps(episode)
    flags = getattr(episode.transition_batch, 'done', None)
    if flags is not None:
        return per_step(flags, 'done', length).astype(bool, copy=False)
    flags = np.zeros(length, bool)
    flags[-1:] = getattr(episode, 'terminated', not getattr(episode, 'truncated', False))
    return flags


def terminated(episode: Episode) -> bool:
    """Says whether the environment ended the episode."""
    return bool(np.count_nonzero(done(episode)[-1:]))


def solved(episode: Episode) -> bool:
    """Returns `episode.solved`, which must have been set."""
    value = getattr(episode, 'solved', None)
    if value is None:
        raise UsageError(
            'episode.solved is None: nothing has said whether this episode is a success. Set it, as in '
            'Episode(..., solved=True) or episode.solved = episode.return_ >= threshold, or use a function '
            'that does not read it, such as target_return. In a config, set Experiment.solved_threshold.'
        )
    return bool(value)


def has_final_observation(episode: Episode) -> bool:
    """Says whether the observation after the last step was recorded."""
    recorded = getattr(episode.transition_batch, 'next_observation', None) is not None
    return recorded and getattr(episode, 'has_final_observation', True)


def agent_infos(episode: Episode) -> dict[str, PyTree]:
    """Returns all that the agent recorded, which may be nothing."""
    info = getattr(episode.transition_batch, 'agent_info', None)
    return {} if info is None else info if isinstance(info, dict) else pytree.children(info)


def agent_info(episode: Episode, key: str, fix: str = 'use another function') -> PyTree:
    """Returns `agent_info[key]`, which must be there; `fix` is the alternative to recording it."""
    info = agent_infos(episode)
    if info.get(key) is None:
        present = [name for name, value in info.items() if value is not None]
        raise UsageError(
            f"The episode's agent_info has no {key!r}; its keys are {present}."
            f'{suggestion(str(key), map(str, present))} Have the agent record it, or {fix}.'
        )
    return info[key]


def final_info(episode: Episode, key: str) -> PyTree:
    """Returns what the agent recorded under `key` for the final observation, or `None`."""
    return (getattr(episode, 'final_agent_info', None) or {}).get(key)


def discounts(episode: Episode, discount: float) -> np.ndarray:
    """Returns `[T]` float64: what carries a value from step t+1 back to step t.

    That is `discount` times the step's own, negated where the mover changes, and 0 on termination.
    The last one has the right sign only if `knows_final_mover`. With `player_rewards` none is negated.
    """
    ended = done(episode)
    result = np.where(ended, 0.0, check_range('discount', discount, 0, 1))
    own = getattr(episode.transition_batch, 'discount', None)
    if own is not None:
        result *= per_step(own, 'transition_batch.discount', len(ended))
    if agent_infos(episode).get('player') is None or has_player_rewards(episode):
        return result
    players = _movers(episode)
    check_players(set(players.tolist()), "agent_info['player']")
    return signed_discount(result, players[:-1], players[1:])


def has_constant_discount(episode: Episode) -> bool:
    """Says whether all the `discounts` before the last are plainly the discount itself."""
    steps = episode.transition_batch
    done = getattr(steps, 'done', None)
    return (
        getattr(steps, 'discount', None) is None
        and agent_infos(episode).get('player') is None
        and type(done) is np.ndarray
        and done.shape == (len(steps.reward),)
        and not np.count_nonzero(done[:-1])
    )


def plain_rewards(episode: Episode) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns `[T]` rewards and `done`, if they are ordinary arrays and nothing else bears on a return."""
    steps = episode.transition_batch
    if (
        type(steps) is not Transition
        or steps.discount is not None
        or type(info := steps.agent_info) is not dict
    ):
        return None
    reward, done = steps.reward, steps.done
    is_plain = (
        type(reward) is type(done) is np.ndarray
        and reward.dtype in _FLOATS
        and done.dtype == _BOOL
        and reward.shape == done.shape
        and reward.ndim == 1
        and 'player' not in info
        and PLAYER_REWARDS not in info
    )
    return (reward, done) if is_plain else None


def knows_final_mover(episode: Episode) -> bool:
    """Says whether it is known whose side a value of the final observation is from."""
    solo = agent_infos(episode).get('player') is None
    return solo or final_info(episode, 'player') is not None


def final_number(episode: Episode, key: str) -> float:
    """Returns `final_agent_info[key]`, which was recorded and must be one number."""
    value = np.asarray(final_info(episode, key))
    if value.size != 1:
        raise UsageError(f'final_agent_info[{key!r}] must be one number, but it has shape {value.shape}.')
    return value.item()


def action_indices(
    episode: Episode, action: PyTree, n_actions: int | None = None, start: PyTree = None
) -> PyTree:
    """Returns actions of an episode counted from `start`, which is by default `episode.action_start`."""
    if start is None and (start := getattr(episode, 'action_start', None)) is not None:
        size = getattr(episode, 'action_space_size', None)
        if size and n_actions == start + size:  # The head has room for every number from 0.
            return action
    if start is None:
        return action
    if not isinstance(action, dict | tuple):
        return _from_zero(action, start)
    return pytree.tree_map(_from_zero, action, start)


def _from_zero(action: Any, start: Any) -> Any:
    return as_numbers(action, 'action') - np.asarray(start, np.int64) if np.any(start) else action


def action_count(episode: Episode, n_actions: int | None) -> int:
    """Returns A: the option if it is given, and otherwise what the episode says."""
    size = getattr(episode, 'action_space_size', None) if n_actions is None else n_actions
    if size is None:
        raise UsageError(
            'The number of discrete actions is unknown. Set Episode.action_space_size, or pass n_actions '
            'to this function. (Continuous actions must have a floating dtype.)'
        )
    return size if type(size) is int and size > 0 else check_count('The number of actions', size)


def is_continuous(episode: Episode, action: np.ndarray, n_actions: int | None) -> bool:
    """Floats are continuous, unless there is one a step and a number of actions says that they are labels."""
    counted = n_actions is not None or getattr(episode, 'action_space_size', None) is not None
    return action.dtype.kind == 'f' and not (counted and action.shape[1:] in ((), (1,)))


def labels(action: np.ndarray, size: int | None) -> np.ndarray:
    """Returns discrete actions as int32, checking that they lie below `size` if it is known."""
    limit = 2**31 if size is None else size
    if action.dtype.kind == 'f':
        wrong = (action < 0) | (action >= limit) | (action != np.floor(action))
    else:
        wrong = action.astype(np.uint64) >= limit  # Negative numbers become huge.
    if np.count_nonzero(wrong):
        allowed = 'from 0' if size is None else f'from 0 to {size - 1}'
        raise UsageError(
            f'Step {np.nonzero(wrong)[0][0]} has the action {action[wrong][0]}, but discrete actions are '
            f'whole numbers {allowed}. Correct them, or action_space_size (None for continuous actions). '
            'If they count from elsewhere, set Episode.action_start.'
        )
    return action.astype(np.int32)


def one_hot(action: Any, size: int) -> np.ndarray:
    """Returns `[T]` or `[T, 1]` discrete actions as `[T, size]` float32."""
    action = as_numbers(action, 'action')
    indices = labels(per_step(action, 'A one-hot action', len(action)), size)
    if size <= _MAX_TABULATED_ACTIONS:
        return _identity(size).take(indices, 0)
    rows = np.zeros((len(indices), size), np.float32)
    rows[np.arange(len(indices)), indices] = 1
    return rows


@functools.cache
def _identity(size: int) -> np.ndarray:
    return np.eye(size, dtype=np.float32)


def map_arrays(function: Callable[[np.ndarray], Any], tree: PyTree, what: str) -> PyTree:
    """Applies `function` to each array of a field. A list of numbers or of such lists is one array."""
    if isinstance(tree, np.ndarray) or is_plain_list(tree):
        return function(as_numbers(tree, what))
    return pytree.tree_map(lambda leaf: function(as_numbers(leaf, what)), tree)


def is_plain_list(tree: PyTree) -> bool:
    """Says whether `tree` is a list of numbers, or of such lists, and so one array."""
    return isinstance(tree, list) and bool(tree) and (np.isscalar(tree[0]) or is_plain_list(tree[0]))
