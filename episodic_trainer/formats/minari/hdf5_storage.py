"""Minari's HDF5 storage: one file, with a group for each episode.

This uses h5py's low-level calls, as the high-level objects cost more than reading a short episode.
"""

import contextlib
import functools
import pathlib
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import h5py
import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.io.hdf5 import open_file, open_member
from episodic_trainer.formats.minari import hdf5_heap
from episodic_trainer.formats.minari.episode_decoder import DERIVED_ATTRIBUTES

_EPISODE = re.compile(rb'episode_(\d{1,18})')
_LAST, _PREVIOUS = 'episodic_trainer_last', b'episodic_trainer_previous'
_MAX_COMPRESSION = 2000  # Gzip stops near 1,000.
_memory_type = functools.cache(h5py.h5t.py_create)


def holds_episodes(path: pathlib.Path) -> bool:
    """Says whether an HDF5 file is laid out as Minari's."""
    try:
        with open_file(path) as file:
            first = b'episode_0'
            return file.id.links.exists(first) and b'terminations' in _names(open_member(file.id, first))
    except Exception:
        return False


def read_metadata(path: pathlib.Path) -> dict[str, Any]:
    """Returns the metadata that Minari 0.4 kept in the file itself."""
    with open_file(path) as file:
        return _attributes(file.id)


def append_episode(file: h5py.File, number: int, group: h5py.Group) -> None:
    """Makes a filled, anonymous group the file's next episode, in a way that survives being killed.

    Adding a name rewrites the root's index in several steps, and a kill between them ruins it. So the
    episodes also form a chain of references, whose head moves in one write.
    """
    if not number:
        file.attrs[_LAST] = h5py.Reference()
    group[_PREVIOUS] = file.attrs[_LAST]
    file.flush()
    file[f'episode_{number}'] = group
    file.attrs.modify(_LAST, group.ref)
    file.flush()


@contextlib.contextmanager
def open_episodes(path: pathlib.Path, is_finished: bool) -> Iterator[tuple[list[int], Iterator[Any]]]:
    """Gives the numbers of the stored episodes in order, and an iterator that loads them.

    `is_finished` is false if `append_episode` may have been interrupted.
    """
    with open_file(path) as file, path.open('rb') as stream:
        load = _EpisodeLoader(file, stream).load_episode
        if is_finished:
            numbers = sorted(int(match[1]) for match in map(_EPISODE.fullmatch, _names(file.id)) if match)
            yield numbers, (load(open_member(file.id, b'episode_%d' % number)) for number in numbers)
        else:
            chain = _follow_chain(file)
            yield list(range(len(chain))), (load(file[reference].id) for reference in chain)


def _follow_chain(file: h5py.File) -> list[h5py.Reference]:
    chain: dict[int, h5py.Reference] = {}
    reference = file.attrs.get(_LAST)
    while reference:
        group = file[reference]
        if chain.setdefault(h5py.h5o.get_info(group.id).addr, reference) is not reference:
            raise DataError('Its episodes refer to each other in a loop. It is damaged.')
        reference = h5py.Dataset(open_member(group.id, _PREVIOUS))[()]
    return list(chain.values())[::-1]


class _EpisodeLoader:
    """Reads groups and arrays, but nothing that lies outside the file."""

    def __init__(self, file: h5py.File, stream: BinaryIO) -> None:
        self._stream, self._base = stream, file.userblock_size
        self._file_size = file.id.get_filesize()

    def load_episode(self, group: Any) -> dict[str, Any]:
        return {**self._read_group(group, 0), 'attributes': _attributes(group)}

    def _read_group(self, group: Any, depth: int) -> dict[str, Any]:
        limits.check_nesting(depth, 'A group')
        names = [name for name in _names(group) if name != _PREVIOUS]
        return {name.decode(): self._read_member(group, name, depth) for name in names}

    def _read_member(self, group: Any, name: bytes, depth: int) -> Any:
        member = open_member(group, name)
        if isinstance(member, h5py.h5g.GroupID):
            return self._read_group(member, depth + 1)
        shape, dtype, what = member.shape, member.dtype, repr(name.decode())
        size = limits.check_array(shape, dtype.itemsize, what)
        is_compressed = size > self._file_size and member.get_create_plist().get_nfilters()
        if size > self._file_size * (_MAX_COMPRESSION if is_compressed else 1):
            raise DataError(f'{what} declares the shape {shape}, more than the file holds.')
        if dtype.kind not in 'biuf':
            return self._read_bytes(member, what)
        array = np.empty(shape, dtype.newbyteorder('='))
        member.read(h5py.h5s.ALL, h5py.h5s.ALL, array, _memory_type(array.dtype))
        return array

    def _read_bytes(self, dataset: Any, what: str) -> np.ndarray:
        """Returns an array of text, or one of `bytes` objects."""
        dtype = dataset.dtype
        is_text = h5py.check_string_dtype(dtype) is not None
        if not is_text and h5py.check_vlen_dtype(dtype) != np.uint8:
            raise DataError(f'{what} holds neither numbers, nor text, nor encoded frames.')
        values = hdf5_heap.read_values(dataset, self._stream, self._base) if dtype.hasobject else None
        if values is None:
            values = [bytes(value) for value in h5py.Dataset(dataset)[...].flat]
        items = [value.decode(errors='replace') for value in values] if is_text else values
        return np.fromiter(items, object, len(items)).reshape(dataset.shape)


def _names(group: Any) -> list[bytes]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return names


def _attributes(node: Any) -> dict[str, Any]:
    names: list[bytes] = []
    h5py.h5a.iterate(node, names.append)
    wanted = [name for name in map(bytes.decode, names) if name not in DERIVED_ATTRIBUTES]
    found = {name: h5py.Group(node).attrs[name] for name in wanted}
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in found.items()}
