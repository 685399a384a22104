"""Turns the cells of a table into numbers, however people have spelt them."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.formats.io import arrow_arrays, limits
from episodic_trainer.support.imports import LazyModule

pa: Any = LazyModule('pyarrow')
pc: Any = LazyModule('pyarrow.compute')

_WORDS: dict[str, Any] = {
    **dict.fromkeys(('true', 'yes', 't', 'y', 'wahr', 'vrai', 'verdadero', 'vero', 'waar', 'prawda'), True),
    **dict.fromkeys(('false', 'no', 'f', 'n', 'falsch', 'faux', 'falso', 'onwaar', 'fałsz'), False),
    **dict.fromkeys(('', 'na', 'n/a', '#n/a', '<na>', 'null', 'none'), None),
    **{sign + word: float(sign + word) for word in ('nan', 'inf', 'infinity') for sign in ('', '+', '-')},
}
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
_LIST = re.compile(r'([\w.]+\()?\[|\(.*,|[-+.\de]+([\s;|,]+[-+.\de]+)+$')


class CellError(Exception):
    """A cell that cannot be read.

    Attributes:
        index: Its position among those given.
        problem: What is wrong with it, as a predicate: 'is not a number'.
    """

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem


class Numbers:
    """Reads the numbers of one file, and learns from them whether it has decimal points or commas.

    Attributes:
        doubts: For '.' and ',', the position of the first cell like '1.234' or '1,234' in the call that
            met it. Such a number can be read in two ways.
    """

    def __init__(self, decimal: str | None, default: str | None) -> None:
        """`decimal` is the mark that the user has stated, and `default` the one if no number shows it."""
        self._mark, self._default, self._is_stated = decimal, default, decimal is not None
        self._witness = f'decimal={decimal!r}'
        self._has_groups = False
        self.doubts: dict[str, int] = {}

    def is_settled(self, mark: str) -> bool:
        """Says whether the cells so far show what `mark` means in a number like 1.234."""
        return self._is_stated or (self._mark or self._default) == mark or self._has_groups

    def parse(self, cells: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[N]` booleans, integers or floats for N strings, and which of them are blank."""
        if self._mark is None:
            self._parse_each(cells[:16])  # Usually enough to learn the mark, and to take the quick way.
        try:
            return self._parse_plain(cells)
        except pa.ArrowInvalid:
            return self._parse_each(cells)

    def _parse_plain(self, cells: Any) -> tuple[np.ndarray, np.ndarray]:
        cells = pc.ascii_trim_whitespace(cells)  # This also leaves a buffer with only these cells in it.
        symbols = cells.buffers()[2].to_pybytes().translate(None, b'0123456789-')
        if symbols.translate(None, b'eE+' + (self._mark or '').encode()):
            raise pa.ArrowInvalid
        blank = pc.fill_null(pc.equal(cells, ''), True)
        if self._mark == ',':
            cells = pc.replace_substring(cells, ',', '.')
        values = pc.if_else(blank, '0', cells).cast('float64' if symbols else 'int64')
        return values.to_numpy(), blank.to_numpy(zero_copy_only=False)

    def _parse_each(self, cells: Any) -> tuple[np.ndarray, np.ndarray]:
        encoded = pc.fill_null(cells, '').dictionary_encode()
        indices = encoded.indices.to_numpy()
        distinct = [
            self._parse_one(cell, lambda code=code: int((indices == code).argmax()))  # type: ignore[misc]
            for code, cell in enumerate(encoded.dictionary.to_pylist())
        ]
        values = np.array([False if value is None else value for value in distinct])
        return values[indices], np.array([value is None for value in distinct], bool)[indices]

    def _parse_one(self, cell: str, position: Callable[[], int]) -> Any:
        text = cell.strip().lower().replace('−', '-')
        if text in _WORDS:
            return _WORDS[text]
        marks = [mark for mark in '.,' if _NUMBER[mark].fullmatch(text)]
        present = [mark for mark in '.,' if mark in text]
        if not marks:
            raise CellError(position(), 'is not a number')
        if len(marks) == 1:
            if self._mark not in (None, marks[0]):
                raise CellError(
                    position(),
                    f'needs a decimal {_MARK_NAMES[marks[0]]}, but {self._witness} needs a decimal '
                    f'{_MARK_NAMES[self._mark]}. Write all numbers in one way',
                )
            if self._mark is None:
                self._mark, self._witness = marks[0], repr(cell)
            self._has_groups |= present != marks
        elif present and present[0] not in self.doubts:
            self.doubts[present[0]] = position()
        mark = self._mark or self._default or (present or '.')[0]
        text = re.sub(f'[^-+0-9e{mark}]', '', text).replace(',', '.')
        return float(text) if '.' in text or 'e' in text or len(text) > 18 else int(text)


def is_text(column: Any) -> bool:
    return pa.types.is_string(column.type)


def looks_numeric(column: Any) -> bool:
    """Says whether any cell is a number or a list, so that a user may take the column for numbers."""
    if not is_text(column):
        return pa.types.is_nested(column.type)
    return bool(pc.any(pc.match_substring_regex(column, r'^[\s\[]*-?\d+([.,]\d+)?(\s*$|.*\]\s*$)')).as_py())


def parse(column: Any, scalars: Numbers, items: Numbers | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns `[N, ...]` numbers for a column of N cells, zero where blank, and `[N]` blank flags.

    Args:
        column: An Arrow array of any type.
        scalars: Reads cells that hold one number.
        items: Reads the numbers in cells that hold a list; `None` if lists are not expected.
    """
    if not is_text(column):
        values = arrow_arrays.to_numpy(column.drop_null(), pa.field('', column.type))
        if isinstance(values, np.ndarray) and values.dtype.kind in 'biuf':
            return _scatter(values, column.is_null().to_numpy(zero_copy_only=False))
        column = as_text(column.to_pylist())
    return _parse_lists(column, items) if items and holds_lists(column) else scalars.parse(column)


def holds_lists(column: Any) -> bool:
    """Says whether the first cell of text that has a digit in it is a list."""
    for cells in (column[:4], column):
        for cell in cells.filter(pc.match_substring_regex(cells, r'[\d\[]'))[:1].to_pylist():
            text = cell.strip().lower().replace('−', '-')
            return bool(_LIST.match(text)) and not any(number.fullmatch(text) for number in _NUMBER.values())
    return False


def as_text(values: list[Any]) -> Any:
    """Returns Python values as an Arrow array of their spellings."""
    return pa.array(
        [
            value
            if value is None
            else (value if isinstance(value, str) else json.dumps(value, default=repr)).encode(
                errors='replace'
            )
            for value in values
        ],
        pa.string(),
    )


def parse_ids(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns `[N]` strings, among which 7 and 7.0 are one, and `[N]` blank flags."""
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = as_text(column.to_pylist())
    encoded = column.dictionary_encode(null_encoding='encode')
    distinct = ['' if id_ is None else str(id_).strip() for id_ in encoded.dictionary.to_pylist()]
    ids = np.array([re.sub(r'^(\d+)[.,]00?$', r'\1', id_) for id_ in distinct], object)
    indices = encoded.indices.to_numpy()
    return ids[indices], np.isin(ids, ('', 'nan', 'NaN'))[indices]


def _parse_lists(column: Any, numbers: Numbers) -> tuple[np.ndarray, np.ndarray]:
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
    shape = _nested_shape(cells[0].as_py(), int(rows[0])) if depths[0] > 1 else (int(counts[0]),)
    if len(odd := np.flatnonzero((counts != math.prod(shape)) | (depths != depths[0]))):
        raise CellError(int(rows[odd[0]]), f'does not have the shape {shape} of the cells before it')
    if len(odd := np.flatnonzero(pc.match_substring_regex(cells, r'[\[,]\s*,|\.\.\.|^\[[^\]]*$'))):
        raise CellError(int(rows[odd[0]]), 'has numbers left out. Write the whole list, as tolist() gives it')
    try:
        values, gaps = numbers.parse(lists.flatten())
    except CellError as error:
        item = lists.flatten()[error.index].as_py()
        raise CellError(
            int(rows[error.index // counts[0]]), f'holds {item!r:.40}, which {error.problem}'
        ) from None
    gaps = gaps.reshape(len(rows), -1)
    if len(odd := np.flatnonzero(gaps.any(axis=1) & ~gaps.all(axis=1))):
        raise CellError(int(rows[odd[0]]), 'has a gap')
    values, blank = _scatter(values.reshape(len(rows), *shape), blank)
    blank[rows] = gaps[:, 0]
    return values, blank


def _any_match(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _nested_shape(cell: str, index: int) -> tuple[int, ...]:
    skeleton = re.sub(r'(?<=[0\]])[^0\[\]]*(?=[0\[])', ',', re.sub(r'[^\s;|,\[\]()"]+', '0', cell))
    try:
        shape = np.shape(json.loads(re.sub(r'[^0\[\],]', '', skeleton)))
    except (ValueError, RecursionError):
        raise CellError(index, 'is not a list of lists of one length') from None
    limits.check_nesting(len(shape), 'A list')
    return shape


def _scatter(values: np.ndarray, blank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not blank.any():
        return values, blank
    spread = np.zeros((len(blank), *values.shape[1:]), values.dtype)
    spread[~blank] = values
    return spread, blank
