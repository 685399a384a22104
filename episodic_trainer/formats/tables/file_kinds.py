"""The kinds of table file. Each gives its cells in blocks, with the line or row that they came from."""

import abc
import csv
import dataclasses
import gzip
import io
import itertools
import json
import pathlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import arrow_arrays, limits
from episodic_trainer.formats.tables.cells import as_text, pa
from episodic_trainer.support.imports import LazyModule
from episodic_trainer.support.text import open_text

pa_csv: Any = LazyModule('pyarrow.csv')
pa_json: Any = LazyModule('pyarrow.json')

BLOCK_CHARACTERS = 1 << 20
MAX_LINE_CHARACTERS = 1 << 28

COMMENT = re.compile(r'\s*(#|//|```)')
_CUT_CELL = re.compile(r'\s*(tru?|fa|fals?|-|[-\d.,]+e[-+]?)', re.IGNORECASE)
_NOT_BRACKETS = bytes(set(range(256)) - set(b'[]{}'))


class Block(NamedTuple):
    """N rows: an Arrow array for each column that occurs in them, and their `[N]` line or row numbers."""

    cells: dict[str, Any]
    numbers: np.ndarray

    def column(self, name: str) -> Any:
        return self.cells[name] if name in self.cells else pa.nulls(len(self.numbers), pa.string())


@dataclasses.dataclass
class RawTable(abc.ABC):
    """The cells of one table file, before they have roles or dtypes.

    Attributes:
        path: The file.
        format: Its kind, in words.
        names: Its columns.
        cut_at: The line in the middle of which it ends, if reading has found that it does.
    """

    path: pathlib.Path
    format: str
    names: list[str]
    cut_at: int | None = dataclasses.field(default=None, init=False)

    def where(self, number: int) -> str:
        return f'{self.path}, line {number}'

    @abc.abstractmethod
    def blocks(self, names: list[str]) -> Iterator[Block]:
        """Yields all the rows, with at least the columns `names`."""


class _Unzipped(gzip.GzipFile):
    """A gzip stream that notes a cut-off end and does not raise, so that all before it can be read."""

    is_cut = False

    def readinto(self, buffer: Any) -> int:
        try:
            return self.readinto1(buffer)
        except EOFError:
            self.is_cut = True
            return 0


def open_bytes(path: pathlib.Path) -> io.BufferedReader:
    """Opens a file that may be gzipped."""
    with path.open('rb') as file:
        is_zipped = file.read(2) == b'\x1f\x8b'
    return io.BufferedReader(_Unzipped(path) if is_zipped else io.FileIO(path))


def _chunks(source: RawTable, skip: int, quote: str | None) -> Iterator[tuple[int, str]]:
    """Yields runs of whole lines, each with the number of its first. No run ends between quotes."""
    stream = open_bytes(source.path)
    with open_text(source.path, stream) as file:
        for _ in range(skip):
            file.readline()
        number = skip + 1
        while chunk := file.read(BLOCK_CHARACTERS * (1 + len(source.names) // 1024)):
            lines = [chunk, file.readline(MAX_LINE_CHARACTERS)]
            is_open = quote is not None and (chunk.count(quote) + lines[-1].count(quote)) % 2
            size = len(lines[-1])
            while is_open and lines[-1] and size < MAX_LINE_CHARACTERS >> 4:  # The quote may be a stray one.
                lines.append(file.readline(MAX_LINE_CHARACTERS))
                is_open, size = (is_open + lines[-1].count('"')) % 2, size + len(lines[-1])
            chunk = ''.join(lines).rstrip('\x1a\0').replace('\ufeff', '')
            following = number + chunk.count('\n')
            if len(lines[-1]) == MAX_LINE_CHARACTERS:
                raise DataError(f'{source.where(following)} is over {MAX_LINE_CHARACTERS:,} characters long.')
            if _is_cut(stream) and not chunk.endswith('\n'):
                chunk = chunk[: chunk.rfind('\n') + 1]
            yield number, chunk
            number = following
        if _is_cut(stream):
            source.cut_at = number


def _is_cut(stream: io.BufferedReader) -> bool:
    return isinstance(stream.raw, _Unzipped) and stream.raw.is_cut


@dataclasses.dataclass
class Delimited(RawTable):
    """CSV and its kin. A cell that a short row lacks is null, and a blank one is ''."""

    delimiter: str
    header_line: int
    has_header: bool

    def blocks(self, names: list[str]) -> Iterator[Block]:
        for number, chunk in _chunks(self, self.header_line, '"'):
            yield self._read_regular(chunk, number, names) or self._read_irregular(chunk, number)

    def _read_regular(self, chunk: str, number: int, names: list[str]) -> Block | None:
        """Reads a chunk in which each line is one full row; returns `None` for any other."""
        if self.delimiter == ' ' or not chunk.endswith('\n') or chunk.count('"') % 2:
            return None
        has_comment = any(f'\n{sign}' in f'\n{chunk}' for sign in ('#', '//', '```'))
        may_repeat_header = names[0].strip() in chunk
        if has_comment or may_repeat_header or f'{self.delimiter} "' in chunk:
            return None
        content, types = chunk.encode(), dict.fromkeys(names, pa.string())
        try:
            table = pa_csv.read_csv(
                pa.BufferReader(content),
                pa_csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(content) + 1),
                pa_csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False),
                pa_csv.ConvertOptions(column_types=types, include_columns=names),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != chunk.count('\n'):
            return None
        return Block(_columns(table), number + np.arange(len(table)))

    def _read_irregular(self, chunk: str, first: int) -> Block:
        """Reads comments, rows of other lengths and cells of several lines, keeping count of lines."""
        lines, width = list(io.StringIO(chunk, newline='\n')), len(self.names)
        reader = split_lines(lines, self.delimiter, strict=True)
        header = [name.strip() for name in self.names]
        rows, numbers = [], []
        usual_limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
        try:
            while (index := reader.line_num) < len(lines):
                if COMMENT.match(lines[index]):
                    lines[index] = '\n'
                try:
                    row, problem = next(reader), None
                except csv.Error as error:
                    row, problem = [], f'its quotes do not pair up ({error})'
                is_last = reader.line_num == len(lines) and not chunk.endswith('\n')
                is_filled = any(map(str.strip, row))
                if is_last and (problem or is_filled) and (len(row) < width or _CUT_CELL.fullmatch(row[-1])):
                    self.cut_at = first + index
                    continue
                if any(map(str.strip, row[width:])):
                    problem = (
                        f'it has {len(row)} cells, but the header has {width}. Put quotes around any cell '
                        f'that contains {self.delimiter!r}'
                    )
                if problem:
                    raise DataError(f'{self.where(first + index)}: {problem}.')
                if is_filled and (row[0].strip() != header[0] or [*map(str.strip, row)] != header):
                    rows.append(row[:width] + [None] * (width - len(row)))
                    numbers.append(first + index)
        finally:
            csv.field_size_limit(usual_limit)
        columns = (pa.array(column, pa.string()) for column in zip(*rows, strict=True))
        return Block(dict(zip(self.names, columns, strict=False)), np.array(numbers, int))


def split_lines(lines: Any, delimiter: str, *, strict: bool = False) -> Any:
    """Returns a `csv.reader` that ignores spaces after a delimiter."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


class JsonLines(RawTable):
    """One JSON object a line. `names` grows as keys are met; nested keys are joined with '.'."""

    def blocks(self, names: list[str]) -> Iterator[Block]:
        for number, chunk in _chunks(self, 0, None):
            block = self._read_regular(chunk, number) or self._read_irregular(chunk, number)
            self.names = list(dict.fromkeys([*self.names, *block.cells]))
            yield block

    def _read_regular(self, chunk: str, number: int) -> Block | None:
        content = chunk.encode()
        brackets = np.frombuffer(content.translate(None, _NOT_BRACKETS), np.uint8)
        depths = np.cumsum(np.where(np.isin(brackets, tuple(b'[{')), 1, -1))
        # Arrow's parser has no bound on nesting.
        if not len(depths) or depths.max() > limits.MAX_NESTING or depths.min() < 0 or chunk[0] != '{':
            return None
        try:
            options = pa_json.ReadOptions(use_threads=False, block_size=len(content) + 1)
            table = pa_json.read_json(pa.BufferReader(content), options)
            table.validate(full=True)
        except pa.ArrowException:
            return None
        if not len(table) == chunk.count('\n') == chunk.count('}\n'):
            return None
        return Block(_columns(table), number + np.arange(len(table)))

    def _read_irregular(self, chunk: str, first: int) -> Block:
        rows, numbers = [], []
        for number, line in enumerate(io.StringIO(chunk, newline='\n'), first):
            try:
                found = json_rows(line)
            except ValueError as error:
                if line.endswith('\n') or not line.lstrip().startswith('{'):
                    raise DataError(
                        f'{self.where(number)}: {line.strip()!r:.60} is not a JSON object ({error}). '
                        'Write one object for each step, on a line of its own.'
                    ) from error
                self.cut_at, found = number, []
            rows += found
            numbers += [number] * len(found)
        names = dict.fromkeys(itertools.chain.from_iterable(rows))
        columns = {name: as_text([row.get(name) for row in rows]) for name in names}
        return Block(columns, np.array(numbers, int))


def json_rows(line: str) -> list[dict[str, Any]]:
    """Returns the flattened objects on a line, which may be part of a JSON array of them."""
    bare = line.strip().removeprefix('[').removesuffix(']').strip().removesuffix(',')
    if not bare or COMMENT.match(bare):
        return []
    try:
        rows = json.loads(f'[{bare}]')
    except RecursionError:
        raise ValueError(f'it is nested beyond {limits.MAX_NESTING} levels') from None
    except json.JSONDecodeError as error:
        raise ValueError(error.msg) from None
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError('it has no keys')
    return [dict(_flatten(row, '', 0)) for row in rows]


def _flatten(node: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    limits.check_nesting(depth, 'It')
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _flatten(value, f'{prefix}{key}.', depth + 1)
        else:
            yield prefix + key, value


class Parquet(RawTable):
    """Parquet, whose rows are counted from 0."""

    def where(self, number: int) -> str:
        return f'{self.path}, row {number}'

    @classmethod
    def open(cls, path: pathlib.Path) -> 'Parquet':
        with arrow_arrays.open_parquet(path) as file:
            return cls(path, 'Parquet', list(_columns(file.schema_arrow.empty_table())))

    def blocks(self, names: list[str]) -> Iterator[Block]:
        number = 0
        with arrow_arrays.open_parquet(self.path) as file:
            tops = {name[:end] for name in names for end, char in enumerate(f'{name}.') if char == '.'}
            wanted = [name for name in file.schema_arrow.names if name in tops]
            for batch in arrow_arrays.parquet_batches(
                file, wanted, max_bytes=4 * BLOCK_CHARACTERS, max_rows=1 << 14
            ):
                yield Block(_columns(pa.Table.from_batches([batch])), number + np.arange(len(batch)))
                number += len(batch)


def _columns(table: Any) -> dict[str, Any]:
    """Returns a table's columns with structs taken apart, and one type for all text."""
    for depth in itertools.count():
        limits.check_nesting(depth, 'A column')
        if not any(pa.types.is_struct(field.type) for field in table.schema):
            break
        table = table.flatten()
    if len(set(table.column_names)) < table.num_columns:
        twice = next(name for name in table.column_names if table.column_names.count(name) > 1)
        raise DataError(f'two columns are named {twice!r}. Rename one.')
    return {name: _simplify(table[name].combine_chunks()) for name in table.column_names}


def _simplify(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    is_text = column.type in (pa.large_string(), pa.string_view()) or pa.types.is_decimal(column.type)
    return column.cast(pa.string()) if is_text else column
