"""Text as people save it: in any usual encoding, with any line endings."""

import codecs
import io
import os
import re
from typing import IO, Any, TextIO

from episodic_trainer.core.errors import DataError

MAX_TEXT_BYTES = 16 << 20
"""The size beyond which `read_text` refuses a file by default, as nobody typed it."""

_BLOCK_BYTES = 1 << 16
_HEAD_CHARACTERS = 4096
_DETECTION: dict[str, Any] = {
    'cp_isolation': ['utf_8', 'utf_16', 'utf_32', 'cp1252', 'latin_1'],
    'preemptive_behaviour': False,
    # These turn off the scoring of prose, which misjudges tables and boards.
    'steps': 1,
    'chunk_size': 1,
    'threshold': 100,
}
_NOT_TEXT = 'is not a text file, or is UTF-16 without a byte order mark. Check the path, or save it as UTF-8.'
_BINARY = re.compile('[\x00-\x08\x0e-\x19\x1c-\x1f]')


class NotTextError(DataError):
    """A file that should hold text holds something else."""


class _Utf8(io.RawIOBase):
    """A stream of text, as UTF-8. The first block that is not plain ASCII settles its encoding."""

    def __init__(self, stream: IO[bytes], path: object) -> None:
        self._stream, self._path = stream, path
        self._decoder: codecs.IncrementalDecoder | None = None
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._ready.readinto(buffer):
            return count
        self._ready = io.BytesIO(self._decode(self._read_block()))
        return self._ready.readinto(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()

    def _read_block(self) -> bytes:
        """Reads on to four bytes below 128, which end a character in every encoding."""
        block = bytearray(self._stream.read(_BLOCK_BYTES))
        while not block[-4:].isascii() and len(block) < 2 * _BLOCK_BYTES and (more := self._stream.read(4)):
            block += more
        return bytes(block)

    def _decode(self, block: bytes) -> bytes:
        if self._decoder is None:
            if block.isascii():
                return block
            import charset_normalizer

            if (match := charset_normalizer.from_bytes(block, **_DETECTION).best()) is None:
                raise NotTextError(f'{self._path} {_NOT_TEXT}')
            self._decoder = codecs.getincrementaldecoder(match.encoding)('replace')
        return self._decoder.decode(block, final=not block).encode()


def open_text(path: str | os.PathLike[str], stream: IO[bytes] | None = None) -> TextIO:
    """Opens a file of any size as text without a byte order mark, in which every line ends with '\\n'.

    Args:
        path: A file in UTF-8, UTF-16, UTF-32 or Windows-1252.
        stream: Its content, if that has to be unpacked or is at hand. It is closed with the result.

    Raises:
        NotTextError: If the file is binary.
    """
    buffer = io.BufferedReader(_Utf8(stream or open(path, 'rb'), path), _BLOCK_BYTES)  # noqa: SIM115
    try:
        head = buffer.peek()[:_HEAD_CHARACTERS].decode(errors='ignore')
        # A table may have a stray control character in a cell, but binary data is full of them.
        if 50 * len(_BINARY.findall(head)) > len(head):
            raise NotTextError(f'{path} {_NOT_TEXT}')
    except Exception:
        buffer.close()
        raise
    return io.TextIOWrapper(buffer, 'utf-8-sig')


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Returns the text of a small file in UTF-8, UTF-16, UTF-32 or Windows-1252, with '\\n' for line ends.

    Raises:
        DataError: If the file is missing, unreadable, not text, or over `max_bytes`.
    """
    try:
        with open(path, 'rb') as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise DataError(f'{path} cannot be read: {error.strerror}.') from error
    if len(content) > max_bytes:
        raise DataError(f'{path} is over {max_bytes >> 20} MiB, the limit for such a file. Check the path.')
    text = open_text(path, io.BytesIO(content)).read()
    if _BINARY.search(text):
        raise NotTextError(f'{path} {_NOT_TEXT}')
    # Joining files leaves marks in the middle, and some Windows tools end a file with Ctrl-Z.
    return text.replace('\ufeff', '').rstrip('\x1a')


def printable(text: object) -> str:
    """Returns `text` with control characters spelt out, so that a file cannot steer the terminal."""
    return ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
