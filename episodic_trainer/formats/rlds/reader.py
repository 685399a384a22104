"""Reads RLDS as TensorFlow Datasets writes it: one Example per episode, described by `features.json`.

An episode of T actions has T+1 steps. The last holds the final observation, and its action, reward and
discount mean nothing, so that only `is_terminal` tells termination from truncation.
"""

import collections
import functools
import pathlib
import re
from collections.abc import Callable, Iterator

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
from episodic_trainer.formats.splits import ALL, choose_split
from episodic_trainer.formats.tf_agents import specs
from episodic_trainer.formats.tfrecord import example, example_episodes, record_files
from episodic_trainer.formats.tfrecord.example import Example

TITLE = 'RLDS'
FEATURES, INFO = 'features.json', 'dataset_info.json'

_SCALARS = ('is_first', 'is_last', 'is_terminal', 'reward', 'discount')
_DEFAULT_TEMPLATE = '{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}'
_PLACEHOLDERS = {'SPLIT': r'([\w-]+)', 'DATASET': r'\w+', 'FILEFORMAT': r'\w+'}
_Remark = Callable[[str], None]


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a shard or a JSON sidecar of a TFDS dataset that has steps."""
    if path.name in (FEATURES, INFO):
        return _has_steps(path.parent / FEATURES)
    return example_episodes.detect(path) and _root(path) is not None and not specs.find(path)


def open_files(
    paths: list[pathlib.Path], *, split: str | None = None, keep_last_action: bool = False
) -> Dataset:
    """Opens RLDS datasets.

    Args:
        paths: Shards. A sidecar without any of its shards stands for them all.
        split: By default 'train', or the only split among `paths`. 'all' reads every split.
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
        described = info.get('splits', [])
        stated = {each['name']: list(map(int, each.get('shardLengths', []))) for each in described}
        templates = [each['filepathTemplate'] for each in described if 'filepathTemplate' in each]
        patterns = [_pattern(template) for template in dict.fromkeys([*templates, _DEFAULT_TEMPLATE])]
    splits = collections.defaultdict(list)
    for shard in shards or filter(example_episodes.detect, walk(root)):
        matches = (pattern.search(shard.absolute().as_posix()) for pattern in patterns)
        match = next(filter(None, matches), None)
        splits[match[1] if match and match.groups() else 'train'].append(shard)
    found = sorted(splits)
    chosen = found if split == ALL and found else [_choose(root, found, split)]
    expected: dict[pathlib.Path, int] = {}
    for name in chosen:
        lengths = stated.get(name, [])
        if is_whole and (missing := sum(map(bool, lengths)) - len(splits[name])) > 0:
            warn(f"{root} lacks {missing} of the {len(lengths)} shards of '{name}'.")
        lengths = lengths if len(lengths) == len(splits[name]) else [0] * len(splits[name])
        expected |= zip(splits[name], lengths, strict=True)
    is_counted = all(any(expected[shard] for shard in splits[name]) for name in chosen)
    others = {
        name: f"the split '{name}'; split='all' reads every split" for name in found if name not in chosen
    }
    steps = features['steps']
    return Dataset(
        root,
        TITLE,
        functools.partial(
            _read, expected, choose_split(expected, splits, ALL, root), features, keep_last_action
        ),
        n_episodes=sum(expected.values()) if is_counted else None,
        left_out_files={shard: reason for name, reason in others.items() for shard in splits[name]},
        columns={} if 'reward' in steps else {role: [f'steps/{role}'] for role in ('observation', 'action')},
        splits={name: sum(lengths) for name, lengths in stated.items() if lengths},
    )


def _pattern(template: str) -> re.Pattern[str]:
    """Returns what the path of a shard ends with, given its `filepathTemplate`. Group 1 is the split."""
    parts = re.split(r'\{(\w+)\}', template)
    if len(parts) > 17:
        raise DataError(f'its filepathTemplate has too many placeholders: {template:.200}')
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [_PLACEHOLDERS.get(name, r'\d+(?:-of-\d+)?') for name in parts[1::2]]
    return re.compile(f'/{"".join(parts)}$')


def _choose(root: pathlib.Path, found: list[str], split: str | None) -> str:
    if not found:
        raise DataError(f'{root} has {FEATURES} but no shards. Copy them there.')
    if split is None:
        split = found[0] if len(found) == 1 else 'train'
    if split not in found:
        raise UsageError(
            f'{root} has no split {split!r}.{suggestion(str(split), found)} '
            f'Pass split= one of {found} or {ALL!r}, or give the shards of one split.'
        )
    return split


def _check_steps(steps: PyTree) -> None:
    for key in ('observation', 'action'):
        if not isinstance(steps, dict) or not pytree.leaves(steps.get(key)):
            raise DataError(f"its steps have no '{key}', so they make no episodes.")
    for key in sorted(steps.keys() & _SCALARS):
        leaf = steps[key]
        if not isinstance(leaf, Feature) or leaf.shape not in ((), (1,)) or leaf.depth != 1:
            raise DataError(f"'steps/{key}' is not one number per step.")
    if not steps.keys() & set(_SCALARS):
        raise DataError(f'its steps have none of {", ".join(_SCALARS)}.')


def _read(
    shards: dict[pathlib.Path, int],
    infos: dict[pathlib.Path, dict[str, str]],
    features: PyTree,
    keep_last_action: bool,
) -> Iterator[Episode]:
    remarks = Remarks()
    for shard, expected in shards.items():
        reader = record_files.RecordReader(shard)
        for index, record in enumerate(reader):
            remark = functools.partial(remarks.make, f'{shard}, episode {index}:')
            with blame(shard, f'episode {index}'):
                episode = _episode(example.parse(record), features, keep_last_action, remark)
            if episode is not None:
                episode.info |= infos[shard]
                yield episode
        reader.is_cut_off |= reader.count < expected
        reader.warn_if_cut_off('episodes')


def _episode(values: Example, features: PyTree, keep_last_action: bool, remark: _Remark) -> Episode | None:
    metadata = dict(features)
    fields = dict(metadata.pop('steps'))
    present = {key: fields.pop(key) for key in _SCALARS if key in fields}
    count = len(next(iter(present.values())).decode(values))
    length = count if keep_last_action else count - 1
    if length < 1:
        remark('episodes without an action, like this one, are left out.')
        return None
    scalars = {key: leaf.decode(values, count).reshape(count) for key, leaf in present.items()}
    n_actions = fields['action'].n_classes if isinstance(fields['action'], Feature) else None
    required = fields.pop('observation'), fields.pop('action')
    observations, action = pytree.tree_map(lambda leaf: leaf.decode(values, count), required)
    extras = _optional(fields, values, count, remark)
    numbers = _select(observations, is_text=False)
    if pytree.leaves(numbers) and pytree.leaves(text := _select(observations, is_text=True)):
        observations, extras['observation'] = numbers, text  # A network takes only numbers.
    if 'reward' not in scalars:
        remark('the dataset has no rewards, so they are read as 0.')
    rewards = scalars.get('reward', np.zeros(count, np.float32))
    acted = [rewards, *pytree.leaves(_select(action, is_text=False))]
    if length < count and any(np.any(rows[-1]) for rows in acted):
        remark(
            'the last step has an action or a reward, which RLDS defines as meaningless, so it is left '
            'out. If they are real in this dataset, pass keep_last_action=True.'
        )
    if 'is_first' in scalars and scalars['is_first'][1:].any():
        raise DataError('is_first is set after its first step, so it holds more than one episode.')
    discount = scalars.get('discount', np.ones(count))[:length]
    is_terminal = scalars.get('is_terminal', discount[-1:] == 0)
    terminated = bool(is_terminal[-1])
    if is_terminal.any() and not terminated:
        remark('is_terminal is set before the last step but not on it, which is read as truncation.')
    is_plain = (discount[:-1] == 1).all() and discount[-1] in (1, 1 - terminated)
    info = _optional(metadata, values, None, remark)
    return Episode.from_arrays(
        observations,
        pytree.take(action, slice(length)),
        rewards[:length],
        terminated=terminated,
        agent_info=pytree.take(extras, slice(length)),
        discount=None if is_plain else discount,
        action_space_size=n_actions,
        info=pytree.tree_map(lambda array: array if array.ndim else array.item(), info),
    )


def _optional(fields: dict[str, PyTree], values: Example, count: int | None, remark: _Remark) -> PyTree:
    """Decodes fields that an episode can do without."""
    decoded = {}
    for key, field in fields.items():
        try:
            is_leaf = isinstance(field, Feature)
            decoded[key] = field.decode(values, count) if is_leaf else _optional(field, values, count, remark)
        except NoArrayError as error:
            remark(f'{error} It is left out.')
    return decoded


def _select(tree: PyTree, *, is_text: bool) -> PyTree:
    """Returns only the leaves of nested dicts that are text, or only those that are not."""
    if not isinstance(tree, dict):
        return tree if (tree.dtype.kind in 'UO') == is_text else None
    selected = {key: _select(child, is_text=is_text) for key, child in tree.items()}
    return {key: child for key, child in selected.items() if pytree.leaves(child)}
