"""The file behind every `save`: atomic, versioned, checksummed and free of pickles.

An archive is an uncompressed zip. Its `manifest.json` holds `{"kind", "version", "state"}`, and each
array of the state is a member `N.npy`.
"""

import abc
import collections
import contextlib
import functools
import json
import math
import os
import pathlib
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

import numpy as np

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.support.versions import check_version

Path: TypeAlias = str | os.PathLike[str]

VERSION = 1
_MANIFEST = 'manifest.json'
_MAX_MANIFEST_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 24


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is whole and on disk, or not at all."""
    partial = path.with_name(f'.{path.name}.partial')
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open('wb') as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise UsageError(f'Cannot write {path}: {error.strerror}. What was there is unchanged.') from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _sync_folder(folder: pathlib.Path) -> None:
    """Puts a renaming on disk, before the caller removes what the new file supersedes."""
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_archive(path: Path, kind: str, state: dict[str, Any]) -> None:
    """Saves `state`, a pytree of arrays, signatures, numbers, strings and `None`s.

    If `path` is a folder, the file goes inside it, as `<kind>.ckpt`.
    """
    arrays: list[np.ndarray] = []
    manifest = json.dumps({'kind': kind, 'version': VERSION, 'state': encode(state, arrays)})
    with replacing(_file(path, kind)) as file, zipfile.ZipFile(file, 'w') as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)
        for index, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f'{index}.npy'), 'w', force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(2, 0), allow_pickle=False)


def read_archive(path: Path, kind: str, part: tuple[str, ...] = ()) -> Any:
    """Loads what `write_archive` saved, or only `state[part[0]][part[1]]...`.

    Arrays come back read-only, and large ones are mapped from the file instead of copied.
    """
    path = _file(path, kind)
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_BYTES:
                raise ValueError('its manifest is over 1 GiB')
            manifest = json.loads(archive.read(_MANIFEST))
            check_version(path, manifest['version'], VERSION)
            if manifest['kind'] != kind:
                raise UsageError(f'{path} holds a saved {manifest["kind"]}, not a {kind}.')
            state = functools.reduce(lambda node, key: dict(node['dict'])[key], part, manifest['state'])
            return decode(state, functools.partial(_read_array, archive, path))
    except UsageError:
        raise
    except FileNotFoundError as error:
        raise DataError(f'There is no saved {kind} at {path}.') from error
    except Exception as error:  # Damage can surface as nearly any error of zipfile, json or NumPy.
        raise DataError(f'{path} is damaged, or is not a saved {kind}: {error}') from error


class Saveable:
    """Gives `save` and `restore` to a class that has `get_state` and `set_state`."""

    _archive_kind: str
    get_state: Any
    set_state: Any

    def save(self, path: Path) -> None:
        """Writes the whole state to one file. An interrupted save leaves the previous file intact.

        Args:
            path: The file, or an existing folder to put a `.ckpt` file in.
        """
        write_archive(path, self._archive_kind, self.get_state())

    def restore(self, path: Path) -> None:
        """Loads the state that `save` wrote to `path`, and so continues exactly as it would have then."""
        self.set_state(read_archive(path, self._archive_kind))


class Packable(abc.ABC):
    """A part of a state that is put into arrays only if it is saved."""

    @abc.abstractmethod
    def packed(self) -> Any:
        """Returns what is saved, and later read, in its place."""


def _file(path: Path, kind: str) -> pathlib.Path:
    path = pathlib.Path(path)
    return path / f'{kind.replace(" ", "_")}.ckpt' if path.is_dir() else path


def encode(node: Any, arrays: list[np.ndarray]) -> Any:
    """Returns `node` as JSON, in which every object is a tag that says what it stands for."""
    if isinstance(node, np.generic):
        node = node.item()
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, np.ndarray):
        arrays.append(node if node.flags.c_contiguous else np.ascontiguousarray(node))
        return {'array': len(arrays) - 1}
    if isinstance(node, bytes):
        return {'bytes': node.hex()}
    if isinstance(node, TensorSignature):
        return {'signature': [node.shape, node.dtype.name, node.n_values, *filter(None, [node.start])]}
    if isinstance(node, dict):
        return {'dict': [[encode(key, arrays), encode(value, arrays)] for key, value in node.items()]}
    if isinstance(node, list | tuple):
        items = [encode(item, arrays) for item in node]
        if hasattr(node, '_fields'):
            return {'namedtuple': [type(node).__name__, node._fields, items]}
        return items if isinstance(node, list) else {'tuple': items}
    if isinstance(node, Packable):
        return encode(node.packed(), arrays)
    raise UsageError(f'Cannot save {node!r}: a state holds only arrays, numbers, strings and containers.')


def decode(node: Any, read_array: Any) -> Any:
    """Undoes `encode`, given a function from an array's number to the array."""
    if isinstance(node, list):
        return [decode(item, read_array) for item in node]
    if not isinstance(node, dict):
        return node
    [(tag, content)] = node.items()
    content = decode(content, read_array)
    builders = {
        'array': read_array,
        'bytes': bytes.fromhex,
        'signature': lambda fields: TensorSignature(*fields),
        'dict': dict,
        'tuple': tuple,
        'namedtuple': lambda parts: _named_tuple(parts[0], tuple(parts[1]), parts[2]),
    }
    return builders[tag](content)


def _named_tuple(name: str, fields: tuple[str, ...], items: Any) -> tuple[Any, ...]:
    return _named_tuple_type(name, fields)(*items)


@functools.cache
def _named_tuple_type(name: str, fields: tuple[str, ...]) -> Any:
    """Makes a look-alike, because importing a class that a file names would run code."""
    methods = {'__slots__': (), '__reduce__': lambda self: (_named_tuple, (name, fields, tuple(self)))}
    return type(name, (collections.namedtuple(name, fields),), methods)


def _read_array(archive: zipfile.ZipFile, path: pathlib.Path, index: int) -> np.ndarray:
    info = archive.getinfo(f'{index}.npy')
    if info.compress_type != zipfile.ZIP_STORED:
        raise ValueError('an array is compressed')
    with archive.open(info) as member:  # Reading a member to its end checks its CRC.
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_2_0(member)
        header = member.tell()
        if dtype.hasobject or math.prod(shape) * dtype.itemsize != info.file_size - header:
            raise ValueError('an array does not match its header')
        if info.file_size <= _BLOCK_BYTES:
            return np.frombuffer(member.read(), dtype).reshape(shape)
        while member.read(_BLOCK_BYTES):
            pass
    with path.open('rb') as file:
        file.seek(info.header_offset + 26)  # The lengths of the two fields that precede the data.
        start = info.header_offset + 30 + sum(struct.unpack('<HH', file.read(4)))
    return np.memmap(path, dtype, 'r', start + header, shape)
