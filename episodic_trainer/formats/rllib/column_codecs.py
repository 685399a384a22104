"""Decodes the ways in which RLlib stores a column: JSON lists, packed pickles and msgpack."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.io import limits, pickles
from episodic_trainer.support.imports import import_extra

_PACKED_PREFIX = 'BCJNG'  # LZ4's magic number in base64.
_PICKLE_PREFIX = b'\x80'
_LZ4_MAX_RATIO = 256
_SMALLEST_IMAGE_SIDE = 32


def decode_column(stored: Any, name: str, depth: int = 0) -> PyTree:
    """Returns a column of N steps as a pytree of `[N, ...]` arrays of numbers.

    Args:
        stored: An array, a list from JSON, a dict of columns, or a pickle of the column or of each row.
        name: The column's name in messages.
        depth: How many dicts it lies in.
    """
    limits.check_nesting(depth, f'The column {name!r}')
    if isinstance(stored, dict):
        return {key: decode_column(child, name, depth + 1) for key, child in stored.items()}
    if isinstance(stored, np.ndarray) and stored.dtype != object:
        return stored
    if is_pickle(stored):
        return pytree.tree_map(np.array, pickles.load_arrays(_unpack(stored)))
    if isinstance(stored, list | np.ndarray) and len(stored):
        if is_pickle(stored[0]):
            return stack(list(_load_rows(map(_unpack, stored))), name)
        if isinstance(stored[0], dict):
            return decode_column({key: [row[key] for row in stored] for key in stored[0]}, name, depth)
    return _narrow(_numbers(stored, name))


def is_pickle(value: Any) -> bool:
    """Says whether `value` is a pickle, packed by RLlib or stored as it is by Ray Data."""
    if isinstance(value, bytes):
        return value.startswith((_PICKLE_PREFIX, _PACKED_PREFIX.encode()))
    return isinstance(value, str) and value.startswith(_PACKED_PREFIX)


def stack(rows: list[PyTree], name: str, depth: int = 0) -> PyTree:
    """Stacks the values of single steps, in which a list stands for a tuple."""
    limits.check_nesting(depth, f'The column {name!r}')
    first = rows[0]
    if isinstance(first, dict):
        return {key: stack([row[key] for row in rows], name, depth + 1) for key in first}
    if isinstance(first, list | tuple):
        return tuple(stack(list(items), name, depth + 1) for items in zip(*rows, strict=True))
    return _numbers(rows, name)


def load_state(item: bytes) -> dict[str, Any]:
    """Returns the state of an episode from msgpack, with its arrays of numbers decoded."""
    msgpack = import_extra('msgpack', 'formats', "Reading RLlib's episode files")
    return msgpack.unpackb(item, object_hook=_from_msgpack_numpy, strict_map_key=False)


def _from_msgpack_numpy(fields: dict[Any, Any]) -> Any:
    if b'nd' not in fields:
        return fields
    try:
        dtype = pickles.plain_dtype(fields[b'type'])
    except DataError:  # An array of objects is a pickle. It is an error only in a column that is needed.
        return None
    return np.frombuffer(fields[b'data'], dtype).reshape(fields[b'shape'] if fields[b'nd'] else ())


def _unpack(packed: str | bytes) -> bytes:
    """Returns the pickle in base64(LZ4 frame(pickle))."""
    if isinstance(packed, bytes) and packed.startswith(_PICKLE_PREFIX):
        return packed
    lz4 = import_extra('lz4.frame', 'formats', "Reading RLlib's compressed columns")
    frame = base64.b64decode(packed, validate=True)
    limits.check_decompressed_size(lz4.get_frame_info(frame)['content_size'], 'A compressed column')
    limit = min(len(frame) * _LZ4_MAX_RATIO, limits.MAX_DECOMPRESSED_BYTES)
    pickled, _, is_whole = lz4.decompress_chunk(lz4.create_decompression_context(), frame, max_length=limit)
    if not is_whole:
        raise DataError(f'A compressed column is cut off, or decompresses to more than {limit:,} bytes.')
    return pickled


def _load_rows(rows: Iterable[bytes]) -> Iterator[PyTree]:
    """Loads a pickle for each row. Most differ from the one before only in the array's own bytes."""
    model: Any = None
    before, after, total = b'', b'', 0
    for pickled in rows:
        total += len(pickled)
        limits.check_decompressed_size(total, 'A compressed column')
        is_alike = model is not None and len(pickled) == len(before) + model.nbytes + len(after)
        if is_alike and pickled.startswith(before) and pickled.endswith(after):
            yield np.ndarray(model.shape, model.dtype, pickled, len(before))
            continue
        yield (value := pickles.load_arrays(pickled))
        if isinstance(value, np.ndarray) and value.flags.c_contiguous:
            start = pickled.find(data := value.tobytes())
            if start >= 0 and start == pickled.rfind(data):
                model, before, after = value, pickled[:start], pickled[start + len(data) :]


def _numbers(rows: Any, name: str) -> np.ndarray:
    try:
        array = np.array(rows)
    except ValueError as error:
        raise DataError(f'The column {name!r} has rows of different shapes.') from error
    if array.dtype.kind not in 'biuf' or not array.ndim:
        raise DataError(
            f'The column {name!r} should hold numbers at each step, but has gaps, text or objects. RLlib '
            'keeps nested values intact in JSON only if the column is in output_compress_columns.'
        )
    return array


def _narrow(array: np.ndarray) -> np.ndarray:
    """JSON has no dtypes. This restores float32 where no digit is lost, and uint8 for images."""
    is_image = array.ndim > 2 and min(array.shape[1:3]) >= _SMALLEST_IMAGE_SIDE
    if array.dtype.kind == 'f' or (array.dtype.kind == 'i' and is_image):
        with np.errstate(over='ignore'):
            narrow = array.astype(np.float32 if array.dtype.kind == 'f' else np.uint8)
        if np.array_equal(narrow, array, equal_nan=True):
            return narrow
    return array
