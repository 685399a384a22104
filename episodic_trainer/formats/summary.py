"""What a dataset holds, and what looks wrong with it, found in one streaming pass."""

import array
import collections
import hashlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.spaces import leaf_spaces, space_bounds
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.inventory import inventory
from episodic_trainer.formats.rows.blocks import breaks, differing_rows

N_BINS = 10
_STATISTICS = ('mean', 'std', 'min', 'median', 'max')
_MAX_EXAMPLES = 5
_MAX_LISTED_FEATURES = 256
_MAX_COUNTED_ACTIONS = 1024


@configurable
def summarize_dataset(
    dataset: Dataset, *, on_episode: Callable[[Episode], object] | None = None
) -> dict[str, Any]:
    """Reads a dataset once, and returns its statistics and anything suspicious, as a JSON-ready dict.

    It keeps under a hundred bytes for each episode. The result has these keys, among others:

    - 'signature': the shape, dtype and range of each leaf, by path.
    - 'return' and 'length': statistics and a histogram.
    - 'suspicious': a list of findings, each with a 'kind', a 'message', a 'count' of episodes and the indices
      of the first 'episodes'.
    - 'files' and 'columns': what was read.
    - 'left_out_files' and 'left_out_columns': why the rest was not.

    Args:
        dataset: What `open_dataset` returned.
        on_episode: A function that is called with each episode, to show progress.
    """
    summary = _Summary(dataset)
    with warnings.catch_warnings(record=True) as caught, np.errstate(all='ignore'):
        warnings.simplefilter('always', UserWarning)
        for episode in dataset:
            summary.add(episode)
            if on_episode:
                on_episode(episode)
        result = summary.result()
    result['suspicious'] += reader_findings(caught)
    return result


def reader_findings(caught: list[warnings.WarningMessage]) -> list[dict[str, Any]]:
    """Returns warnings in the form of the entries of 'suspicious'."""
    messages = dict.fromkeys(str(each.message) for each in caught if issubclass(each.category, UserWarning))
    return [_finding('reader_warning', message) for message in messages]


def _finding(kind: str, message: str) -> dict[str, Any]:
    return {'kind': kind, 'message': message, 'count': 0, 'episodes': []}


class _LeafRange:
    """The range of each element of a leaf, over the episodes in which it has its first shape."""

    def __init__(self, rows: np.ndarray) -> None:
        self.shape, self.dtype, self.description = rows.shape[1:], _dtype_name(rows), _describe(rows)
        self.low: Any = None
        self.high: Any = None

    def update(self, rows: np.ndarray) -> bool:
        """Takes in `[T, ...]` rows, and says whether all are finite."""
        if rows.dtype.kind not in 'biuf' or not rows.size:
            return True
        is_finite = rows.dtype.kind != 'f' or bool(np.isfinite(rows).all())
        if rows.shape[1:] == self.shape:
            rows = rows if is_finite else np.where(np.isfinite(rows), rows, np.nan)
            low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
            self.low = low if self.low is None else np.fmin(self.low, low)
            self.high = high if self.high is None else np.fmax(self.high, high)
        return is_finite

    def result(self) -> dict[str, Any]:
        has_range = self.low is not None
        return {
            'shape': list(self.shape),
            'dtype': self.dtype,
            'min': _number(np.fmin.reduce(self.low, axis=None)) if has_range else None,
            'max': _number(np.fmax.reduce(self.high, axis=None)) if has_range else None,
        }


class _Summary:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._returns, self._lengths = array.array('d'), array.array('q')
        self._digests = bytearray()
        self._counts: collections.Counter[str] = collections.Counter()
        self._actions: collections.Counter[int] | None = collections.Counter()
        self._leaves: dict[str, _LeafRange] = {}
        self._findings: dict[tuple[str, str], dict[str, Any]] = {}
        self._final: dict[str, np.ndarray] | None = None
        spaces = leaf_spaces(dataset.action_space, 'action')
        self._bounds = {path: bounds for path, space in spaces.items() if (bounds := space_bounds(space))}

    def add(self, episode: Episode) -> None:
        steps = episode.transition_batch
        self._returns.append(episode.return_ or 0.0)
        self._lengths.append(len(episode))
        self._counts['terminated'] += episode.terminated
        self._counts['labelled'] += episode.solved is not None
        self._counts['solved'] += bool(episode.solved)
        leaves = {
            path: rows
            for field in ('observation', 'action', 'reward', 'discount', 'agent_info')
            for path, rows in _named(getattr(steps, field), field).items()
        }
        self._check_leaves(leaves)
        self._check_actions(episode, _named(steps.action, 'action'))
        self._check_succession(episode)
        digest = hashlib.sha1(usedforsecurity=False)
        for path, rows in sorted(leaves.items()):
            if not path.startswith('agent_info'):
                digest.update(repr(rows.tolist()).encode() if rows.dtype.hasobject else rows.tobytes())
        self._digests += digest.digest()[:16]

    def _note(self, kind: str, message: str, about: str = '', index: int | None = None) -> None:
        """Counts the current episode under a finding. Those `about` one thing keep their first message."""
        finding = self._findings.setdefault((kind, about or message), _finding(kind, message))
        index = len(self._lengths) - 1 if index is None else index
        finding['count'] += 1
        if finding['count'] <= _MAX_EXAMPLES:
            finding['episodes'].append(index)

    def _check_leaves(self, leaves: dict[str, np.ndarray]) -> None:
        for path in self._leaves:
            if path not in leaves:
                self._note('changing_signature', f'{path} is missing from some episodes.')
        for path, rows in leaves.items():
            if path not in self._leaves:
                self._leaves[path] = _LeafRange(rows)
                if len(self._lengths) > 1:
                    self._note('changing_signature', f'{path} is absent at first, and appears later.')
            leaf = self._leaves[path]
            if _describe(rows) != leaf.description:
                message = f'{path} changes from {leaf.description} to {_describe(rows)}.'
                self._note('changing_signature', message, path)
            if not leaf.update(rows):
                self._note('not_finite', f'{path} holds NaN or infinity.')

    def _check_actions(self, episode: Episode, actions: dict[str, np.ndarray]) -> None:
        bounds = self._bounds
        if not bounds and episode.action_space_size:
            bounds = {'action': (0, episode.action_space_size - 1)}
        for path, (low, high) in bounds.items():
            rows = actions.get(path)
            if rows is None or rows.dtype.kind not in 'biuf' or np.shape(low) not in ((), rows.shape[1:]):
                continue
            outside = rows[(rows < low) & ~np.isclose(rows, low) | (rows > high) & ~np.isclose(rows, high)]
            if len(outside):
                limits = f'{np.min(low):g} to {np.max(high):g}'
                message = f'{path} lies outside its space, which spans {limits}: one is {outside[0]:g}.'
                self._note('action_outside_space', message, path)
        rows = actions.get('action')
        if self._actions is None or rows is None or rows.ndim > 1 or rows.dtype.kind not in 'iu':
            self._actions = None
        else:
            self._actions.update(rows.tolist())
            self._actions = self._actions if len(self._actions) <= _MAX_COUNTED_ACTIONS else None

    def _check_succession(self, episode: Episode) -> None:
        steps = episode.transition_batch
        now, following = (_named(tree, 'observation') for tree in (steps.observation, steps.next_observation))
        previous, self._final = self._final, None
        if not episode.has_final_observation:
            message = 'The final observation is not recorded, so the last step has no next observation.'
            self._note('missing_final_observation', message)
        if not _are_comparable(now, following):
            return
        if breaks(now, following).any():
            message = (
                "A step's next observation is not the following step's observation; rows may be missing."
            )
            self._note('next_observation_mismatch', message)
        first = pytree.take(now, slice(1))
        if previous and _are_comparable(previous, first) and not differing_rows(previous, first).any():
            message = (
                'An episode starts with the final observation of the one before it. Either a reset was '
                'recorded as a step, or one episode was split in two.'
            )
            self._note('reset_as_step', message)
        # Among a few discrete states, two are often equal by chance.
        if episode.has_final_observation and any(rows.dtype.kind == 'f' for rows in now.values()):
            self._final = pytree.take(following, slice(-1, None))
            for path, rows in self._final.items():
                if rows.dtype.kind == 'f' and not np.isfinite(rows).all() and np.isfinite(now[path]).all():
                    self._note('not_finite', f'{path} holds NaN or infinity.')

    def result(self) -> dict[str, Any]:
        dataset, count = self._dataset, len(self._lengths)
        _, firsts = np.unique(np.frombuffer(self._digests, 'V16'), return_index=True)
        for index in np.setdiff1d(np.arange(count), firsts).tolist():
            self._note('duplicate_episode', 'An episode is an exact copy of an earlier one.', index=index)
        findings = [*self._findings.values(), *self._constants()]
        if dataset.n_episodes not in (None, count):
            message = f'The files state {dataset.n_episodes} episodes, but {count} were read.'
            findings.append(_finding('episode_count', message))
        return {
            'path': str(dataset.path),
            'format': dataset.format,
            'env_id': dataset.env_id,
            **inventory(dataset),
            'n_episodes': count,
            'n_steps': sum(self._lengths),
            'n_terminated': self._counts['terminated'],
            'n_truncated': count - self._counts['terminated'],
            'n_solved': self._counts['solved'] if self._counts['labelled'] else None,
            'signature': {path: leaf.result() for path, leaf in self._leaves.items()},
            'action_counts': {str(a): n for a, n in sorted(self._actions.items())} if self._actions else None,
            'return': _distribution(np.array(self._returns)),
            'length': _distribution(np.array(self._lengths)),
            'suspicious': findings,
        }

    def _constants(self) -> list[dict[str, Any]]:
        findings = []
        for path, leaf in self._leaves.items() if sum(self._lengths) > 1 else ():
            if leaf.low is None or path.startswith(('agent_info', 'discount')):
                continue
            if path == 'reward' and not self._dataset.has_rewards:
                continue
            constant = np.asarray(leaf.low == leaf.high)
            kind = 'constant_reward' if path == 'reward' else 'constant_feature'
            if constant.all():
                value = f'is {float(leaf.low):g} at every step' if not leaf.shape else 'never changes'
                findings.append(_finding(kind, f'{path} {value}.'))
            elif constant.any() and constant.ndim == 1 and constant.size <= _MAX_LISTED_FEATURES:
                # In an image, constant pixels are the rule.
                listed = ', '.join(map(str, np.flatnonzero(constant)))
                findings.append(_finding(kind, f'{path} never changes at index {listed}.'))
        return findings


def _named(tree: PyTree, name: str) -> dict[str, np.ndarray]:
    leaves = {name: tree} if isinstance(tree, np.ndarray) else pytree.named_leaves({name: tree})
    return {path: np.asarray(rows) for path, rows in leaves.items()}


def _are_comparable(first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> bool:
    if not first or first.keys() != second.keys():
        return False
    pairs = [(rows, second[path]) for path, rows in first.items()]
    return all(a.shape == b.shape and {a.dtype.kind, b.dtype.kind} <= set('biuf') for a, b in pairs)


def _distribution(values: np.ndarray) -> dict[str, Any]:
    """Describes the finite `values`. Bins of whole numbers include both ends; others, only the low one."""
    values = values[np.isfinite(values)]
    if not len(values):
        return {**dict.fromkeys(_STATISTICS), 'histogram': []}
    low, high = values.min(), values.max()
    if (values % 1 == 0).all() and np.abs(values).max() < 2**53:
        low, high = int(low), int(high)
        width = math.ceil((high - low + 1) / N_BINS)
        bins = [(start, min(start + width - 1, high)) for start in range(low, high + 1, width)]
    else:
        shares = np.linspace(0, 1, min(N_BINS, len(values)) + 1)
        edges = np.unique(np.clip(low * (1 - shares) + high * shares, low, high)).tolist()
        bins = list(zip(edges, edges[1:] or edges, strict=False))
    counts = np.bincount(np.searchsorted([low for low, _ in bins], values, 'right') - 1, minlength=len(bins))
    histogram = [{'low': low, 'high': high, 'count': int(counts[i])} for i, (low, high) in enumerate(bins)]
    return {**{name: _number(getattr(np, name)(values)) for name in _STATISTICS}, 'histogram': histogram}


def _number(value: Any) -> int | float | None:
    if np.asarray(value).dtype.kind in 'biu':
        return int(value)
    return float(value) if math.isfinite(value) else None


def _dtype_name(rows: np.ndarray) -> str:
    return {'U': 'str', 'S': 'bytes'}.get(rows.dtype.kind, rows.dtype.name)


def _describe(rows: np.ndarray) -> str:
    return f'{_dtype_name(rows)}{list(rows.shape[1:])}'
