"""Text as people save it: in any usual encoding, with any line endings."""

import codecs
import io
import os
import re
from typing import BinaryIO, TextIO

from episodic_trainer.core.errors import DataError

MAX_TEXT_BYTES = 16 << 20
"""The size beyond which `read_text` refuses a file, as nobody typed it."""

HEAD_BYTES = 4096
"""How much of a file's beginning decides its encoding."""

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, 'utf-32'),
    (codecs.BOM_UTF32_BE, 'utf-32'),
    (codecs.BOM_UTF16_LE, 'utf-16'),
    (codecs.BOM_UTF16_BE, 'utf-16'),
)
_BINARY = re.compile('[\x00-\x08\x0e-\x19\x1c-\x1f]')
_OR_WINDOWS = 'episodic_trainer.windows-1252'


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    """Reads bytes that are not UTF-8 as Windows-1252, so that a stream need not be read twice."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode('cp1252', 'replace'), error.end


codecs.register_error(_OR_WINDOWS, _as_windows)


def detect_encoding(head: bytes) -> str | None:
    """Returns the codec for a file that begins with `head`, or `None` if it is not text."""
    head = head[:HEAD_BYTES]
    candidates = [name for mark, name in _MARKS if head.startswith(mark)][:1]
    if not candidates and b'\0' in head:
        # Without a mark, wide text shows by its ASCII characters, which the wrong codec turns into others.
        wide = ('utf-32-le', 'utf-32-be', 'utf-16-le', 'utf-16-be')
        candidates = [name for name in wide if _is_mostly_ascii(head.decode(name, 'replace'))]
    for name in candidates or ['utf-8-sig']:
        # A table may have a stray control character in a cell, but binary data is full of them.
        decoded = head.decode(name, 'replace')
        if 50 * len(_BINARY.findall(decoded)) <= len(decoded):
            return name
    return None


def _is_mostly_ascii(text: str) -> bool:
    return 2 * len(text.encode('ascii', 'ignore')) > len(text)


def decode_stream(stream: BinaryIO, encoding: str) -> TextIO:
    """Returns `stream` as text without a byte order mark, in which every line ends with '\\n'."""
    return io.TextIOWrapper(stream, encoding, _OR_WINDOWS if encoding == 'utf-8-sig' else 'replace')


def read_text(path: str | os.PathLike[str]) -> str:
    """Returns the text of a small file in UTF-8, UTF-16, UTF-32 or Windows-1252, with '\\n' for line ends.

    Raises:
        DataError: If the file is missing, unreadable, not text, or over `MAX_TEXT_BYTES`.
    """
    try:
        with open(path, 'rb') as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise DataError(f'{path} cannot be read: {error.strerror}.') from error
    if len(content) > MAX_TEXT_BYTES:
        raise DataError(
            f'{path} is over {MAX_TEXT_BYTES >> 20} MiB, the limit for a typed file. Check the path.'
        )
    encoding = detect_encoding(content)
    text = decode_stream(io.BytesIO(content), encoding).read() if encoding else ''
    if encoding is None or _BINARY.search(text):
        raise DataError(f'{path} is not a text file. Check the path, or save it as plain text in UTF-8.')
    # Joining files leaves marks in the middle, and some Windows tools end a file with Ctrl-Z.
    return text.replace('\ufeff', '').rstrip('\x1a')


def printable(text: object) -> str:
    """Returns `text` with control characters spelt out, so that a file cannot steer the terminal."""
    return ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
