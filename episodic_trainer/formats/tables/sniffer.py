"""Tells from its first lines whether a file is a table, and of which kind."""

import codecs
import collections
import contextlib
import functools
import io
import json
import pathlib
import re
from collections.abc import Iterator
from typing import TextIO

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import archives, limits
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows.columns import Columns, roles_in
from episodic_trainer.formats.tables import workbook
from episodic_trainer.formats.tables.file_kinds import (
    COMMENT,
    NUMERIC,
    Delimited,
    Feather,
    Parquet,
    RawTable,
    Worksheet,
    split_line,
)
from episodic_trainer.formats.tables.json_tables import (
    JsonDocument,
    JsonLines,
    Record,
    are_episodes,
    first_names,
    lead_key,
    line_records,
    only_describes,
)
from episodic_trainer.support.text import open_text

MAX_TITLE_LINES = 100
_MAX_HEAD_CHARACTERS = 1 << 24
_MAX_NAME_CHARACTERS = 200
_PLAIN_HEAD_BYTES = 1 << 16
_FORMATS = {',': 'CSV', ';': 'CSV with semicolons', '\t': 'TSV', '|': 'CSV with bars', ' ': 'CSV with spaces'}
_TYPED: dict[bytes, type[Parquet]] = {b'PAR1': Parquet, b'ARROW1': Feather, b'\xff\xff\xff\xff': Feather}
_JSON = re.compile(r'[\[\s]*(\{|$)|\s*\[\[.*\]\]\s*$')
_NO_HEADER = (
    f'has no header above rows of numbers in its first {MAX_TITLE_LINES} lines. Name its columns in a line '
    'such as "episode,observation_0,action,reward,terminated", near the top.'
)


def is_table(path: pathlib.Path) -> bool:
    """Says whether `path` holds a table, even one that is damaged or lacks a header."""
    try:
        return _typed_kind(_start(path)) is not None or bool(_tables(path, None)[0])
    except Exception:  # Opening it says why not.
        return False


def open_tables(path: pathlib.Path, columns: Columns | None = None) -> list[RawTable]:
    """Returns the table in `path`, or those on the sheets of a workbook.

    Raises:
        DataError: If there is none. The message says what is there.
    """
    tables, remarks = _tables(path, columns)
    if not tables or any(isinstance(table, Delimited) and not table.has_header for table in tables):
        raise DataError(' '.join(remarks) or f'{path} {_NO_HEADER}')
    for remark in remarks:
        warn(remark)
    return tables


def plain_table(path: pathlib.Path) -> Delimited | None:
    """Returns the table if its first line names every role, above rows as wide. This saves all searching."""
    with open(path, 'rb', buffering=0) as file:
        content = file.read(_PLAIN_HEAD_BYTES)
    lines = content.splitlines()[:8]
    delimiter, names = _full_header(lines[0]) if len(lines) > 1 else ('', [])
    if not names:
        return None
    rows = [split_line(line.decode(errors='replace'), delimiter) for line in lines[1:-1] or lines[1:]]
    if {*map(len, rows)} != {len(names)} or sum(bool(NUMERIC.fullmatch(cell)) for cell in rows[0][-32:]) < 2:
        return None
    limits.check_columns(len(names))
    table = Delimited(path, _FORMATS[delimiter], list(names), delimiter, 1, True)
    if len(content) < _PLAIN_HEAD_BYTES and delimiter != ';':
        may_have_commas = (b'"' if delimiter == ',' else b',') in content
        table.has_points = not (may_have_commas or re.search(rb'\.\d{3}\.', content))
    return table


@functools.lru_cache(maxsize=4)  # The files of a folder share it.
def _full_header(content: bytes) -> tuple[str, list[str]]:
    """Returns the delimiter and the names of an ASCII line that has every role and no gap; else no names."""
    line = content.removeprefix(codecs.BOM_UTF8).decode('latin-1')
    if not (line.isascii() and line.replace('\t', '').isprintable()) or _JSON.match(line):
        return '', []
    delimiter = max(',;\t', key=line.count)
    names = _cells(line, delimiter)
    is_full = '' not in names[1:] and len(roles_in(names)) == 3 and '{' not in line
    return delimiter, _unique(names) if is_full else []


def _start(path: pathlib.Path) -> bytes:
    with open(path, 'rb', buffering=0) as file:
        return file.read(6)


def _typed_kind(start: bytes) -> type[Parquet] | None:
    return next((kind for magic, kind in _TYPED.items() if start.startswith(magic)), None)


def _tables(path: pathlib.Path, columns: Columns | None) -> tuple[list[RawTable], list[str]]:
    """Returns the tables in a file, and remarks on its sheets."""
    if plain := plain_table(path):
        return [plain], []
    if kind := _typed_kind(start := _start(path)):
        return [kind.open(path)], []
    if start.startswith(b'PK') and archives.zip_kind(path) == 'a workbook':
        return _sheets(path)
    with open_text(path, archives.open_bytes(path)) as file:
        head = list(_head(file))
    content = (line for _, line in head if not COMMENT.match(line))
    if _JSON.match(next(content, '.')):
        return [_as_json(path, [line for _, line in head], columns)], []
    table = _as_delimited(path, head)
    return [table] if table else [], []


def _sheets(path: pathlib.Path) -> tuple[list[RawTable], list[str]]:
    tables: list[RawTable] = []
    remarks: list[str] = []
    for title, is_hidden, n_hidden_rows, text in workbook.read_sheets(path):
        place = path / title.replace('/', ' ')
        head = list(_head(io.StringIO(text[:_MAX_HEAD_CHARACTERS].decode(errors='ignore'))))
        table = _as_delimited(place, head)
        if table and table.has_header and not is_hidden:
            tables.append(
                Worksheet(place, 'Excel', table.names, table.delimiter, table.header_line, True, text)
            )
            if n_hidden_rows:
                remarks.append(
                    f'{place} has hidden or filtered rows ({n_hidden_rows:,}), which are read like the '
                    'others. To leave them out, delete them.'
                )
        elif table:
            problem = 'is a hidden sheet.' if table.has_header else _NO_HEADER
            remarks.append(f'{place} {problem} It is left out.')
    return tables, remarks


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


def _as_json(path: pathlib.Path, lines: list[str], columns: Columns | None) -> RawTable:
    """Reads line by line if the first lines hold whole objects, and otherwise as one document."""
    lines = [line for line in lines if not COMMENT.match(line) and line.strip() not in ('[', ']')]
    records: list[Record] = []
    with contextlib.suppress(ValueError):
        for line in lines[:16]:
            records += line_records(line)
    table = JsonLines(path, 'JSON Lines', [], columns)
    if len(lines) > 1 and records and lines[0].strip().startswith('[') and lines[0].strip().endswith(']'):
        records = []  # Each line is a list of steps.
    if len(lines) < 2 or not records:
        table = document = JsonDocument(path, 'JSON', [], columns)
        try:
            records = document.records()
        except json.JSONDecodeError as error:
            raise DataError(
                f'{path}, line {error.lineno}: it is not valid JSON ({error.msg}, column {error.colno}).'
            ) from error
    names = first_names(records[0]) if records else []
    n_roles = len(roles_in(names))
    n_numbers = sum(isinstance(value, int | float | list) for value in records[0].values()) if records else 0
    if len(records) == 1:  # A config names observations, actions and rewards too.
        has_steps = are_episodes(records, columns) or (len(lines) == 1 and lead_key(records[0], columns))
        has_steps = has_steps and not only_describes(records[0], columns)
    else:
        has_steps = n_roles > 1 or n_numbers > 2
    if not has_steps:
        raise DataError(
            f'{path} is JSON, but holds no steps{f": its keys are {names!r:.200}" if names else ""}. Write '
            'objects such as {"observation": [0.5, 1], "action": 0, "reward": 1, "done": false}, or one '
            'with such lists for each episode, in a list or one to a line.'
        )
    table.start(records)
    return table


def _as_delimited(path: pathlib.Path, head: list[tuple[int, str]]) -> Delimited | None:
    """Takes for the header the line that names the most roles, and fits the rows of numbers below it."""
    if head and '[' not in head[0][1]:
        limits.check_columns(1 + max(map(head[0][1].count, ',;\t')))
    table = _under_best_line(path, head)
    if table:
        limits.check_columns(len(table.names))
    return table


def _under_best_line(path: pathlib.Path, head: list[tuple[int, str]]) -> Delimited | None:
    headers, lines = [], dict(head)
    for delimiter in _FORMATS:
        rows = [(number, cells) for number, line in head if any(cells := _cells(line, delimiter))]
        counts = [sum(bool(NUMERIC.fullmatch(cell)) for cell in cells) for _, cells in rows]
        for index, (number, cells) in enumerate(rows):
            if len(cells) < 3 or any(len(cell) > _MAX_NAME_CHARACTERS for cell in cells):
                continue
            n_roles = len(roles_in(cells))
            if n_roles < 3 and any('=' in cell for cell in cells):  # Code, a config or a log.
                continue
            is_data = counts[index] > 1 and not n_roles
            below = [(len(rows[each][1]), counts[each]) for each in range(index + 1, len(rows))[:3]]
            if _lacks_row_name(lines, rows[index : index + 4], delimiter):
                cells = ['', *cells]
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


def _lacks_row_name(lines: dict[int, str], rows: list[tuple[int, list[str]]], delimiter: str) -> bool:
    """Says whether R's `write.table` wrote `rows`. Its header has no cell above the quoted row names."""
    (_, header), *below = rows
    are_longer = bool(below) and all(len(cells) == len(header) + 1 and cells[-1] for _, cells in below)
    # With commas, the extra cell may as well come from a decimal one.
    return are_longer and delimiter != ',' and all(lines[number].startswith('"') for number, _ in rows)


def _cells(line: str, delimiter: str) -> list[str]:
    # NumPy's savetxt writes its header as a comment, and a Markdown table is no data.
    line = line.strip(' \n') if delimiter == ' ' else line.rstrip('\n')
    if delimiter not in line or line.startswith('|'):
        return []
    return split_line(line.removeprefix('# '), delimiter)


def _unique(names: list[str]) -> list[str]:
    """Tells equal names apart by trailing spaces, which matching ignores."""
    seen: collections.Counter[str] = collections.Counter()
    unique = []
    for name in map(str.strip, names):
        unique.append(name + ' ' * seen[name])
        seen[name] += 1
    return unique
