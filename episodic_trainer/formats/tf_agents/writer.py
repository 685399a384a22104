"""Writes episodes as TF-Agents trajectories or transitions."""

import collections
import glob
import itertools
import json
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.envs.spaces import leaf_spaces, space_bounds
from episodic_trainer.formats.dataset import ENV_FACTS, Dataset
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.tf_agents.specs import Spec, sidecar
from episodic_trainer.formats.tf_agents.steps import FIRST, HAS_NEXT_OBSERVATION, LAST, MID, Steps
from episodic_trainer.formats.tfrecord import record_files
from episodic_trainer.support.imports import gym

# TF-Agents' own types, field for field.
Trajectory = collections.namedtuple(
    'Trajectory', 'step_type observation action policy_info next_step_type reward discount'
)
Transition = collections.namedtuple('Transition', 'time_step action_step next_time_step')
TimeStep = collections.namedtuple('TimeStep', 'step_type reward discount observation')
PolicyStep = collections.namedtuple('PolicyStep', 'action state info')

_FLOAT32 = TensorSignature(())  # TF-Agents' agents take rewards and discounts in no other dtype.
_RECORDS_AT_ONCE_BYTES = 16 << 20


def write(
    episodes: Iterable[Episode],
    path: pathlib.Path,
    *,
    transitions: bool = False,
    episodes_per_shard: int | None = None,
    source: Dataset | None = None,
) -> int:
    """Writes episodes as they arrive, and returns their number.

    Args:
        episodes: They must agree in nesting and shapes. The first sets the dtypes, but rewards and
            discounts become float32.
        path: A new file ending in '.tfrecord', beside which shards go as `<stem>_000000-000099.tfrecord`,
            or else a folder.
        transitions: Whether records are `(time_step, action_step, next_time_step)` and not trajectories.
        episodes_per_shard: By default, all go into one file.
        source: Gives the bounds of observations and actions, and the environment.
    """
    if path.suffix.lower() not in record_files.SUFFIXES:
        path = path / 'episodes.tfrecord'
    size = None if episodes_per_shard is None else check_count('episodes_per_shard', episodes_per_shard)
    if size and (old := next(path.parent.glob(f'{glob.escape(path.stem)}_[0-9]*-[0-9]*{path.suffix}'), None)):
        raise UsageError(f'{old} already exists, and would mix with the new shards. Remove the old ones.')
    encoder = _Encoder(transitions, source)
    remaining = map(encoder.columns, episodes)
    count = 0
    for first in remaining:
        start = count
        shard = _shard(path, start, start + size) if size else path
        try:
            with encoder.spec.create(shard) as file:
                for columns in itertools.chain([first], itertools.islice(remaining, size and size - 1)):
                    file.writelines(map(encoder.spec.encode, _pieces(columns)))
                    file.flush()
                    count += 1
        finally:
            if size and start < count < start + size:
                shorter = shard.rename(_shard(path, start, count))
                sidecar(shard).rename(sidecar(shorter))
    if encoder.lost:
        warn(f"TF-Agents' format cannot hold {'; '.join(encoder.lost)}. To keep everything, write Minari's.")
    return count


def _shard(path: pathlib.Path, start: int, stop: int) -> pathlib.Path:
    return path.with_stem(f'{path.stem}_{start:06}-{stop - 1:06}')


def _pieces(columns: Steps) -> Iterator[Steps]:
    """Encoding makes several copies, so a long episode of images goes a piece at a time."""
    length = len(next(iter(columns.values())))
    step = max(1, length * _RECORDS_AT_ONCE_BYTES // sum(rows.nbytes for rows in columns.values()))
    for start in range(0, length, step):
        yield {key: rows[start : start + step] for key, rows in columns.items()}


class _Encoder:
    """Lays episodes out as records, all in the spec of the first.

    Attributes:
        spec: Set by the first episode.
        lost: Descriptions of what has been left out, as the keys.
    """

    spec: Spec

    def __init__(self, transitions: bool, source: Dataset | None) -> None:
        self._transitions, self._source = transitions, source
        self._count = 0
        self.lost: dict[str, None] = {}

    def columns(self, episode: Episode) -> Steps:
        """Returns the checked records of the next episode."""
        what = f'episode {self._count}'
        if not len(episode):
            raise UsageError(f'{what} has no steps, so it cannot be written. Leave it out.')
        self._note_losses(episode)
        records = self._records(episode)
        if not self._count:
            self.spec = self._describe(records, episode.action_space_size)
        try:
            columns = self.spec.conform(records, what)
        except UsageError as error:
            raise UsageError(f'Every episode of a TF-Agents file must be like the first: {error}') from error
        if self._transitions:
            columns[HAS_NEXT_OBSERVATION] = np.ones(len(episode), bool)
            columns[HAS_NEXT_OBSERVATION][-1] = episode.has_final_observation
        self._count += 1
        return columns

    def _records(self, episode: Episode) -> PyTree:
        steps, length = episode.transition_batch, len(episode)
        observation = self._numbers(episode.observations(), 'observation')
        action = self._numbers(steps.action, 'action')
        info = self._numbers(steps.agent_info or (), 'agent_info')
        reward = _FLOAT32.conform(steps.reward, 'A reward')
        types = np.array([FIRST, *[MID] * (length - 1), LAST, FIRST], np.int32)
        discount = np.array(np.ones(length) if steps.discount is None else steps.discount, np.float32)
        if episode.terminated:
            discount[-1] = 0
        elif discount[-1] == 0:
            self.lost['a truncated episode whose last discount is 0, which will read as terminated'] = None
        if self._transitions:
            # A time step holds the reward and the discount that led to it.
            earlier = np.insert(reward[:-1], 0, 0), np.insert(discount[:-1], 0, 1)
            before = TimeStep(types[:length], *earlier, pytree.take(observation, slice(length)))
            following = pytree.tree_map(lambda rows: _pad(rows[1:], length), observation)
            after = TimeStep(types[1 : length + 1], reward, discount, following)
            return Transition(before, PolicyStep(action, (), info), after)
        count = length + episode.has_final_observation
        action, info, reward = pytree.tree_map(lambda rows: _pad(rows, count), (action, info, reward))
        discount = _pad(discount, count, 1)
        return Trajectory(types[:count], observation, action, info, types[1 : count + 1], reward, discount)

    def _numbers(self, tree: PyTree, what: str) -> PyTree:
        """Returns `tree` without the leaves that are not numbers. In a tuple, `()` keeps their place."""
        if not pytree.is_container(tree):
            if tree is not None and np.asarray(tree).dtype.kind in 'biuf':
                return np.asarray(tree)
            if tree is not None:
                self.lost[f'{what}, which is not numbers'] = None
            return ()
        branches = pytree.children(tree).items()
        children = {key: self._numbers(child, f'{what}[{key!r}]') for key, child in branches}
        if isinstance(tree, dict):
            return {key: child for key, child in children.items() if pytree.leaves(child)}
        return pytree.without_lists(pytree.rebuild(tree, children.values()))

    def _note_losses(self, episode: Episode) -> None:
        total = np.sum(episode.transition_batch.reward, dtype=np.float64)
        is_sum = np.isclose(episode.return_ or 0, total, equal_nan=True)
        has_zeros = self._transitions and episode.truncated and not episode.has_final_observation
        losses = {
            "episodes' solved": episode.solved is not None,
            "episodes' info": bool(episode.info),
            "episodes' final_agent_info": bool(episode.final_agent_info),
            'a return_ that is not the sum of the rewards': not is_sum,
            'the absence of a final observation, for which TF-Agents itself will see zeros': has_zeros,
        }
        self.lost |= dict.fromkeys(loss for loss, happens in losses.items() if happens)

    def _describe(self, records: PyTree, n_actions: int | None) -> Spec:
        signature = pytree.tree_map(TensorSignature.of_rows, records)
        flags = (HAS_NEXT_OBSERVATION,) if self._transitions else ()
        spec = Spec(signature, flags=flags, facts={'whole_episodes': True})
        action = 'action_step/action' if self._transitions else 'action'
        if source := self._source:
            _add_bounds(spec, action, source.action_space)
            for path in ('observation', 'time_step/observation', 'next_time_step/observation'):
                _add_bounds(spec, path, source.observation_space)
            facts = {key: getattr(source, key) for key in ENV_FACTS if getattr(source, key) is not None}
            facts |= {'metadata': source.metadata} if source.metadata else {}
            try:
                spec.facts |= json.loads(json.dumps(facts))
            except (TypeError, ValueError):
                self.lost['an environment whose arguments are not JSON'] = None
        if n_actions:
            _add_bounds(spec, action, gym.spaces.Discrete(n_actions))
        return spec


def _add_bounds(spec: Spec, root: str, whole: Any) -> None:
    """Gives the leaves beneath `root` the bounds of a Gymnasium space, where it has any that fit them."""
    for path, space in leaf_spaces(whole, root).items():
        leaf, bounds = spec.columns.get(path), space_bounds(space)
        if leaf is None or bounds is None or leaf.shape != space.shape:
            continue
        if isinstance(space, gym.spaces.MultiBinary):  # Its dtype says enough.
            continue
        with np.errstate(invalid='ignore', over='ignore'):
            low, high = (np.asarray(bound).astype(leaf.dtype) for bound in bounds)
        if leaf.dtype.kind == 'f' or np.array_equal((low, high), bounds):
            # One number for a whole image keeps the spec small.
            low, high = (b.flat[0] if b.size and (b == b.flat[0]).all() else b for b in (low, high))
            spec.bounds[path] = low, high


def _pad(rows: np.ndarray, length: int, value: int = 0) -> np.ndarray:
    missing = length - len(rows)
    return np.concatenate([rows, np.full((missing, *rows.shape[1:]), value, rows.dtype)]) if missing else rows
