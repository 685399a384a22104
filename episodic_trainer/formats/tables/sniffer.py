"""Tells from its first lines whether a file is a table, and of which kind."""

import collections
import contextlib
import csv
import pathlib
import re
from collections.abc import Iterator
from typing import Any, TextIO

from episodic_trainer.formats.io import arrow_arrays
from episodic_trainer.formats.rows.columns import roles_in
from episodic_trainer.formats.tables.file_kinds import (
    COMMENT,
    Delimited,
    JsonLines,
    Parquet,
    RawTable,
    json_rows,
    open_bytes,
    split_lines,
)
from episodic_trainer.support.text import NotTextError, open_text

MAX_TITLE_LINES = 100
_MAX_HEAD_CHARACTERS = 1 << 24
_MAX_NAME_CHARACTERS = 200
_FORMATS = {',': 'CSV', ';': 'CSV with semicolons', '\t': 'TSV', '|': 'CSV with bars', ' ': 'CSV with spaces'}
_NUMERIC = re.compile(r'\s*\[*[-+−]?[.,]?\d[-+\d.,e\s\[\]]*', re.IGNORECASE)


def open_table(path: pathlib.Path) -> RawTable | None:
    """Returns the table in `path`, or `None` if it is something else."""
    if arrow_arrays.is_parquet(path):
        return Parquet.open(path)
    try:
        with open_text(path, open_bytes(path)) as file:
            head = list(_head(file))
    except NotTextError:
        return None
    content = [line for _, line in head if not COMMENT.match(line) and line.strip() != '[']
    is_array = head and head[0][1].strip() == '['
    if is_array and len(roles_in(line.partition(':')[0] for line in content)) == 3:
        return JsonLines(path, 'JSON Lines', [])  # Indented JSON: reading it says what to change.
    if content and content[0].lstrip('[ \t').startswith('{'):
        return _as_json_lines(path, content[:2])
    return _as_delimited(path, head)


def _head(file: TextIO) -> Iterator[tuple[int, str]]:
    """Yields the first lines that are not empty, with their numbers."""
    budget = _MAX_HEAD_CHARACTERS
    n_long = 0
    for number in range(1, MAX_TITLE_LINES + 3):
        if not (line := file.readline(budget)):
            return
        budget -= len(line)
        if line.strip():
            yield number, line
        n_long += len(line) > 1000 and sum(map(str.isdigit, line[:1000])) > 200
        if n_long > 4:  # Enough rows of a wide table.
            return


def _as_json_lines(path: pathlib.Path, lines: list[str]) -> RawTable | None:
    rows: list[dict[str, Any]] = []
    with contextlib.suppress(ValueError):
        for line in lines:
            rows += json_rows(line)
    if not rows:
        return None
    n_roles = len(roles_in(rows[0]))
    n_numbers = sum(isinstance(value, int | float | list) for value in rows[0].values())
    is_table = n_roles == 3 or (len(rows) > 1 and (n_roles == 2 or n_numbers > 2))
    return JsonLines(path, 'JSON Lines', list(rows[0])) if is_table else None


def _as_delimited(path: pathlib.Path, head: list[tuple[int, str]]) -> RawTable | None:
    """Takes for the header the line that names the most roles, and fits the rows of numbers below it."""
    headers = []
    for delimiter in _FORMATS:
        rows = [(number, cells) for number, line in head if any(cells := _cells(line, delimiter))]
        counts = [sum(bool(_NUMERIC.fullmatch(cell)) for cell in cells) for _, cells in rows]
        for index, (number, cells) in enumerate(rows):
            if len(cells) < 3 or any(len(cell) > _MAX_NAME_CHARACTERS for cell in cells):
                continue
            n_roles = len(roles_in(cells))
            if n_roles < 3 and any('=' in cell for cell in cells):  # Code, a config or a log.
                continue
            is_data = counts[index] > 1 and not n_roles
            below = [(len(rows[each][1]), counts[each]) for each in range(index + 1, len(rows))[:3]]
            fits = any(width == len(cells) and count > 1 for width, count in below)
            is_followed = len(head) == 1 or any(count for _, count in below)
            is_plausible = fits or (n_roles == 3 and is_followed)
            if delimiter == ' ':  # Prose has spaces too.
                is_plausible = fits and n_roles == 3
            if is_plausible:
                score = (n_roles, fits, not is_data, len(cells) if delimiter != ' ' else 0)
                table = Delimited(path, _FORMATS[delimiter], _unique(cells), delimiter, number, not is_data)
                headers.append((score, table))
            if is_data and fits:
                break
    return max(headers, key=lambda header: header[0])[1] if headers else None


def _cells(line: str, delimiter: str) -> list[str]:
    # NumPy's savetxt writes its header as a comment, and a Markdown table is no data.
    line = line.strip(' \n') if delimiter == ' ' else line.rstrip('\n')
    if delimiter not in line or line.startswith('|'):
        return []
    try:
        return next(split_lines([line.removeprefix('# ')], delimiter))
    except csv.Error:  # A cell is beyond the usual size.
        return line.split(delimiter)


def _unique(names: list[str]) -> list[str]:
    """Tells equal names apart by trailing spaces, which matching ignores."""
    seen: collections.Counter[str] = collections.Counter()
    unique = []
    for name in map(str.strip, names):
        unique.append(name + ' ' * seen[name])
        seen[name] += 1
    return unique
