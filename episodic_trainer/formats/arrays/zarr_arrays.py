"""The arrays of a zarr store of version 2 or 3, read a chunk at a time, through known codecs only."""

import bz2
import functools
import itertools
import math
import os
import pathlib
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays.flat import Array
from episodic_trainer.formats.io import json_files, limits
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.remarks import Remarks
from episodic_trainer.support.imports import numcodecs

_HEADERS = ('.zarray', 'zarr.json')
_MAX_HEADER_BYTES = 16 << 20
_COMPRESSORS = ('blosc', 'zstd', 'lz4', 'zlib', 'gzip', 'bz2')
_FILTERS = ('delta', 'shuffle')
"""Any other codec is refused: some, such as 'pickle', run code, and some put no bound on their output."""


class Store:
    """A folder, or an open zip, with the files of one store."""

    def __init__(self, path: pathlib.Path, archive: zipfile.ZipFile | None = None) -> None:
        self.path, self._archive = path, archive
        self._n_read = self._n_filled = 0
        self._remarks = Remarks()

    def arrays(self, group: str) -> dict[str, Array]:
        """Returns the arrays beneath `group`, by their path from there."""
        found = {}
        for file in sorted(set(self._headers(group))):
            header = json_files.parse_object((self.read(file, _MAX_HEADER_BYTES) or b'').decode(), file)
            if header.get('node_type') != 'group':
                name = posixpath.dirname(file)
                with blame(self.path, repr(name)):
                    found[name.removeprefix(f'{group}/')] = _Chunks(self, name, header).as_array()
        return found

    def _headers(self, group: str) -> Iterator[str]:
        if self._archive:
            names = (name for name in self._archive.namelist() if name.startswith(f'{group}/'))
            yield from (name for name in names if posixpath.basename(name) in _HEADERS)
            return
        for folder, children, files in os.walk(self.path / group):
            prefix = pathlib.Path(folder).relative_to(self.path).as_posix()
            yield from (f'{prefix}/{name}' for name in _HEADERS if name in files)
            for child in children:
                if os.path.islink(os.path.join(folder, child)):
                    raise DataError(f"'{prefix}/{child}' is a link, which is not followed. Copy it there.")

    def read(self, name: str, limit: int) -> bytes | None:
        """Returns the content of a file of at most `limit` bytes, or `None` if there is none."""
        try:
            member = self._archive.getinfo(name) if self._archive else None
            size = member.file_size if member else (self.path / name).stat().st_size
        except (KeyError, FileNotFoundError):
            return None
        if size > limit:
            raise DataError(f'{name!r} has {size:,} bytes, far more than it should. It is damaged.')
        if member and member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError('it is compressed otherwise than with Deflate. Unpack it, and give the folder.')
        with self._archive.open(name) if self._archive else (self.path / name).open('rb') as file:
            self._n_read += size
            return file.read(size)

    def note_missing(self, name: str, size: int, is_unusual: bool) -> None:
        """Counts a chunk that has no file. Writers leave out those that hold only the fill value."""
        self._n_filled += size
        if self._n_filled > max(256 << 20, limits.MAX_EXPANSION * self._n_read):
            raise DataError(f'{name!r} declares far more data than the store holds. Copy it again.')
        if is_unusual:
            remark = f'lacks chunks of {name!r}, which are read as its fill value. Is the copy complete?'
            self._remarks.make(self.path, remark)


class _Chunks:
    """One array, as its header describes it."""

    def __init__(self, store: Store, name: str, header: dict[str, Any]) -> None:
        self._store, self._name = store, name
        self._shape = tuple(map(int, header['shape']))
        self._fill, self._order = header.get('fill_value') or 0, header.get('order', 'C')
        if header['zarr_format'] == 2:
            chunks, code = header['chunks'], header['dtype']
            self._codecs = [*(header.get('filters') or ()), *filter(None, [header['compressor']])]
            self._prefix, self._separator = [], header.get('dimension_separator') or '.'
            order = '|'
        else:
            chunks, code = header['chunk_grid']['configuration']['chunk_shape'], header['data_type']
            codecs = [{**c.get('configuration', {}), 'id': c['name']} for c in header['codecs']]
            self._codecs = [codec for codec in codecs if codec['id'] != 'bytes']
            keys = header['chunk_key_encoding']
            self._prefix = ['c'] if keys['name'] == 'default' else []
            self._separator = keys.get('configuration', {}).get('separator', '/' if self._prefix else '.')
            order = '>' if any(codec.get('endian') == 'big' for codec in codecs) else '<'
        is_plain = isinstance(code, str) and code not in ('string', 'bytes', 'variable_length_bytes')
        self._dtype = np.dtype(code if is_plain else object).newbyteorder(order)  # type: ignore[arg-type]
        self._chunks = tuple(map(int, chunks))
        if len(self._chunks) != len(self._shape) or 0 in self._chunks or self._separator not in ('.', '/'):
            raise DataError('its header does not say how it is cut into chunks. It is damaged.')
        limits.check_array(self._shape[1:], self._dtype.itemsize, 'One row')
        self._size = limits.check_array(self._chunks, self._dtype.itemsize, 'A chunk')
        self._band = functools.lru_cache(maxsize=1)(self._read_band)

    def as_array(self) -> Array:
        return Array(self._shape, self._dtype, self._read, self._chunks[0] if self._chunks else 1)

    def _read(self, start: int, stop: int) -> np.ndarray:
        height = self._chunks[0]
        rows = np.empty((stop - start, *self._shape[1:]), self._dtype)
        for index in range(start // height, -(-stop // height)):
            top = index * height
            part = self._band(index)[max(start - top, 0) : stop - top]
            rows[max(top - start, 0) :][: len(part)] = part
        return rows

    def _read_band(self, index: int) -> np.ndarray:
        """Returns the rows that the chunks with this first index hold between them."""
        if self._chunks[1:] == self._shape[1:]:
            return self._chunk((index, *[0] * len(self._shape[1:])))
        shape = (self._chunks[0], *self._shape[1:])
        limits.check_array(shape, self._dtype.itemsize, f'A row of chunks of {self._name!r}')
        band = np.empty(shape, self._dtype)
        counts = [math.ceil(size / chunk) for size, chunk in zip(shape, self._chunks, strict=True)]
        if math.prod(counts) > limits.MAX_MEMBERS:
            raise DataError(f'{self._name!r} has over {limits.MAX_MEMBERS:,} chunks a row. Use larger ones.')
        for place in itertools.product(*map(range, counts)):
            part = band[tuple(slice(i * n, (i + 1) * n) for i, n in zip(place, self._chunks, strict=True))]
            part[...] = self._chunk((index, *place[1:]))[tuple(map(slice, part.shape))]
        return band

    def _chunk(self, place: tuple[int, ...]) -> np.ndarray:
        key = f'{self._name}/{self._separator.join([*self._prefix, *map(str, place)])}'
        with blame(self._store.path, repr(key)):
            for codec in self._codecs:
                if codec['id'] not in (*_COMPRESSORS, *_FILTERS):
                    raise DataError(
                        f'it uses the codec {codec["id"]!r:.60}, which is not read. Store it with one of '
                        f'{", ".join(_COMPRESSORS)}, or leave it out with the option inputs.'
                    )
            data = self._store.read(key, 2 * self._size + 1024)
            if data is None:
                self._store.note_missing(self._name, self._size, math.prod(self._shape[1:]) > 1)
                return np.full(self._chunks, self._fill, self._dtype)
            for codec in reversed(self._codecs):
                data = _decode(codec, data, self._size)
            if len(data) != self._size:
                raise _damaged(self._size)
            return np.frombuffer(data, self._dtype).reshape(self._chunks, order=self._order)


def _decode(codec: dict[str, Any], data: Any, size: int) -> Any:
    """Undoes one codec. The result should have `size` bytes, and no more than that is unpacked."""
    name = codec['id']
    if name in ('zlib', 'gzip'):
        return limits.decompress(data, 'The chunk', limit=size)
    if name == 'bz2':
        unpacked = (stream := bz2.BZ2Decompressor()).decompress(data, size + 1)
        return unpacked if stream.eof else b''
    if name in _FILTERS:
        if any(np.dtype(codec.get(key, 'u1')).kind not in 'iuf' for key in ('dtype', 'astype')):
            raise DataError(f'its filter {name!r} is not one of numbers.')
        return np.asarray(numcodecs.get_codec(codec).decode(data)).tobytes()
    if _stated_size(name, bytes(data[:18]), len(data)) not in (size, None):
        raise _damaged(size)
    return numcodecs.get_codec({'id': name}).decode(data, np.zeros(size, np.uint8))


def _stated_size(name: str, head: bytes, length: int) -> int | None:
    """Returns the unpacked size that a compressed stream of `length` bytes begins with, if it states one."""

    def number(start: int, count: int) -> int:
        return int.from_bytes(head[start : start + count], 'little')

    if name == 'blosc':  # It trusts the length in its header, and would read beyond a cut-off chunk.
        return number(4, 4) if number(12, 4) == length >= 16 else -1
    if name == 'lz4':
        return number(0, 4)
    flags = number(4, 1)  # Those of a Zstandard frame.
    is_single = flags >> 5 & 1
    width = (is_single, 2, 4, 8)[flags >> 6]
    return number(6 - is_single + (0, 1, 2, 4)[flags & 3], width) + 256 * (width == 2) if width else None


def _damaged(size: int) -> DataError:
    return DataError(f'it does not unpack to the {size:,} bytes of a chunk. It is damaged or cut off.')
