"""Reads HDF5's variable-length values: strings, and rows of bytes such as JPEG frames.

They lie in "global heap collections", which libhdf5 (1.14) does not check: one changed bit can make it
loop for ever. Their layout is simple, so they are read here instead, with every size checked.
"""

import struct
from collections.abc import Callable
from typing import Any, BinaryIO

import h5py

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits

_REFERENCE = struct.Struct('<IQI')  # The value's length, its collection's address, and its index there.
_COLLECTION = struct.Struct('<5s3xQ')  # The signature with the version, and the size.
_OBJECT = struct.Struct('<H6xQ')  # The index and the size.


def read_values(dataset: Any, stream: BinaryIO, base: int = 0) -> list[bytes] | None:
    """Returns the values of a variable-length dataset of bytes, or `None` for a layout that is left to h5py.

    Args:
        dataset: An `h5py.h5d.DatasetID` in a file with 8-byte addresses, as all usual ones have.
        stream: The same file, opened for reading bytes.
        base: The size of the file's user block, from whose end addresses count.
    """
    file_size = stream.seek(0, 2)

    def read(start: int, size: int) -> bytes:
        if start + size > file_size:
            raise _damaged()
        stream.seek(start)
        return stream.read(size)

    references = _references(dataset, read)
    if references is None:
        return None
    values, total, loaded, objects = [], 0, None, {}
    for length, address, index in _REFERENCE.iter_unpack(references):
        if length and address != loaded:
            loaded, objects = address, _collection(base + address, read)
        values.append(objects.get(index, b'') if length else b'')
        if len(values[-1]) != length:
            raise _damaged()
        limits.check_decompressed_size(total := total + length, 'An array of variable-length values')
    return values


def _references(dataset: Any, read: Callable[[int, int], bytes]) -> bytes | None:
    storage, shape = dataset.get_create_plist(), dataset.shape
    size = dataset.get_space().get_simple_extent_npoints() * _REFERENCE.size
    if storage.get_layout() == h5py.h5d.CONTIGUOUS and (offset := dataset.get_offset()) is not None:
        return read(offset, size)
    if storage.get_layout() != h5py.h5d.CHUNKED or storage.get_nfilters() or len(shape) != 1:
        return None
    (rows,) = storage.get_chunk()
    chunks = (dataset.get_chunk_info_by_coord((start,)) for start in range(0, shape[0], rows))
    return b''.join(read(chunk.byte_offset, rows * _REFERENCE.size) for chunk in chunks)[:size]


def _collection(address: int, read: Callable[[int, int], bytes]) -> dict[int, bytes]:
    signature, size = _COLLECTION.unpack(read(address, _COLLECTION.size))
    if signature != b'GCOL\x01':
        raise _damaged()
    limits.check_record_size(size, 'A heap of variable-length values')
    content, position, objects = read(address, size), _COLLECTION.size, {}
    while position + _OBJECT.size <= size:
        index, length = _OBJECT.unpack_from(content, position)
        if not index:  # Free space follows.
            break
        position += _OBJECT.size
        objects[index] = content[position : position + length]
        position += length + -length % 8
    return objects


def _damaged() -> DataError:
    return DataError('Its strings or encoded frames are damaged. Copy or record it again.')
