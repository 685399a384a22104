"""The kinds of table file. Each gives its cells in blocks, with the line or row that they came from."""

import abc
import collections
import csv
import dataclasses
import io
import itertools
import pathlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import arrow_arrays, limits
from episodic_trainer.formats.io.archives import Decompressed, open_bytes
from episodic_trainer.formats.io.remarks import Remarks
from episodic_trainer.formats.tables.cells import pa
from episodic_trainer.support.imports import LazyModule
from episodic_trainer.support.text import open_text

pa_csv: Any = LazyModule('pyarrow.csv')

BLOCK_CHARACTERS = 1 << 20
MAX_LINE_CHARACTERS = 1 << 28
_SHORT_CHUNK = 1 << 14

COMMENT = re.compile(r'\s*(#|//|```)')
_CUT_CELL = re.compile(r'\s*(tru?|fa|fals?|-|[-\d.,]+e[-+]?)', re.IGNORECASE)
NUMERIC = re.compile(r'\s*\[*[-+−]?[.,]?\d[-+\d.,e\s\[\]]*', re.IGNORECASE)
COMMENTED_OUT = (
    'a row that is marked as a comment is left out, as is any other like it. To read it, remove the mark.'
)


class Block(NamedTuple):
    """N rows.

    Attributes:
        cells: For each column that occurs in them, an Arrow array; or a list of strings, if N is so small
            that calls to Arrow would cost more than the work.
        numbers: Their `[N]` line or row numbers.
    """

    cells: dict[str, Any]
    numbers: np.ndarray

    def strings(self, names: list[str]) -> list[str] | None:
        """Returns the cells of one column after another, if they are kept as lists."""
        if not isinstance(self.cells.get(names[0]), list):
            return None
        return [cell for name in names for cell in self.cells[name]]

    def column(self, name: str) -> Any:
        if isinstance(self.cells.get(name), list):
            return pa.array(self.cells[name], pa.string())
        return self.cells[name] if name in self.cells else pa.nulls(len(self.numbers), pa.string())


@dataclasses.dataclass
class RawTable(abc.ABC):
    """The cells of one table file, before they have roles or dtypes.

    Attributes:
        path: The file, and after it the title of a sheet: 'steps.xlsx/Sheet1'.
        format: Its kind, in words.
        names: Its columns.
        cut_at: The line in the middle of which it ends, if reading has found that it does.
        unread: Why each of some further names, which reading has met, is no column.
    """

    path: pathlib.Path
    format: str
    names: list[str]
    cut_at: int | None = dataclasses.field(default=None, init=False)
    unread: dict[str, str] = dataclasses.field(default_factory=dict, init=False, compare=False)
    _remarks: Remarks = dataclasses.field(default_factory=Remarks, init=False, compare=False)

    @property
    def file(self) -> pathlib.Path:
        """The file that holds it."""
        return self.path

    def open_bytes(self) -> io.BufferedReader:
        return open_bytes(self.path)

    def text_size(self) -> int | None:
        """Returns its size in bytes, unless it is compressed."""
        with self.open_bytes() as file:
            return file.seek(0, io.SEEK_END) if file.seekable() else None

    def remark(self, number: int, remark: str) -> None:
        """Warns about a line, unless the same has been said about another, or in an earlier pass."""
        self._remarks.make(f'{self.where(number)}:', remark)

    def where(self, number: int) -> str:
        return f'{self.path}, line {number}'

    @abc.abstractmethod
    def blocks(self, names: list[str]) -> Iterator[Block]:
        """Yields all the rows, with at least the columns `names`."""


def chunks(source: RawTable, skip: int, quote: str | None) -> Iterator[tuple[int, str]]:
    """Yields runs of whole lines, each with the number of its first. No run ends between quotes."""
    stream = source.open_bytes()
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
    return isinstance(stream.raw, Decompressed) and stream.raw.is_cut


@dataclasses.dataclass
class Delimited(RawTable):
    """CSV and its kin. A cell that a short row lacks is null, and a blank one is ''."""

    delimiter: str
    header_line: int
    has_header: bool
    has_points: bool = dataclasses.field(default=False, init=False)
    """Whether it is known that no cell contradicts a decimal point in 1.234."""

    def blocks(self, names: list[str]) -> Iterator[Block]:
        for number, chunk in chunks(self, self.header_line, '"'):
            yield self._read_regular(chunk, number, names) or self._read_irregular(chunk, number)

    def _read_regular(self, chunk: str, number: int, names: list[str]) -> Block | None:
        """Reads a chunk in which each line is one full row; returns `None` for any other."""
        if self.delimiter == ' ' or not chunk.endswith('\n') or chunk.count('"') % 2:
            return None
        has_comment = any(f'\n{sign}' in f'\n{chunk}' for sign in ('#', '//', '```'))
        may_repeat_header = names[0].strip() in chunk
        if has_comment or may_repeat_header or f'{self.delimiter} "' in chunk:
            return None
        if len(chunk) < _SHORT_CHUNK:
            return self._read_short(chunk, number)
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
        columns = (column.chunk(0) for column in table.columns)  # It was read as one block.
        return Block(dict(zip(table.column_names, columns, strict=True)), number + np.arange(len(table)))

    def _read_short(self, chunk: str, number: int) -> Block | None:
        """Splits a few lines, in less time than Arrow's CSV reader takes to start."""
        lines, width = chunk[:-1].split('\n'), len(self.names)
        try:
            rows = list(csv.reader(lines, delimiter=self.delimiter, strict=True))
        except csv.Error:
            return None
        if len(rows) != len(lines) or {*map(len, rows)} != {width}:
            return None
        columns = dict(zip(self.names, map(list, zip(*rows, strict=True)), strict=True))
        return Block(columns, number + np.arange(len(lines)))

    def _read_irregular(self, chunk: str, first: int) -> Block:
        """Reads comments, rows of other lengths and cells of several lines, keeping count of lines."""
        lines, width = list(io.StringIO(chunk, newline='\n')), len(self.names)
        reader = split_lines(lines, self.delimiter, strict=True)
        header = [name.strip() for name in self.names]
        rows, numbers = [], []
        comments = self._comments(lines)
        usual_limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
        try:
            while (index := reader.line_num) < len(lines):
                if index in comments:
                    if comments[index]:
                        self.remark(first + index, COMMENTED_OUT)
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

    def _comments(self, lines: list[str]) -> dict[int, bool]:
        """Returns the indices of comments, and whether each is a row that someone has commented out.

        A whole row that starts with '#3 retry' is no comment. One that starts with '#3' is, if the other
        rows start with numbers.
        """
        marked = {index: match.end() for index, line in enumerate(lines) if (match := COMMENT.match(line))}
        if not marked:
            return {}
        others = (line for index, line in enumerate(lines) if index not in marked)
        firsts = {line.partition(self.delimiter)[0].strip(' "\n') for line in others} - {''}
        are_numbers = 2 * sum(bool(NUMERIC.fullmatch(first)) for first in firsts) > len(firsts)
        comments = {}
        for index, start in marked.items():
            cells = split_line(lines[index][start:].strip(' \n'), self.delimiter) or ['']
            n_numbers = sum(bool(NUMERIC.fullmatch(cell)) for cell in cells)
            is_whole = len(cells) >= len(self.names) and n_numbers > 0 and self.delimiter != ' '
            is_row = is_whole or 2 * n_numbers > len(self.names)
            if not is_whole or cells[0] in firsts or (are_numbers and NUMERIC.fullmatch(cells[0])):
                comments[index] = is_row
        return comments


@dataclasses.dataclass
class Worksheet(Delimited):
    """A sheet of a workbook, whose `text` is CSV with a line for each row."""

    text: bytes = dataclasses.field(repr=False)

    @property
    def file(self) -> pathlib.Path:
        return self.path.parent

    def open_bytes(self) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.text))

    def where(self, number: int) -> str:
        return f'{self.path}, row {number}'


def split_line(line: str, delimiter: str) -> list[str]:
    """Returns the cells of one line."""
    try:
        return next(split_lines([line], delimiter))
    except csv.Error:  # A cell is beyond the usual size.
        return line.split(delimiter)


def split_lines(lines: Any, delimiter: str, *, strict: bool = False) -> Any:
    """Returns a `csv.reader` that ignores spaces after a delimiter."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


class Parquet(RawTable):
    """Parquet, whose rows are counted from 0."""

    def where(self, number: int) -> str:
        return f'{self.path}, row {number}'

    def text_size(self) -> None:
        return None

    @classmethod
    def open(cls, path: pathlib.Path) -> 'Parquet':
        with arrow_arrays.open_parquet(path) as file:
            return cls(path, 'Parquet', list(arrow_columns(file.schema_arrow.empty_table())))

    def blocks(self, names: list[str]) -> Iterator[Block]:
        number = 0
        with arrow_arrays.open_parquet(self.path) as file:
            tops = {name[:end] for name in names for end, char in enumerate(f'{name}.') if char == '.'}
            wanted = [name for name in file.schema_arrow.names if name in tops]
            for batch in arrow_arrays.parquet_batches(
                file, wanted, max_bytes=4 * BLOCK_CHARACTERS, max_rows=1 << 14
            ):
                yield Block(arrow_columns(pa.Table.from_batches([batch])), number + np.arange(len(batch)))
                number += len(batch)


class Feather(Parquet):
    """Feather and other Arrow files, which have types as Parquet has."""

    @classmethod
    def open(cls, path: pathlib.Path) -> 'Feather':
        table = cls(path, 'Feather', [])
        table.names = list(arrow_columns(next(table._tables())))
        return table

    def blocks(self, names: list[str]) -> Iterator[Block]:
        number = 0
        for table in filter(len, self._tables()):
            yield Block(arrow_columns(table), number + np.arange(len(table)))
            number += len(table)

    def _tables(self) -> Iterator[Any]:
        batches = arrow_arrays.feather_batches(self.path, max_rows=1 << 14)
        return (pa.Table.from_batches([batch]) for batch in batches)


def arrow_columns(table: Any) -> dict[str, Any]:
    """Returns a table's columns with structs taken apart, and one type for all text."""
    for depth in itertools.count():
        limits.check_nesting(depth, 'A column')
        if not any(pa.types.is_struct(field.type) for field in table.schema):
            break
        table = table.flatten()
    limits.check_columns(table.num_columns)
    if len(set(table.column_names)) < table.num_columns:
        [(twice, _)] = collections.Counter(table.column_names).most_common(1)
        raise DataError(f'two columns are named {twice!r}. Rename one.')
    return {name: _simplify(table[name].combine_chunks()) for name in table.column_names}


def _simplify(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if getattr(column.type, 'unit', None) == 'ns':  # Python's times end at microseconds.
        if pa.types.is_timestamp(column.type):
            return column.cast(pa.timestamp('us', column.type.tz), safe=False)
        return column.cast((pa.time64 if pa.types.is_time(column.type) else pa.duration)('us'), safe=False)
    is_text = column.type in (pa.large_string(), pa.string_view()) or pa.types.is_decimal(column.type)
    return column.cast(pa.string()) if is_text else column
