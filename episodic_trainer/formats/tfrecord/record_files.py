"""The TFRecord container: byte strings, each behind its length and between two checksums.

A record is `length (8 bytes) | checksum of length (4) | data | checksum of data (4)`, and a whole file
may be one gzip or zlib stream. As the length has a checksum of its own, a file that was cut off can
be told from one that is damaged.
"""

import contextlib
import functools
import importlib
import itertools
import pathlib
import struct
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.io.remarks import warn

SUFFIXES = ('.tfrecord', '.tfrecords')

_HEADER = struct.Struct('<QI')
_CHECKSUM = struct.Struct('<I')
_OVERHEAD = _HEADER.size + _CHECKSUM.size
_CHUNK_BYTES = 1 << 18
_MASK_DELTA = 0xA282EAD8


def frame(records: Iterable[bytes]) -> bytes:
    """Returns `records` as they lie in a file."""
    checksum = _checksum()
    parts: list[bytes] = []
    for record in records:
        limits.check_record_size(len(record), 'A record')
        parts += _header(len(record)), record, _CHECKSUM.pack(checksum(record))
    return b''.join(parts)


def peek(path: pathlib.Path, size: int = 1 << 16) -> bytes | None:
    """Returns up to `size` unchecked bytes of the first record, or `None` if `path` is no TFRecord file."""
    head = b''
    with contextlib.suppress(OSError, zlib.error), contextlib.closing(_chunks(path, 1 << 12)) as chunks:
        for chunk in chunks:
            head += chunk
            if len(head) >= _HEADER.size + size or (len(head) >= _HEADER.size and not _is_header(head)):
                break
    return head[_HEADER.size :][: min(size, _HEADER.unpack_from(head)[0])] if _is_header(head) else None


class RecordReader:
    """One pass over a file's records, with every checksum verified.

    Attributes:
        path: The file.
        count: The number of records read so far.
        is_cut_off: Whether the file ended in the middle of something. It is known after the pass.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self.count = 0
        self.is_cut_off = False

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[bytes]]:
        """Yields runs of records. All that precede any damage come out."""
        try:
            yield from self._split(_chunks(self.path, _CHUNK_BYTES))
        except zlib.error as error:
            raise self._damaged(f'the compressed data is corrupt ({error})') from error
        except OSError as error:
            raise DataError(f'{self.path} cannot be read ({error.strerror}).') from error

    def warn_if_cut_off(self, unit: str) -> None:
        """Says that only the whole `unit`s, such as 'episodes', were read, if the file is cut off."""
        if self.is_cut_off:
            warn(
                f'{self.path} is cut off after {self.count:,} records, as when a recording is killed. '
                f'Its whole {unit} are read, and the rest is left out.'
            )

    def _split(self, chunks: Iterator[bytes]) -> Iterator[list[bytes]]:
        checksum, unpack = _checksum(), _CHECKSUM.unpack_from
        pending: list[bytes] = []
        held, needed = 0, _HEADER.size
        for chunk in chunks:
            self.is_cut_off = not chunk
            pending.append(chunk)
            held += len(chunk)
            if held < needed:
                continue
            data, start, problem = b''.join(pending), 0, None
            pending.clear()
            records = []
            while True:
                length = int.from_bytes(data[start : start + 8], 'little')
                body, end = start + _HEADER.size, start + _OVERHEAD + length
                if body > held:
                    needed = _HEADER.size
                    break
                if data[start:body] != _header(length):
                    problem = 'its length does not match its checksum'
                    break
                if end > held:
                    needed = end - start
                    break
                record = data[body : body + length]
                if checksum(record) != unpack(data, body + length)[0]:
                    problem = 'its content does not match its checksum'
                    break
                records.append(record)
                start = end
            pending.append(data[start:])
            held -= start
            del data  # A record may be huge, and one copy is enough.
            if records:
                self.count += len(records)
                yield records
            if problem:
                raise self._damaged(problem)
            limits.check_record_size(max(needed - _OVERHEAD, 0), f'{self.path}, record {self.count},')
        self.is_cut_off |= held > 0

    def _damaged(self, problem: str) -> DataError:
        return DataError(
            f'{self.path}, record {self.count}: {problem}. The file is damaged; copy or record it again.'
        )


@functools.cache
def _checksum() -> Callable[[bytes], int]:
    crc32c = importlib.import_module('google_crc32c').value  # Serving an export must not need it.

    def masked(data: bytes) -> int:
        crc = crc32c(data)
        return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF

    return masked


@functools.lru_cache(maxsize=1024)
def _header(length: int) -> bytes:
    return _HEADER.pack(length, _checksum()(length.to_bytes(8, 'little')))


def _is_header(head: bytes) -> bool:
    # The test for zeros turns most other files away without importing the checksum's package.
    return head[6:8] == b'\0\0' and head.startswith(_header(int.from_bytes(head[:8], 'little')))


def _chunks(path: pathlib.Path, size: int) -> Generator[bytes, None, None]:
    """Yields a file's content, decompressed, and then `b''` if a compressed stream lacks its end."""
    with path.open('rb') as file:
        data = file.read(size)
        is_zlib = len(data) > 1 and data[0] & 0x8F == 8 and int.from_bytes(data[:2]) % 31 == 0
        # A plain file's first length may look like either magic number.
        if not (is_zlib or data.startswith(b'\x1f\x8b')) or _is_header(data):
            while data:
                yield data
                data = file.read(size)
        while data:  # Each round is one stream: gzip files may be joined end to end.
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            while not inflater.eof:
                if inflated := inflater.decompress(data, size):
                    yield inflated
                elif not data and not inflater.eof:
                    yield b''
                    return
                data = inflater.unused_data or inflater.unconsumed_tail or file.read(size)
