"""Reads JSON that a tool wrote and an editor may have saved again, in any usual encoding."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, TextIO

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.support import text

_SPACE = re.compile(r'[\s\ufeff\x1a]*')


def open_text(path: str | os.PathLike[str]) -> TextIO:
    """Opens a text file for streaming."""
    stream = open(path, 'rb')  # noqa: SIM115 (closing the result closes it)
    return text.decode_stream(stream, text.detect_encoding(stream.peek(text.HEAD_BYTES)) or 'utf-8-sig')


def read_text(path: str | os.PathLike[str]) -> str:
    """Returns a whole file. It may be large: Minari lists the bounds of every pixel."""
    limits.check_record_size(os.path.getsize(path), os.path.basename(path))
    with open_text(path) as file:
        return file.read()


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the JSON object in a file."""
    return parse_object(read_text(path), os.path.basename(path))


def parse_object(content: str, what: str) -> dict[str, Any]:
    """Returns the JSON object in `content`, whose name in messages is `what`."""
    try:
        value = json.loads(content.strip('\ufeff\x1a \t\n'))
    except RecursionError as error:
        raise DataError(f'{what} is nested beyond the limit of {limits.MAX_NESTING} levels.') from error
    except ValueError as error:
        raise DataError(f'{what} is not valid JSON ({error}). It is damaged or cut off.') from error
    if not isinstance(value, dict):
        raise DataError(f'{what} should be a JSON object, but it is {value!r:.60}.')
    return value


def parse_sequence(content: str) -> Iterator[Any]:
    """Yields the values in a text of several JSON documents, and the items of those that are lists."""
    decoder, position = json.JSONDecoder(), 0
    while (position := _SPACE.match(content, position).end()) < len(content):  # type: ignore[union-attr]
        value, position = decoder.raw_decode(content, position)
        yield from value if isinstance(value, list) else [value]
