"""Compressed files and zip archives, unpacked within the limits."""

import atexit
import bz2
import gzip
import io
import lzma
import os
import pathlib
import re
import tempfile
import zipfile
from collections.abc import Callable
from typing import Any

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits

_STREAMS: dict[bytes, Callable[[pathlib.Path], Any]] = {
    rb'\x1f\x8b': gzip.GzipFile,
    rb'BZh[1-9](1AY&SY|\x17rE8P)': bz2.BZ2File,
    rb'\xfd7zXZ\0': lzma.LZMAFile,
}
_DOCUMENTS = {
    'a workbook': r'xl/workbook\.xml',
    'a binary workbook': r'xl/workbook\.bin',
    'an office document': r'\[Content_Types\]\.xml',
    'an OpenDocument file': r'META-INF/manifest\.xml',
    'an iWork document': r'Index/Document\.iwa',
    'a PyTorch file': r'[^/]+/data\.pkl',
    'a saved model': r'model\.weights\.h5|policy\.pth',
    'a zarr store': r'meta/episode_ends/(\.zarray|zarr\.json)',
    'NumPy arrays': r'\A(.+\.npy\n)*.+\.npy\Z',
}
"""Kinds of file that are zips inside, each with a member that shows it."""

_folders: dict[tuple[pathlib.Path, int, int, int], tempfile.TemporaryDirectory[str]] = {}
_origins: dict[str, pathlib.Path] = {}


class Decompressed(io.RawIOBase):
    """A compressed stream that notes a cut-off end and does not raise, so that all before it can be read."""

    def __init__(self, stream: Any, size: int) -> None:
        self._stream, self._size = stream, size
        self.is_cut = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        limits.check_expansion(self._stream.tell(), self._size)
        try:
            return self._stream.readinto1(buffer)
        except EOFError:
            self.is_cut = True
            return 0

    def close(self) -> None:
        self._stream.close()
        super().close()


def open_bytes(path: pathlib.Path) -> io.BufferedReader:
    """Opens a file that may be compressed with gzip, bzip2 or xz."""
    file: io.BufferedReader = io.BufferedReader(io.FileIO(path))
    for magic, decompress in _STREAMS.items():
        if re.match(magic, file.peek()):
            file.close()
            return io.BufferedReader(Decompressed(decompress(path), path.stat().st_size))
    return file


def zip_kind(path: pathlib.Path) -> str | None:
    """Returns 'an archive' for a zip of other files, a key of `_DOCUMENTS`, or `None` if it is no zip."""
    with path.open('rb') as file:
        if file.read(4) not in (b'PK\x03\x04', b'PK\x05\x06') or not zipfile.is_zipfile(file):
            return None
        names = '\n'.join(zipfile.ZipFile(file).namelist())
    kinds = (kind for kind, member in _DOCUMENTS.items() if re.search(f'^({member})$', names, re.MULTILINE))
    return next(kinds, 'an archive')


def check_zip(archive: zipfile.ZipFile) -> None:
    """Refuses a zip that is locked or beyond the limits. No member is read beyond its declared size."""
    members = archive.infolist()
    limits.check_archive(len(members), sum(member.file_size for member in members))
    limits.check_expansion(sum(m.file_size for m in members), sum(m.compress_size for m in members))
    for member in members:
        if member.flag_bits & 1:
            raise DataError('it is protected by a password. Unpack it, and give the folder.')
        # zipfile puts no bound on what one read of bzip2 or LZMA inflates to.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError('it is compressed otherwise than with Deflate. Unpack it, and give the folder.')


def unpack(path: pathlib.Path) -> pathlib.Path:
    """Returns a temporary folder with the files of a zip, which lasts as long as this process."""
    status = path.stat()
    key = (path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if key not in _folders:
        with zipfile.ZipFile(path) as archive:
            check_zip(archive)
            if len(set(archive.namelist())) < len(archive.namelist()):
                raise DataError('two of its files have the same name. Make the archive again.')
            folder = tempfile.TemporaryDirectory(prefix='episodes-')
            atexit.register(folder.cleanup)
            archive.extractall(folder.name)  # This makes no links, and drops '..' and roots from names.
        _folders[key] = folder
    _origins[_folders[key].name] = path
    return pathlib.Path(_folders[key].name)


def origin(path: pathlib.Path) -> pathlib.Path:
    """Returns the zip that `path` was unpacked from, or else `path`."""
    folders = (folder for folder in _origins if f'{path}{os.sep}'.startswith(folder + os.sep))
    return _origins.get(next(folders, ''), path)


def as_packed(text: object) -> str:
    """Returns `text` with unpacked files named as the user knows them: 'steps.zip/a.csv'."""
    text = str(text)
    for folder, path in _origins.items():
        text = text.replace(folder, str(path))
    return text
