"""NumPy's .npz archives of flat arrays, streamed from the zip and never unpickled."""

import contextlib
import functools
import math
import pathlib
import zipfile
from collections.abc import Iterator

import numpy as np
import numpy.lib.format as npy

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays import flat
from episodic_trainer.formats.io import limits

TITLE = '.npz'


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a zip whose first member is a NumPy array. A cut-off one counts."""
    with path.open('rb') as file:
        header = file.read(30)
        name_length = int.from_bytes(header[26:28], 'little')
        return header.startswith(b'PK\x03\x04') and file.read(name_length).endswith(b'.npy')


@contextlib.contextmanager
def _open(path: pathlib.Path) -> Iterator[dict[str, flat.Array]]:
    with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as members:
        arrays = flat.Arrays(
            (info.filename.removesuffix('.npy'), _member(archive, info, members))
            for info in archive.infolist()
            if _is_array(archive, info)
        )
        if _is_from_imitation(arrays):
            cuts = arrays.pop('indices')
            cut_at = cuts.load(0, len(cuts), "'indices'").astype(np.int64)
            arrays.borders = np.concatenate([[0], cut_at, [len(arrays['acts'])]])
            arrays.borders_name = "'indices'"
        yield arrays


open_files = functools.partial(flat.open_files, 'NumPy (.npz)', _open, expects_timeouts=False)


def _is_from_imitation(arrays: flat.Arrays) -> bool:
    """Knows the `imitation` package's files, whose 'indices' are where to split the steps into episodes."""
    if not arrays.keys() >= {'obs', 'acts', 'terminal', 'indices'}:
        return False
    cuts, n_episodes = arrays['indices'], len(arrays['terminal'])
    is_numbers = cuts.dtype.kind in 'iuf' and cuts.shape == (n_episodes - 1,)
    return is_numbers and len(arrays['obs']) == len(arrays['acts']) + n_episodes


def _is_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bool:
    # zipfile puts no bound on what one read of bzip2 or LZMA inflates to.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(f'{info.filename!r} is compressed in a way that NumPy does not write. Use np.savez.')
    archive.open(info).close()  # Checks the name, so that a damaged one does not hide an array.
    return info.filename.endswith('.npy')


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, members: contextlib.ExitStack) -> flat.Array:
    stream, what = members.enter_context(archive.open(info)), repr(info.filename)
    major, _ = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    offset = stream.tell()
    row_bytes = limits.check_array(shape[1:], dtype.itemsize, f'One row of {what}')
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize != info.file_size - offset:
        raise DataError(
            f'{what} declares the shape {shape} but holds {info.file_size - offset:,} bytes. It is damaged.'
        )

    def take(start: int, size: int) -> np.ndarray:
        stream.seek(offset + start)
        return np.frombuffer(bytearray(stream.read(size)), dtype)

    if is_fortran:  # Its rows are spread over the whole member.
        whole = functools.cache(lambda: take(0, limits.check_array(shape, dtype.itemsize, what)))
        return flat.Array(shape, dtype, lambda start, stop: whole().reshape(shape[::-1]).T[start:stop].copy())

    def read(start: int, stop: int) -> np.ndarray:
        return take(start * row_bytes, (stop - start) * row_bytes).reshape(stop - start, *shape[1:])

    return flat.Array(shape, dtype, read)
