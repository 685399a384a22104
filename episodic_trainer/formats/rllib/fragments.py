"""Cuts RLlib's batches into pieces of episodes."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.rllib.column_codecs import decode_column, is_pickle, load_state, stack

_IDENTITY = ('eps_id', 'agent_id', 'agent_index', 'module_id')
_STEP = ('obs', 'new_obs', 'actions', 'rewards', 't')
_FLAGS = ('terminateds', 'truncateds', 'dones')
_BOOKKEEPING = ('type', 'infos', 'prev_actions', 'prev_rewards', 'unroll_id', 'env_id', 'seq_lens')


@dataclasses.dataclass
class Fragment:
    """Consecutive steps of one agent in one episode.

    Attributes:
        ids: What tells its episode from the others.
        steps: Pytrees of `[N, ...]`: 'obs', 'actions', 'rewards', 'terminateds', 'truncateds', and
            'new_obs' and 't' where they are stored.
        agent_info: The policy's other outputs.
        action_space_size: The number of discrete actions, if it is stated.
    """

    ids: dict[str, Any]
    steps: dict[str, PyTree]
    agent_info: dict[str, PyTree]
    action_space_size: int | None = None

    def __post_init__(self) -> None:
        self.ids = {name: value for name, value in self.ids.items() if value is not None}

    def take(self, rows: Any) -> 'Fragment':
        """Returns a copy of some rows, which does not keep their batch in memory."""
        steps, agent_info = pytree.take((self.steps, self.agent_info), rows)
        return Fragment(self.ids, steps, agent_info, self.action_space_size)


def cut_batch(batch: dict[str, Any]) -> Iterator[Fragment]:
    """Yields the fragments in a batch of undecoded columns."""
    if 'policy_batches' in batch:
        for policy_id, columns in batch['policy_batches'].items():
            yield from _from_columns(columns, policy_id)
    elif list(batch) == ['item']:
        for item in batch['item']:
            yield from _from_state(load_state(item))
    else:
        yield from _from_columns(batch)


def _from_columns(columns: dict[str, Any], policy_id: str | None = None) -> Iterator[Fragment]:
    """Cuts a batch with a row for each step."""
    if missing := [name for name in ('obs', 'actions', 'rewards') if name not in columns]:
        raise DataError(f'It lacks the column {missing[0]!r}; its columns are {list(columns)!r:.300}.')
    steps = {name: decode_column(columns[name], name) for name in _STEP if name in columns}
    length = len(steps['rewards'])
    steps['terminateds'], steps['truncateds'] = _flags(columns, length)
    _check_shapes(steps)
    agent_info = _policy_outputs(columns, length)
    ids = {name: list(_plain(columns[name])) for name in _IDENTITY if name in columns}
    if policy_id is not None:
        ids['module_id'] = [policy_id] * length
    if any(len(column) != length for column in ids.values()):
        raise DataError(f'It has {length} rewards, but another number of episode or agent ids.')
    # A group ends at a flag, so that ids may be absent or used again.
    ends = (steps['terminateds'] | steps['truncateds']).tolist()
    groups = collections.defaultdict(list)
    n_ended: dict[Any, int] = collections.defaultdict(int)
    for row, key in enumerate(zip(*ids.values(), strict=True) if ids else [()] * length):
        groups[key, n_ended[key]].append(row)
        n_ended[key] += ends[row]
    for (key, _), rows in groups.items():
        yield Fragment(dict(zip(ids, key, strict=True)), steps, agent_info).take(np.array(rows))


def _from_state(state: dict[str, Any]) -> Iterator[Fragment]:
    """Reads the state of a `SingleAgentEpisode`, which holds one chunk of the episode."""
    if 'agent_episodes' in state:
        raise DataError("It holds MultiAgentEpisodes, which are not read. Record each agent's own episodes.")

    def column(buffer: dict[str, Any], name: str) -> PyTree:
        rows = buffer['data'] if buffer['finalized'] else stack(buffer['data'], name)
        return pytree.take(rows, slice(int(buffer['lookback']), None))

    if not (length := len(state['rewards']['data']) - int(state['rewards']['lookback'])):
        return
    observations = column(state['observations'], 'observations')
    is_last = np.arange(length) == length - 1
    steps = {
        'obs': pytree.take(observations, slice(-1)),
        'new_obs': pytree.take(observations, slice(1, None)),
        'actions': column(state['actions'], 'actions'),
        'rewards': column(state['rewards'], 'rewards'),
        't': np.arange(length) + int(state['t_started']),
        'terminateds': is_last & bool(state['is_terminated']),
        'truncateds': is_last & bool(state['is_truncated']),
    }
    _check_shapes(steps)
    outputs = {k: column(v, k) for k, v in (state.get('extra_model_outputs') or {}).items() if v}
    agent_info = {name: rows for name, rows in outputs.items() if _has_rows(rows, length)}
    ids = {'eps_id': state['id_'], 'agent_id': state.get('agent_id'), 'module_id': state.get('module_id')}
    space = state.get('_action_space') or {}
    n_actions = int(space['n']) if space.get('space') == 'discrete' and not space.get('start') else None
    yield Fragment(ids, steps, agent_info, n_actions)


def _plain(column: Any) -> Any:
    """Returns ids as Python's own values. They are too large to pass through floats."""
    if is_pickle(column):
        column = decode_column(column, 'ids')
    return column.tolist() if isinstance(column, np.ndarray) else column


def _flags(columns: dict[str, Any], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns which steps are terminated, and which are truncated."""
    flags = {name: decode_column(columns[name], name) != 0 for name in _FLAGS if name in columns}
    if 'terminateds' in flags:
        return flags['terminateds'], flags.get('truncateds', np.zeros(length, bool))
    if 'dones' not in flags:
        raise DataError("It lacks the column 'terminateds' (or 'dones'), so its episodes have no ends.")
    # Before Gymnasium there was one flag, and a time limit left a note in the step's info.
    infos = columns['infos'] if isinstance(columns.get('infos'), list) else [None] * length
    timeouts = np.array([isinstance(info, dict) and bool(info.get('TimeLimit.truncated')) for info in infos])
    truncated = flags.get('truncateds', flags['dones'] & timeouts)
    return flags['dones'] & ~truncated, truncated


def _policy_outputs(columns: dict[str, Any], length: int) -> dict[str, PyTree]:
    outputs = {}
    for name, stored in columns.items():
        if name not in _IDENTITY + _STEP + _FLAGS + _BOOKKEEPING:
            try:
                rows = decode_column(stored, name)
            except DataError:
                if is_pickle(stored):
                    raise
                continue  # Users add columns of any kind, and text is of no use in training.
            if _has_rows(rows, length):
                outputs[name] = rows
    return outputs


def _has_rows(column: PyTree, length: int) -> bool:
    leaves = pytree.leaves(column)
    return bool(leaves) and all(leaf.shape[:1] == (length,) for leaf in leaves)


def _check_shapes(steps: dict[str, PyTree]) -> None:
    length = len(steps['rewards'])
    for name, column in steps.items():
        is_scalar = name not in ('obs', 'new_obs', 'actions')
        if not _has_rows(column, length) or (is_scalar and column.ndim != 1):
            shapes = [leaf.shape for leaf in pytree.leaves(column)]
            raise DataError(f'It has {length} rewards, but the column {name!r} has the shape {shapes}.')
