"""Reads JSON that a tool wrote and an editor may have saved again, in any usual encoding."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.support.text import NotTextError, open_text

_SPACE = re.compile(r'[\s\ufeff\x1a]*')


def read_head(path: str | os.PathLike[str], n_characters: int) -> str:
    """Returns the start of a file, by which to recognise it; '' if it is missing or is not text."""
    with contextlib.suppress(OSError, NotTextError), open_text(path) as file:
        return file.read(n_characters)
    return ''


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


def parse_values(content: str) -> Iterator[Any]:
    """Yields the values in a text of one or more JSON documents."""
    decoder, position = json.JSONDecoder(), 0
    while (position := _SPACE.match(content, position).end()) < len(content):  # type: ignore[union-attr]
        value, position = decoder.raw_decode(content, position)
        yield value


def parse_sequence(content: str) -> Iterator[Any]:
    """Yields the values in a text of several JSON documents, and the items of those that are lists."""
    for value in parse_values(content):
        yield from value if isinstance(value, list) else [value]
