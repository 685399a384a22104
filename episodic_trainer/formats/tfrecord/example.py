"""`tf.train.Example`: named flat lists of float32, of int64 or of byte strings."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.formats.io import images, limits
from episodic_trainer.formats.tfrecord import protos

Values: TypeAlias = np.ndarray | list[bytes]
"""What one feature holds: a flat float32 or int64 array, or byte strings."""

Example: TypeAlias = dict[str, Values]

_LISTS: dict[np.dtype, str] = {np.dtype(np.float32): 'float_list', np.dtype(np.int64): 'int64_list'}
_JFIF = b'\xff\xd8\xff\xe0\x00\x10JFIF\x00'


def parse(record: bytes) -> Example:
    """Returns the features of one Example by name."""
    return {name.decode(errors='replace'): _values(each[-1]) for name, each in _group([record]).items()}


def to_text(strings: list[bytes], what: str) -> np.ndarray:
    """Returns byte strings as an array of `str`, or of `bytes` objects if they are not all text."""
    try:
        texts = [string.decode() for string in strings]
    except UnicodeDecodeError:
        return np.array(strings, object)
    if any(text.endswith('\0') for text in texts):  # NumPy's strings would lose these.
        return np.array(strings, object)
    limits.check_array((len(texts), max(map(len, texts), default=0)), 4, what)
    return np.array(texts, str)


def decode_rows(records: list[bytes], columns: Mapping[str, TensorSignature]) -> dict[str, np.ndarray]:
    """Returns `[len(records), *shape]` for each column, from Examples in TF-Agents' encoding.

    That is a list for float32 and int64, and for any other dtype one string of raw bytes, or a JPEG.
    """
    groups = _group(records)
    return {
        name: _decode_column(groups[name.encode()], len(records), leaf, f"the feature '{name}'")
        for name, leaf in columns.items()
    }


def encode_rows(columns: Mapping[str, np.ndarray]) -> list[bytes]:
    """Returns an Example for each row of the `[N, ...]` columns, as `decode_rows` expects them."""
    entries = [_encode_column(name, rows) for name, rows in columns.items()]
    return [protos.serialize('RawExample', features=b''.join(row)) for row in zip(*entries, strict=True)]


def _group(records: list[bytes]) -> dict[bytes, list[bytes]]:
    """Returns the serialized Features of all the records, by name."""
    entries = protos.parse('Example', b''.join(records)).features.entries
    keys, values = entries.keys[:], entries.values[:]
    if len(keys) != len(values):
        raise DataError('it is not a valid Example message: a feature lacks its name or its values.')
    groups: dict[bytes, list[bytes]] = collections.defaultdict(list)
    width = len(keys) // len(records)
    if keys == keys[:width] * len(records) and len(set(keys[:width])) == width:
        groups.update({key: values[index::width] for index, key in enumerate(keys[:width])})
        return groups  # Most writers keep to one order, which saves the loop below.
    for key, value in zip(keys, values, strict=True):
        groups[key].append(value)
    return groups


def _values(feature: bytes) -> Values:
    parsed = protos.parse('Feature', feature)
    for dtype, kind in _LISTS.items():
        if parsed.HasField(kind):
            return np.array(getattr(parsed, kind).value, dtype)
    return parsed.bytes_list.value[:]


def _decode_column(features: list[bytes], count: int, leaf: TensorSignature, what: str) -> np.ndarray:
    if len(features) != count:
        raise DataError(f'{what} is {"missing" if len(features) < count else "repeated"}.')
    size, kind = math.prod(leaf.shape), _LISTS.get(leaf.dtype, 'bytes_list')
    # Joining would hide a short row beside a long one. Only integers take a varying number of bytes,
    # so of the others it is enough to count one feature of each length.
    distinct = set(features) if kind == 'int64_list' else _one_of_each_length(features)
    expected = 1 if kind == 'bytes_list' else size
    for feature in distinct:
        if (found := len(getattr(protos.parse('Feature', feature), kind).value)) != expected:
            raise DataError(f'{what} has {found} values in its {kind}, but {leaf} needs {expected}.')
    values = getattr(protos.parse('Feature', b''.join(features)), kind).value
    if len(values) != count * expected:
        raise DataError(f'{what} has {len(values)} values, but {count} of {leaf} need {count * expected}.')
    if kind != 'bytes_list':
        return np.array(values, leaf.dtype).reshape(count, *leaf.shape)
    strings = values[:]
    is_image = leaf.dtype == np.uint8 and len(leaf.shape) == 3
    if is_image and strings[0].startswith(_JFIF) and strings[0].endswith(b'\xff\xd9'):
        return images.decode_images(strings, what, leaf.shape)
    n_bytes = size * leaf.dtype.itemsize
    if lengths := set(map(len, strings)) - {n_bytes}:
        raise DataError(f'{what} has {min(lengths):,} bytes, but {leaf} needs {n_bytes:,}.')
    return protos.from_raw(b''.join(strings), leaf.dtype, what).reshape(count, *leaf.shape)


def _one_of_each_length(strings: list[bytes]) -> list[bytes]:
    if len(set(map(len, strings))) == 1:
        return strings[:1]
    return list({len(string): string for string in strings}.values())


def _encode_column(name: str, rows: np.ndarray) -> list[bytes]:
    """Returns each row's entry in an Example's map of features."""
    size = math.prod(rows.shape[1:]) * rows.itemsize
    raw = protos.to_raw(rows)
    payloads = [raw[index * size : (index + 1) * size] for index in range(len(rows))]
    if rows.dtype == np.int64:
        entries = {}
        for payload in set(payloads):
            values = np.frombuffer(payload, '<i8').tolist()
            entries[payload] = _entry(name, protos.serialize('Feature', int64_list={'value': values}))
        return [entries[payload] for payload in payloads]
    prefix = _prefix(name, _LISTS.get(rows.dtype, 'bytes_list'), size)
    return [prefix + payload for payload in payloads]


@functools.lru_cache(maxsize=1024)
def _prefix(name: str, kind: str, size: int) -> bytes:
    """Returns an entry without its `size` bytes of values, which come last."""
    entry = _entry(name, protos.serialize('RawFeature', **{kind: {'value': [bytes(size)]}}))
    return entry[: len(entry) - size]


def _entry(name: str, feature: bytes) -> bytes:
    return protos.serialize('Entries', entries={'keys': [name.encode()], 'values': [feature]})
