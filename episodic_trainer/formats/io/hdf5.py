"""Opens HDF5 files, and nothing that lies outside them."""

import pathlib
from typing import Any

from episodic_trainer.core.errors import DataError
from episodic_trainer.support.imports import LazyModule

h5py: Any = LazyModule('h5py')

_SIGNATURE = b'\x89HDF\r\n\x1a\n'
_CACHE_BYTES = 1 << 18


def is_hdf5(path: pathlib.Path) -> bool:
    """Says whether a file starts as HDF5 does, without importing h5py."""
    with path.open('rb') as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def open_file(path: pathlib.Path, mode: str = 'r') -> Any:
    """Returns an `h5py.File` whose cache of metadata does not grow with the file."""
    file = h5py.File(path, mode, locking=False)
    cache = file.id.get_mdc_config()
    cache.set_initial_size = True
    cache.initial_size = cache.min_size = cache.max_size = _CACHE_BYTES
    file.id.set_mdc_config(cache)
    return file


def open_member(group: Any, name: bytes) -> Any:
    """Returns the low-level id of a member, given its group's. Links and outside storage are refused."""
    import h5py  # For each array of each episode, the lazy module's look-ups would be too slow.

    if group.links.get_info(name).type == h5py.h5l.TYPE_HARD:
        member = h5py.h5o.open(group, name)
        if not isinstance(member, h5py.h5d.DatasetID):
            return member
        storage = member.get_create_plist()
        if storage.get_layout() != h5py.h5d.VIRTUAL and not storage.get_external_count():
            return member
    raise DataError(
        f'{name.decode()!r} points to data elsewhere, which is never followed. Store it in the file itself.'
    )
