"""Reads TFRecords that hold one `tf.train.Example` per episode, under keys such as 'observation/arm'.

Nothing describes such a file. Roles follow from the names, as in tables, and the shapes from the number of
rewards in each of the first few episodes.
"""

import contextlib
import functools
import itertools
import math
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, UsageError, suggestion
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.formats.dataset import Dataset, common_path
from episodic_trainer.formats.io import images, limits
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.rows import conventions
from episodic_trainer.formats.rows.blocks import Rows
from episodic_trainer.formats.rows.columns import (
    FLAG_ROLES,
    NESTED_ROLES,
    ROLES,
    Columns,
    given_roles,
    nest,
    normalise,
    resolve,
    used_names,
)
from episodic_trainer.formats.rows.cutter import Alignment, Cutter
from episodic_trainer.formats.tfrecord import example, protos, record_files
from episodic_trainer.formats.tfrecord.example import Example

TITLE = 'one tf.Example per episode'
_DELIMITERS = ('/', ':', '|', '.', '__')
_IMAGE_MAGIC = (b'\x89PNG', images.JPEG_MAGIC)
_BORDER_ROLES = ('episode', 'start', 'length', 'step', 'time')  # A record is an episode, so none is needed.
_SAMPLE_EPISODES, _SAMPLE_BYTES = 100, 64 << 20


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a TFRecord file of Examples. A TensorBoard log is not."""
    return record_files.peek(path, 1) == b'\n'


def open_files(
    paths: list[pathlib.Path],
    *,
    columns: Columns | None = None,
    delimiter: str | None = None,
    shapes: Mapping[str, Any] | None = None,
    action_offset: int = 0,
    reward_offset: int = 0,
    closing_row: bool = False,
) -> Dataset:
    """Opens files whose records all have the same keys. The options after `shapes` are those of `Alignment`.

    Args:
        paths: The files.
        columns: Maps roles to keys, where those are not the usual ones.
        delimiter: What separates the levels of a key. By default the first of `/ : | . __` that occurs.
        shapes: For some keys, the shape of one step, or its `TensorSignature`, which raw bytes need.
    """
    alignment = Alignment(action_offset, reward_offset, closing_row)
    if delimiter is not None and not (isinstance(delimiter, str) and delimiter):
        raise UsageError(f"delimiter must be a string such as '/', but it is {delimiter!r}.")
    if not isinstance(shapes, Mapping | None):
        raise UsageError(f"shapes must be a dict such as {{'observation': (4,)}}, but it is {shapes!r:.200}.")
    with blame(paths[0]):
        schema = _Schema(_sample(paths), columns, delimiter, shapes or {}, alignment)
    return Dataset(common_path(paths), f'TFRecord ({TITLE})', functools.partial(_read, paths, schema))


def _sample(paths: list[pathlib.Path]) -> Iterator[Example]:
    """Yields the first episodes. Damage after the very first is left for the reading to report."""
    records = itertools.chain.from_iterable(map(record_files.RecordReader, paths))
    if (first := next(records, None)) is None:
        raise DataError('it is cut off before the end of its first episode.')
    yield example.parse(first)
    size = len(first)
    with contextlib.suppress(DataError):
        for record in itertools.islice(records, _SAMPLE_EPISODES - 1):
            yield example.parse(record)
            if (size := size + len(record)) > _SAMPLE_BYTES:
                break


def _read(paths: list[pathlib.Path], schema: '_Schema') -> Iterator[Episode]:
    for path in paths:
        reader = record_files.RecordReader(path)
        decoded = _rows(reader, schema)
        blocks = conventions.watch_flags(decoded, schema.layout, schema.columns, schema.alignment, path)
        for index, rows in enumerate(blocks):
            where = functools.partial('{}, episode {}, step {}'.format, path, index)
            with blame(path, f'episode {index}'):
                episode = Cutter(schema.alignment, where).build(rows)
            if episode is not None:
                episode.info = rows['info']
                yield episode
        reader.warn_if_cut_off('episodes')


def _rows(reader: record_files.RecordReader, schema: '_Schema') -> Iterator[Rows]:
    for index, record in enumerate(reader):
        with blame(reader.path, f'episode {index}'):
            yield schema.rows(example.parse(record))


class _Items(NamedTuple):
    """A decoded feature. If it is flat, any number of its items may make one step; otherwise one does."""

    array: np.ndarray
    is_flat: bool


class _Schema:
    """Which key plays which role (the `layout`), and how many of its items make a step."""

    def __init__(
        self,
        sample: Iterator[Example],
        columns: Columns | None,
        delimiter: str | None,
        shapes: Mapping[str, Any],
        alignment: Alignment,
    ) -> None:
        self.columns, self.alignment = columns, alignment
        first = next(sample)
        if 'steps/is_first' in first and not columns:
            raise DataError('it is an RLDS shard, and needs its features.json. Put that file beside it.')
        self._signatures = {key: each for key, each in shapes.items() if isinstance(each, TensorSignature)}
        self._shapes = {}
        for key, shape in shapes.items():
            if key not in first:
                raise UsageError(f'shapes names {key!r}, which is not a key.{suggestion(str(key), first)}')
            self._shapes[key] = (self._signatures.get(key) or TensorSignature(shape)).shape
        occurring = (each for each in _DELIMITERS if any(each in key for key in first))
        delimiter = delimiter or next(occurring, '/')
        self._keys = {key.replace(delimiter, '/'): key for key in sorted(first)}
        defaults = dict.fromkeys(_BORDER_ROLES) | _nested_roles(list(self._keys))
        self.layout = resolve(list(self._keys), defaults | given_roles(columns), is_table=False)
        if ('reward',) not in self.layout:
            raise UsageError("The rewards give the number of steps, so columns['reward'] cannot be None.")
        self._reward = self._keys_of('reward')[0]
        self._widths = self._measure(first, sample)

    def _measure(self, first: Example, rest: Iterator[Example]) -> dict[str, int | None]:
        """Returns each key's items per step, or `None` if it belongs to the whole episode."""
        # For T rows, and for T+1, the width that every episode so far has agreed on.
        fits: dict[str, dict[int, int]] = {}
        counts = set()
        for features in itertools.chain([first], rest):
            count = len(self._items(features, self._reward).array) if features.keys() == first.keys() else 0
            if not count:
                continue
            for key in first:
                array, is_flat = self._items(features, key)
                given = math.prod(self._shapes[key]) if key in self._shapes else None
                found = _possible_widths(len(array), count, given if is_flat else 1)
                fits[key] = dict(found.items() & fits.get(key, found).items())
            counts.add(count)
            if len(counts) > 1:
                break
        if not counts:
            raise DataError(f'{self._reward!r} is empty.')
        extra = self._extra_observations(fits, max(counts))
        observed = self._keys_of('observation')
        return {key: fits[key].get(extra if key in observed else 0) for key in fits}

    def _extra_observations(self, fits: dict[str, dict[int, int]], count: int) -> int:
        """Returns 1 if there are final observations beyond the rows of the rewards, and otherwise 0."""
        if self.alignment.always_closes or self._keys_of('next_observation'):
            return 0
        keys = self._keys_of('observation')
        possible = {0, 1}.intersection(*(fits[key] for key in keys))
        if len(possible) == 2:
            key, widths = keys[0], fits[keys[0]]
            raise DataError(
                f'its episodes have {count} rewards, so {key!r} could be {count} observations of {widths[0]} '
                f'values, or {count + 1} of {widths[1]}. Say which, as in shapes={{{key!r}: ({widths[1]},)}}.'
            )
        return possible.pop() if possible else int(1 in fits[keys[0]])

    def rows(self, features: Example) -> Rows:
        """Returns an episode's rows, with its fields that are not per step under 'info'."""
        if odd := features.keys() ^ set(self._keys.values()):
            raise DataError(f'{min(odd)!r} is in this episode or in the first, but not in both.')
        if not (count := len(self._items(features, self._reward).array)):
            raise DataError(f'{self._reward!r} is empty.')
        leaves = {}
        for path, leaf in self.layout.items():
            role, keys = path[0], [self._keys[name] for name in used_names({path: leaf})]
            arrays = [self._items(features, key).array for key in keys]
            is_whole = self._widths[keys[0]] is None
            if role in FLAG_ROLES:
                leaves[path] = _flags(arrays[0], count, keys[0])
            elif is_whole and (role == 'agent_info' or (role == 'discount' and len(arrays[0]) == 1)):
                whole = np.concatenate(arrays)
                leaves['info', *(path[1:] or path)] = whole.item() if whole.shape == (1,) else whole
            elif isinstance(leaf, list):
                parts = [self._steps(key, each, count, role) for key, each in zip(keys, arrays, strict=True)]
                leaves[path] = np.hstack([part.reshape(len(part), -1) for part in parts])
            else:
                leaves[path] = self._steps(keys[0], arrays[0], count, role)
        rows = {'row': np.arange(count), 'info': {}, **nest(leaves)}
        if 'next_observation' in rows:
            conventions.check_next_shapes(leaves, 'the episode')
        return rows

    def _steps(self, key: str, array: np.ndarray, count: int, role: str) -> np.ndarray:
        """Returns `[count, ...]`, or `[count + 1, ...]` for observations that include the final one."""
        width = self._widths[key]
        if array.dtype.kind not in 'biuf' and role != 'agent_info':
            raise DataError(
                f'{key!r} holds text or raw bytes. For raw bytes, pass shapes={{{key!r}: '
                f'TensorSignature(shape, dtype)}}; otherwise choose the {role} with the option columns.'
            )
        may_have_final = role == 'observation' and not self.alignment.always_closes
        allowed = (count, count + 1) if may_have_final else (count,)
        if not width or len(array) / width not in allowed or (width > 1 and role not in NESTED_ROLES):
            raise DataError(
                f'{key!r} has {len(array):,} values beside {count} rewards, which is not '
                f'{" or ".join(map(str, allowed))} rows of the same width in every episode.'
            )
        shape = self._shapes.get(key, array.shape[1:] or ((width,) if width > 1 else ()))
        if math.prod(shape) != width * math.prod(array.shape[1:]):
            raise DataError(f'{key!r} has steps of shape {array.shape[1:]}, but shapes says {shape}.')
        steps = array.reshape(len(array) // width, *shape)
        if key in self._signatures:
            steps = self._signatures[key].conform(steps, repr(key))
        return steps if role in NESTED_ROLES else steps.reshape(count)

    def _keys_of(self, role: str) -> list[str]:
        return [self._keys[name] for name in used_names(self.layout, role)]

    def _items(self, features: Example, key: str) -> _Items:
        values, what = features[key], repr(key)
        if isinstance(values, np.ndarray) or not values:
            return _Items(np.asarray(values), True)
        if (tensors := _tensors(values, what)) is not None:
            return _Items(tensors, False)
        if all(value.startswith(_IMAGE_MAGIC) for value in values):
            return _Items(images.decode_images(values, what), False)
        if key in self._signatures:
            return _Items(protos.from_raw(b''.join(values), self._signatures[key].dtype, what), True)
        return _Items(example.to_text(values, what), False)


def _possible_widths(size: int, count: int, needed: int | None) -> dict[int, int]:
    """Returns the widths in which `size` items make `count` + 0 or + 1 rows, by that extra number."""
    widths = {extra: size // (count + extra) for extra in (0, 1) if size and not size % (count + extra)}
    return {extra: width for extra, width in widths.items() if not needed or width == needed}


def _nested_roles(names: list[str]) -> dict[str, Any]:
    """Spells out nested observations and actions, lest 'camera_1' and 'camera_2' be stacked as in a table."""
    all_paths = [tuple(name.split('/')) for name in names]
    found = {}
    for role in ('observation', 'action', 'next_observation'):
        for stem in (name + plural for name in ROLES[role].split() for plural in ('', 's')):
            paths = {path: '/'.join(path) for path in all_paths if normalise(path[0]) == stem}
            if paths:
                limits.check_nesting(max(map(len, paths)), f'The {role}')
                if not any(path[:depth] in paths for path in paths for depth in range(1, len(path))):
                    found[role] = next(iter(nest(paths).values()))
                break
    return found


def _tensors(strings: list[bytes], what: str) -> np.ndarray | None:
    """Undoes `tf.io.serialize_tensor` of a whole array or of each step; `None` for other strings."""
    if not all(string[:1] == b'\x08' and string[2:3] == b'\x12' for string in strings):
        return None
    try:
        arrays = [protos.read_tensor(protos.parse('Tensor', string), what) for string in strings]
    except DataError:
        return None
    limits.check_decompressed_size(sum(array.nbytes for array in arrays), what)
    return np.array(arrays[0], ndmin=1) if len(arrays) == 1 else np.stack(arrays)


def _flags(array: np.ndarray, count: int, key: str) -> np.ndarray:
    """Returns `[count]` booleans from one flag per row, per observation, or for the whole episode."""
    if array.shape not in ((1,), (count,), (count + 1,)) or not np.isin(array, (0, 1)).all():
        raise DataError(
            f'{key!r} should be 1, {count} or {count + 1} flags of 0 or 1, but it is {array!r:.80}. '
            'If it is something else, map its role to None with the option columns.'
        )
    return np.concatenate([np.zeros(count, bool), array != 0])[-count:]
