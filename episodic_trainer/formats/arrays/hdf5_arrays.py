"""The arrays of an HDF5 file, each checked against what the file can hold."""

import math
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays.flat import Array
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.io.hdf5 import h5py, open_member

_MAX_COMPRESSION = 10_000  # Deflate reaches about 1,000 on zeros.


def is_array(group: Any, name: str) -> bool:
    return name in group and isinstance(_child(group, name), h5py.Dataset)


def arrays_in(group: Any, prefix: str = '', seen: set[Any] | None = None) -> Iterator[tuple[str, Array]]:
    """Yields the arrays beneath `group` by path, except for those under 'metadata'."""
    limits.check_nesting(prefix.count('/'), f'The group {prefix!r:.80}')
    seen = set() if seen is None else seen
    if group.id in seen:
        raise DataError(f'the group {prefix!r} is a link to another group. Store its arrays themselves.')
    seen.add(group.id)
    for name in group:
        if prefix + name != 'metadata':
            node = _child(group, name)
            if isinstance(node, h5py.Group):
                yield from arrays_in(node, f'{prefix}{name}/', seen)
            elif isinstance(node, h5py.Dataset):
                yield prefix + name, _as_array(node)


def array(group: Any, name: str) -> Array:
    """Returns one array of `group`."""
    if name not in group or not isinstance(node := _child(group, name), h5py.Dataset):
        raise DataError(f'the array {name!r} is missing. The file is incomplete; write it again.')
    return _as_array(node)


def group(parent: Any, name: str) -> Any:
    """Returns one group of `parent`."""
    if name not in parent or not isinstance(node := _child(parent, name), h5py.Group):
        raise DataError(f'the group {name!r} is missing. The file is incomplete; write it again.')
    return node


def _child(group: Any, name: str) -> Any:
    open_member(group.id, name.encode())
    return group[name]


def _as_array(dataset: Any) -> Array:
    shape, dtype, chunks = dataset.shape or (), dataset.dtype, dataset.chunks
    if chunks:
        limits.check_array(chunks, dtype.itemsize, f'A chunk of {dataset.name!r}')
    # Parts that were never written read as zeros, so a tiny file can declare any amount of data.
    size = math.prod(shape) * dtype.itemsize
    if size > 1 << 24 and size > dataset.file.id.get_filesize() * (_MAX_COMPRESSION if chunks else 1):
        raise DataError(f'{dataset.name!r} declares the shape {shape}, far more than the file holds.')

    def read(start: int, stop: int) -> Any:
        return dataset[start:stop] if shape else dataset[...].reshape(1)

    return Array(shape, dtype, read, chunks[0] if chunks and dataset.compression else 1)
