"""Reads RLDS as TensorFlow Datasets writes it: one Example per episode, described by `features.json`.

An episode of T actions has T+1 steps. The last holds the final observation, and its action, reward and
discount mean nothing, so that only `is_terminal` tells termination from truncation.
"""

import collections
import functools
import pathlib
import re
from collections.abc import Iterator, Mapping

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, UsageError, suggestion
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.dataset import Dataset, chain
from episodic_trainer.formats.io import json_files
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.folders import walk
from episodic_trainer.formats.io.remarks import Remarks, warn
from episodic_trainer.formats.rlds.features import Feature, NoArrayError, parse_features
from episodic_trainer.formats.tf_agents import specs
from episodic_trainer.formats.tfrecord import example, record_files
from episodic_trainer.formats.tfrecord.example import Values

TITLE = 'RLDS'
FEATURES, INFO = 'features.json', 'dataset_info.json'

_FLAGS = ('is_first', 'is_last', 'is_terminal')
_SCALARS = (*_FLAGS, 'reward', 'discount')
_DEFAULT_TEMPLATE = '{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}'
_PLACEHOLDERS = {'SPLIT': r'(?P<split>[\w-]+)', 'DATASET': r'\w+', 'FILEFORMAT': r'\w+'}


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a shard or a JSON sidecar of a TFDS dataset that has steps."""
    if path.name in (FEATURES, INFO):
        return _has_steps(path.parent / FEATURES)
    head = record_files.peek(path, 1)
    return head == b'\n' and _root(path) is not None and not specs.find(path)


def open_files(
    paths: list[pathlib.Path], *, split: str | None = None, keep_last_action: bool = False
) -> Dataset:
    """Opens RLDS datasets.

    Args:
        paths: Shards. A sidecar without any of its shards stands for them all.
        split: By default 'train', or the only split among `paths`.
        keep_last_action: For datasets whose last step has a real action and reward, against RLDS's rule.
            Their episodes then have no final observation.
    """
    by_root = collections.defaultdict(list)
    for path in paths:
        if (root := path.parent if path.name in (FEATURES, INFO) else _root(path)) is None:
            raise DataError(f'{path} cannot be read as RLDS without its {FEATURES}. Put that file beside it.')
        by_root[root].append(path)
    return chain([_open(root, files, split, keep_last_action) for root, files in by_root.items()])


def _has_steps(features: pathlib.Path) -> bool:
    head = json_files.read_head(features, 1 << 22)
    return 'tensorflow_datasets' in head and '"steps' in head


def _root(shard: pathlib.Path) -> pathlib.Path | None:
    """Returns the dataset's folder. A template may put shards in a folder for each split."""
    folders = (shard.parent, shard.absolute().parent.parent)
    return next((folder for folder in folders if _has_steps(folder / FEATURES)), None)


def _open(
    root: pathlib.Path, paths: list[pathlib.Path], split: str | None, keep_last_action: bool
) -> Dataset:
    with blame(root / FEATURES):
        features = parse_features(json_files.read_json(root / FEATURES))
        _check_steps(features['steps'])
    shards = [path for path in paths if path.name not in (FEATURES, INFO)]
    is_whole = len(shards) < len(paths)
    with blame(root / INFO):
        info = json_files.read_json(root / INFO) if (root / INFO).exists() else {}
        if (container := info.get('fileFormat', 'tfrecord')) != 'tfrecord':
            raise DataError(f"its shards are {container} files. Write it again with file_format='tfrecord'.")
        stated = {
            each['name']: list(map(int, each.get('shardLengths', []))) for each in info.get('splits', [])
        }
        templates = [
            each['filepathTemplate'] for each in info.get('splits', []) if 'filepathTemplate' in each
        ]
        patterns = [_pattern(template) for template in dict.fromkeys([*templates, _DEFAULT_TEMPLATE])]
    splits = collections.defaultdict(list)
    for shard in shards or [file for file in walk(root) if record_files.peek(file, 1) == b'\n']:
        matches = (pattern.search(shard.absolute().as_posix()) for pattern in patterns)
        match = next(filter(None, matches), None)
        splits[(match and match.groupdict().get('split')) or 'train'].append(shard)
    split = _choose(root, sorted(splits), split)
    lengths = stated.get(split, [])
    if is_whole and (missing := sum(map(bool, lengths)) - len(splits[split])) > 0:
        warn(f"{root} lacks {missing} of the {len(lengths)} shards of '{split}'.")
    expected = lengths if len(lengths) == len(splits[split]) else [0] * len(splits[split])
    return Dataset(
        path=root,
        format='RLDS',
        read=functools.partial(
            _read, dict(zip(splits[split], expected, strict=True)), features, keep_last_action
        ),
        n_episodes=sum(expected) or None,
    )


def _pattern(template: str) -> re.Pattern[str]:
    """Returns what the path of a shard ends with, given its `filepathTemplate`."""
    parts = re.split(r'\{(\w+)\}', template)
    if len(parts) > 17:
        raise DataError(f'its filepathTemplate has too many placeholders: {template:.200}')
    placeholders = dict(_PLACEHOLDERS)
    pattern = ''
    for index, part in enumerate(parts):
        pattern += placeholders.get(part, r'\d+(?:-of-\d+)?') if index % 2 else re.escape(part)
        if index % 2 and part == 'SPLIT':
            placeholders['SPLIT'] = '(?P=split)'
    return re.compile(f'/{pattern}$')


def _choose(root: pathlib.Path, found: list[str], split: str | None) -> str:
    if not found:
        raise DataError(f'{root} has {FEATURES} but no shards. Copy them there.')
    if split is None:
        split = found[0] if len(found) == 1 else 'train'
    if split not in found:
        raise UsageError(
            f'{root} has no split {split!r}.{suggestion(str(split), found)} '
            f'Pass split= one of {found}, or give the shards of one split.'
        )
    return split


def _check_steps(steps: PyTree) -> None:
    for key in ('observation', 'action'):
        if not isinstance(steps, dict) or not pytree.leaves(steps.get(key)):
            raise DataError(f"its steps have no '{key}', so they make no episodes.")
    for key in _SCALARS:
        leaf = steps.get(key)
        if leaf is not None and not (
            isinstance(leaf, Feature) and leaf.shape in ((), (1,)) and leaf.depth == 1
        ):
            raise DataError(f"'steps/{key}' is not one number per step.")
    if not steps.keys() & set(_SCALARS):
        raise DataError(f'its steps have none of {", ".join(_SCALARS)}.')


def _read(shards: dict[pathlib.Path, int], features: PyTree, keep_last_action: bool) -> Iterator[Episode]:
    decoder = _Decoder(features, keep_last_action)
    for shard, expected in shards.items():
        reader = record_files.RecordReader(shard)
        for index, record in enumerate(reader):
            with blame(shard, f'episode {index}'):
                episode = decoder.episode(example.parse(record), f'{shard}, episode {index}')
            if episode is not None:
                yield episode
        reader.is_cut_off |= reader.count < expected
        reader.warn_if_cut_off('episodes')


class _Decoder:
    """Turns parsed Examples into episodes."""

    def __init__(self, features: dict[str, PyTree], keep_last_action: bool) -> None:
        self.features, self.keep_last_action = features, keep_last_action
        self._remarks = Remarks()

    def episode(self, values: Mapping[str, Values], where: str) -> Episode | None:
        self._remark = functools.partial(self._remarks.make, f'{where}:')
        fields = dict(self.features['steps'])
        present = {key: fields.pop(key) for key in _SCALARS if key in fields}
        count = len(next(iter(present.values())).decode(values))
        length = count if self.keep_last_action else count - 1
        if length < 1:
            self._remark('episodes without an action, like this one, are left out.')
            return None
        scalars = {key: leaf.decode(values, count).reshape(count) for key, leaf in present.items()}
        action_field = fields.pop('action')
        observations, action = pytree.tree_map(
            lambda leaf: leaf.decode(values, count), (fields.pop('observation'), action_field)
        )
        extras = self._optional(fields, values, count)
        numbers = _select(observations, is_text=False)
        if pytree.leaves(numbers) and pytree.leaves(text := _select(observations, is_text=True)):
            observations, extras['observation'] = numbers, text  # A network takes only numbers.
        if 'reward' not in scalars:
            self._remark('the dataset has no rewards, so they are read as 0.')
        rewards = scalars.get('reward', np.zeros(count, np.float32))
        last = [rows[-1] for rows in pytree.leaves(_select((rewards, action), is_text=False))]
        if length < count and any(np.any(row) for row in last):
            self._remark(
                'the last step has an action or a reward, which RLDS defines as meaningless, so it is left '
                'out. If they are real in this dataset, pass keep_last_action=True.'
            )
        discount = scalars.get('discount', np.ones(count))[:length]
        terminated = self._has_terminated(scalars, discount)
        is_plain = (discount[:-1] == 1).all() and discount[-1] in (1, 1 - terminated)
        info = self._optional(
            {key: leaf for key, leaf in self.features.items() if key != 'steps'}, values, None
        )
        return Episode.from_arrays(
            observations,
            pytree.take(action, slice(length)),
            rewards[:length],
            terminated=terminated,
            agent_info=pytree.take(extras, slice(length)),
            discount=None if is_plain else discount,
            action_space_size=action_field.n_classes if isinstance(action_field, Feature) else None,
            info=pytree.tree_map(lambda array: array if array.ndim else array.item(), info),
        )

    def _has_terminated(self, scalars: dict[str, np.ndarray], discount: np.ndarray) -> bool:
        if 'is_first' in scalars and scalars['is_first'][1:].any():
            raise DataError('is_first is set after its first step, so it holds more than one episode.')
        if 'is_terminal' not in scalars:
            return bool(discount[-1] == 0)
        if scalars['is_terminal'].any() and not scalars['is_terminal'][-1]:
            self._remark(
                'is_terminal is set before the last step but not on it, which is read as truncation.'
            )
        return bool(scalars['is_terminal'][-1])

    def _optional(self, fields: dict[str, PyTree], values: Mapping[str, Values], count: int | None) -> PyTree:
        """Decodes fields that an episode can do without."""
        decoded = {}
        for key, field in fields.items():
            try:
                decoded[key] = (
                    self._optional(field, values, count)
                    if isinstance(field, dict)
                    else field.decode(values, count)
                )
            except NoArrayError as error:
                self._remark(f'{error} It is left out.')
        return decoded


def _select(tree: PyTree, *, is_text: bool) -> PyTree:
    """Returns only the leaves of nested dicts that are text, or only those that are not."""
    if isinstance(tree, tuple):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return tree if (tree.dtype.kind in 'UO') == is_text else None
    selected = {key: _select(child, is_text=is_text) for key, child in tree.items()}
    return {key: child for key, child in selected.items() if pytree.leaves(child)}
