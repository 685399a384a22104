"""Turns the cells of a table into numbers, however people have spelt them."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import arrow_arrays, limits
from episodic_trainer.support.imports import LazyModule

pa: Any = LazyModule('pyarrow')
pc: Any = LazyModule('pyarrow.compute')

_WORDS: dict[str, Any] = {
    **dict.fromkeys(('true', 'yes', 'wahr', 'vrai', 'verdadero', 'vero', 'waar', 'prawda'), True),
    **dict.fromkeys(('false', 'no', 'falsch', 'faux', 'falso', 'onwaar', 'fałsz'), False),
    **dict.fromkeys(('', 'na', 'n/a', '#n/a', '<na>', 'null', 'none'), None),
    **{sign + word: float(sign + word) for word in ('nan', 'inf', 'infinity') for sign in ('', '+', '-')},
}
FLAG_LETTERS = {'t': '1', 'y': '1', 'f': '0', 'n': '0'}
_GAP = "[ '’\xa0\u202f\u2009]"
_NUMBER = {
    mark: re.compile(
        rf'[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}(?:(?:[{other}]|{_GAP})\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?',
        re.ASCII,
    )
    for mark, other in ('.,', ',.')
}
_MARK_NAMES = {'.': 'point', ',': 'comma'}
_WRAPPER = r"""(?:\w+\.)?[A-Za-z]\w*\(|,\s*(?:dtype|device)=[\w.:'"]+"""  # array([1.], dtype=float32)
_DIGIT = r'[0-9\[]'
_LIST = re.compile(r'([\w.]+\()?\[|\(.*,|[-+.\de]+([\s;|,]+[-+.\de]+)+$')
_PRINTED_LIST = re.compile(r'\[[-+.e0-9]+(, [-+.e0-9]+)*\]')

Describe: TypeAlias = Callable[[int], str]
"""Given the position of a cell, returns the subject of a message about it: "line 3, column 'x': 'abc'"."""

Values: TypeAlias = tuple[np.ndarray, np.ndarray]
"""For N cells, `[N, ...]` values, which are zero where a cell is blank, and `[N]` flags of those that are."""


def refuse(is_wrong: Any, describe: Describe, problem: str) -> None:
    """Raises a `DataError` about the first cell that `is_wrong`, if any is."""
    if np.count_nonzero(is_wrong):
        raise DataError(f'{describe(np.flatnonzero(is_wrong)[0])} {problem}.')


class Numbers:
    """Reads the numbers of one file, and learns from them whether it has decimal points or commas.

    Attributes:
        doubts: For '.' and ',', the first cell like '1.234' or '1,234', which can be read in two ways.
    """

    def __init__(self, decimal: str | None, default: str | None) -> None:
        """`decimal` is the mark that the user has stated, and `default` the one if no number shows it."""
        self._mark, self._default, self._is_stated = decimal, default, decimal is not None
        self._witness = f'decimal={decimal!r}'
        self._has_groups = False
        self.doubts: dict[str, str] = {}

    def check_settled(self) -> None:
        """Refuses a doubtful number if no other cell has shown what its mark means."""
        for mark, doubt in self.doubts.items():
            if not (self._is_stated or (self._mark or self._default) == mark or self._has_groups):
                raise DataError(
                    f"{doubt} may have a decimal mark or a thousands separator. Set decimal='.' or "
                    "decimal=',' to say which is the decimal mark in this file."
                )

    def parse(self, cells: Any, describe: Describe) -> Values:
        """Reads strings as booleans, integers or floats."""
        if self._mark is None:
            self._learn_mark(cells[:16].to_pylist(), describe)
        try:
            return self._parse_plain(cells)
        except pa.ArrowInvalid:
            return self._parse_each(cells, describe)

    def parse_few(self, cells: list[str], describe: Describe) -> np.ndarray | None:
        """Reads plain numbers, or plain flags, without calling Arrow; returns `None` for anything else."""
        symbols = ''.join(cells).encode().translate(None, b'0123456789-')
        if symbols.translate(None, b'.,eE+'):
            texts = [cell.lower() for cell in cells]
            return np.array([text == 'true' for text in texts]) if {*texts} <= {'true', 'false'} else None
        marks = {mark for mark in '.,' if mark.encode() in symbols}
        spelt = [cell.replace(',', '.') for cell in cells] if ',' in marks else cells
        try:
            values = np.array(spelt, np.float64 if symbols else np.int64)
        except (ValueError, OverflowError):
            return None
        if marks:
            self._learn_mark(cells[:16], describe)
        return values if marks <= {self._mark} else None

    def parse_few_lists(self, cells: list[str]) -> np.ndarray | None:
        """Reads flat lists as Python prints them, without calling Arrow; returns `None` for anything else."""
        if (self._mark or self._default) != '.' or not all(map(_PRINTED_LIST.fullmatch, cells)):
            return None
        try:
            values = np.array(json.loads(f'[{",".join(cells)}]'))
        except ValueError:
            return None
        return values if values.dtype.kind in 'if' else None

    def _learn_mark(self, cells: list[str | None] | list[str], describe: Describe) -> None:
        """Looks at a few cells, which are usually enough to take the quick way."""
        for index, cell in enumerate(cells):
            if self._mark is None and cell and not cell.isdigit():
                self._parse_one(cell, functools.partial(describe, index))

    def _parse_plain(self, cells: Any) -> Values:
        cells = pc.ascii_trim_whitespace(cells)  # This also leaves a buffer with only these cells in it.
        symbols = cells.buffers()[2].to_pybytes().translate(None, b'0123456789-')
        if symbols.translate(None, b'eE+' + (self._mark or '').encode()):
            raise pa.ArrowInvalid
        offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1)
        blank = offsets[1:] == offsets[:-1]  # A null takes no room either.
        if self._mark == ',':
            cells = pc.replace_substring(cells, ',', '.')
        if blank.any():
            cells = cells.filter(pa.array(~blank))
        return _scatter(cells.cast(pa.float64() if symbols else pa.int64()).to_numpy(), blank)

    def _parse_each(self, cells: Any, describe: Describe) -> Values:
        texts, indices = distinct_cells(cells)
        distinct = [
            self._parse_one(cell or '', lambda code=code: describe((indices == code).argmax()))  # type: ignore[misc]
            for code, cell in enumerate(texts)
        ]
        values = np.array([False if value is None else value for value in distinct])
        return values[indices], np.array([value is None for value in distinct], bool)[indices]

    def _parse_one(self, cell: str, describe: Callable[[], str]) -> Any:
        text = cell.strip().lower().replace('−', '-')
        if text in _WORDS:
            return _WORDS[text]
        marks = [mark for mark in '.,' if _NUMBER[mark].fullmatch(text)]
        present = [mark for mark in '.,' if mark in text]
        if not marks:
            is_formula = text.startswith('=')
            fix = (
                ' A formula has a value once a spreadsheet program has saved the file.' if is_formula else ''
            )
            raise DataError(f'{describe()} is not a number.{fix}')
        if len(marks) == 1:
            if self._mark not in (None, marks[0]):
                raise DataError(
                    f'{describe()} needs a decimal {_MARK_NAMES[marks[0]]}, but {self._witness} needs a '
                    f'decimal {_MARK_NAMES[self._mark]}. Write all numbers in one way.'
                )
            if self._mark is None:
                self._mark, self._witness = marks[0], repr(cell)
            self._has_groups |= present != marks
        elif present and present[0] not in self.doubts:
            self.doubts[present[0]] = describe()
        mark = self._mark or self._default or (present or '.')[0]
        text = re.sub(f'[^-+0-9e{mark}]', '', text).replace(',', '.')
        return float(text) if '.' in text or 'e' in text or len(text) > 18 else int(text)


def is_text(column: Any) -> bool:
    return isinstance(column, list) or pa.types.is_string(column.type)


def has_numbers(column: Any) -> bool:
    """Says whether any cell is a number or a list, so that a user may take the column for numbers."""
    if not is_text(column):
        return pa.types.is_nested(column.type)
    return _any_match(column, r'^[\s\[]*-?\d+([.,]\d+)?(\s*$|.*\]\s*$)')


def parse(column: Any, describe: Describe, scalars: Numbers, items: Numbers) -> Values:
    """Reads an Arrow array of any type. `scalars` reads lone numbers, and `items` those in lists."""
    if not is_text(column):
        values = arrow_arrays.to_numpy(column.drop_null(), pa.field('', column.type))
        if isinstance(values, np.ndarray) and values.dtype.kind in 'biuf':
            return _scatter(values, column.is_null().to_numpy(zero_copy_only=False))
        column = as_text(column.to_pylist())
    return _parse_lists(column, describe, items) if holds_lists(column) else scalars.parse(column, describe)


def holds_lists(column: Any) -> bool:
    """Says whether the first cell of text that has a digit in it is a list."""
    cell = column[0].as_py() if len(column) else None
    if not (cell and re.search(_DIGIT, cell)):
        cell = next(iter(column.filter(pc.match_substring_regex(column, _DIGIT))[:1].to_pylist()), '')
    text = cell.strip().lower().replace('−', '-')
    return bool(_LIST.match(text)) and not any(number.fullmatch(text) for number in _NUMBER.values())


def is_keyword(text: str) -> bool:
    """Says whether `text` stands for a flag, a blank or a number that has no digits."""
    return text.lower() in _WORDS


def spell_out_flags(column: Any) -> Any:
    """Returns a column that is known to hold flags, with numbers for R's T and F, and for Y and N."""
    if not is_text(column):
        return column
    encoded = column.dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    spelt = [FLAG_LETTERS.get(text.strip().lower(), text) for text in texts]
    return column if spelt == texts else pa.array(spelt, pa.string()).take(encoded.indices)


def as_column(values: list[Any]) -> Any:
    """Returns values from JSON as an Arrow array: of their type if they agree on one, or else as text."""
    with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
        column = pa.array(values)
        if not pa.types.is_null(column.type) and 'struct' not in str(column.type):
            return column
    return as_text(values)


def as_text(values: list[Any]) -> Any:
    """Returns Python values as an Arrow array of their spellings."""
    texts = (value if isinstance(value, str | None) else json.dumps(value, default=repr) for value in values)
    return pa.array([None if text is None else text.encode(errors='replace') for text in texts], pa.string())


def distinct_cells(column: Any) -> tuple[list[Any], np.ndarray]:
    """Returns the different values of an Arrow array or a list, and each cell's index among them."""
    if isinstance(column, list):
        codes: dict[str, int] = {}
        indices = np.array([codes.setdefault(cell, len(codes)) for cell in column])
        return list(codes), indices
    encoded = column.dictionary_encode(null_encoding='encode')
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def parse_ids(column: Any) -> Values:
    """Reads an Arrow array or a list of strings as strings, among which 7 and 7.0 are one."""
    if not is_text(column) and (pa.types.is_nested(column.type) or pa.types.is_null(column.type)):
        column = as_text(column.to_pylist())
    values, indices = distinct_cells(column)
    distinct = ['' if id_ is None else str(id_).strip() for id_ in values]
    ids = np.array([re.sub(r'^(\d+)[.,]00?$', r'\1', id_) for id_ in distinct], object)
    return ids[indices], np.array([id_ in ('', 'nan', 'NaN') for id_ in distinct], bool)[indices]


def _parse_lists(column: Any, describe: Describe, numbers: Numbers) -> Values:
    """Reads cells like '[1, 2]', '[[1. 2.] [3. 4.]]', 'array([1, 2])' and '1;2'."""
    words = pa.array([word for word, value in _WORDS.items() if value is None] + ['nan', '[]'])
    trimmed = pc.utf8_trim_whitespace(pc.fill_null(column, ''))
    blank = pc.is_in(pc.utf8_lower(trimmed), words).to_numpy(zero_copy_only=False)
    rows = np.flatnonzero(~blank)
    if not len(rows):
        return np.zeros(len(blank), bool), blank
    cells = trimmed.take(rows)
    if _any_match(cells, r'\('):
        cells = pc.replace_substring_regex(cells, _WRAPPER, ' ')
    depths = pc.count_substring(cells, '[').to_numpy()
    bare = pc.utf8_trim(pc.replace_substring_regex(cells, r'[\[\]()"]', ' '), ' \t\n,')
    # Beside another separator, a comma between digits is a decimal one.
    has_decimal_commas = depths[0] < 2 and _any_match(bare, r'\d,\d') and _any_match(bare, r'[\s;|]')
    lists = pc.split_pattern_regex(bare, r',?[\s;|]+' if has_decimal_commas else r'[\s;|,]+')
    counts = pc.list_value_length(lists).to_numpy()
    items = lists.flatten()

    def describe_list(position: int) -> str:
        return describe(rows[position])

    def describe_item(position: int) -> str:
        return f'{describe_list(position // counts[0])} holds {items[position].as_py()!r:.40}, which'

    shape = _nested_shape(cells[0].as_py(), describe_list) if depths[0] > 1 else (int(counts[0]),)
    is_odd = (counts != math.prod(shape)) | (depths != depths[0])
    refuse(is_odd, describe_list, f'does not have the shape {shape} of the cells before it')
    is_abridged = pc.match_substring_regex(cells, r'[\[,]\s*,|\.\.\.|^\[[^\]]*$')
    refuse(is_abridged, describe_list, 'has numbers left out. Write the whole list, as tolist() gives it')
    values, gaps = numbers.parse(items, describe_item)
    gaps = gaps.reshape(len(rows), -1)
    refuse(gaps.any(axis=1) & ~gaps.all(axis=1), describe_list, 'has a gap')
    values, blank = _scatter(values.reshape(len(rows), *shape), blank)
    blank[rows] = gaps[:, 0]
    return values, blank


def _any_match(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _nested_shape(cell: str, describe: Describe) -> tuple[int, ...]:
    skeleton = re.sub(r'(?<=[0\]])[^0\[\]]*(?=[0\[])', ',', re.sub(r'[^\s;|,\[\]()"]+', '0', cell))
    try:
        shape = np.shape(json.loads(re.sub(r'[^0\[\],]', '', skeleton)))
    except (ValueError, RecursionError):
        raise DataError(f'{describe(0)} is not a list of lists of one length.') from None
    limits.check_nesting(len(shape), 'A list')
    return shape


def _scatter(values: np.ndarray, blank: np.ndarray) -> Values:
    if not blank.any():
        return values, blank
    spread = np.zeros((len(blank), *values.shape[1:]), values.dtype)
    spread[~blank] = values
    return spread, blank
