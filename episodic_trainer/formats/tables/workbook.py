"""Excel workbooks, whose sheets are spelt out as CSV with a line for each row."""

import csv
import functools
import io
import pathlib
import re
import warnings
import zipfile
from typing import Any, NamedTuple

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import archives, limits
from episodic_trainer.support.imports import import_extra

MAX_CELLS = 1 << 25
"""In the rectangle that a sheet's values span."""

_MAX_ROWS = 1 << 20  # Excel's own limit.
_SAVE_AGAIN = 'Save it again as an ordinary .xlsx workbook, or as CSV.'
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell\s+ref="([A-Z]+\d+:[A-Z]+\d+)"')
_HIDDEN = re.compile(rb'<(?:\w+:)?row\b[^<>]*\shidden="(?:1|true)"[^<>]*')
_FORMULA = re.compile(rb'<(?:\w+:)?f[\s>/]')


class Sheet(NamedTuple):
    """A sheet with the values that it shows. `text` is CSV."""

    title: str
    is_hidden: bool
    n_hidden_rows: int
    text: bytes


def read_sheets(path: pathlib.Path) -> list[Sheet]:
    """Returns the sheets that are not empty. Formulas give their saved values, and nothing is run."""
    limits.check_record_size(path.stat().st_size, 'The workbook')
    return _read(path.read_bytes())


@functools.lru_cache(maxsize=4)  # A file is opened once to detect it, and again to read it.
def _read(content: bytes) -> list[Sheet]:
    openpyxl = import_extra('openpyxl', 'formats', 'Reading .xlsx')
    archive = zipfile.ZipFile(io.BytesIO(content))
    archives.check_zip(archive)
    description = archive.read('xl/workbook.xml')
    if b'purl.oclc.org/ooxml/spreadsheetml' in description:
        raise DataError(f'it is a Strict Open XML workbook. {_SAVE_AGAIN}')
    awaits_calculation = b'fullCalcOnLoad="1"' in description

    @functools.cache
    def load(*, data_only: bool) -> Any:
        try:
            return openpyxl.load_workbook(
                io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False
            )
        except (TypeError, ValueError, LookupError) as error:  # Often a style that Excel itself accepts.
            raise DataError(f'openpyxl refuses it ({error!s:.200}). {_SAVE_AGAIN}') from error

    sheets = []
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', module='openpyxl')  # About styles and charts.
        for sheet in load(data_only=True).worksheets:
            markup = archive.read(sheet._worksheet_path)  # A streamed sheet does not list its merged cells.
            rows = _rows(sheet)
            if _FORMULA.search(markup):
                _show_uncalculated(rows, load(data_only=False)[sheet.title], awaits_calculation)
            ranges = [openpyxl.utils.range_boundaries(each.decode()) for each in _MERGED.findall(markup)]
            _fill_merged(rows, ranges)
            text = io.StringIO()
            csv.writer(text, lineterminator='\n').writerows(rows)
            if any(rows):
                hidden = (int(re.findall(rb'\sr="(\d+)"|$', row)[0] or 0) for row in _HIDDEN.findall(markup))
                n_hidden = sum(any(rows[number - 1]) for number in hidden if number <= len(rows))
                is_hidden = sheet.sheet_state != 'visible'
                sheets.append(Sheet(sheet.title, is_hidden, n_hidden, text.getvalue().encode()))
    return sheets


def _rows(sheet: Any) -> list[list[str | None]]:
    """Returns rows of one length. A cell with no value is `None`, and one with empty text ''."""
    sheet.reset_dimensions()  # Some writers declare them wrongly.
    rows: list[list[str | None]] = []
    width = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if row := [_spell(cell) for cell in cells]:
            del row[max((index + 1 for index, text in enumerate(row) if text is not None), default=0) :]
        width = max(width, len(row))
        if number > _MAX_ROWS or (row and number * width > MAX_CELLS):
            raise DataError(
                f'the sheet {sheet.title!r} is beyond the limit of {_MAX_ROWS:,} rows or {MAX_CELLS:,} '
                'cells. Delete any stray cells far from the table, or save it as CSV.'
            )
        rows.append(row)
    while rows and not rows[-1]:
        rows.pop()
    return [row + [None] * (width - len(row)) for row in rows]


def _spell(cell: Any) -> str | None:
    if cell.value is None:
        return '' if cell.data_type == 'str' else None
    text = ' '.join(str(cell.value).splitlines())
    if isinstance(cell.value, float) and text[-4:-3] == '.' and 'e' not in text:
        return f'{text}0'  # In 1.234, the point could be taken for a thousands separator.
    return text


def _show_uncalculated(rows: list[list[str | None]], sheet: Any, awaits_calculation: bool) -> None:
    """Puts a formula in place of a value that was never worked out, lest it pass for a blank or a zero."""
    sheet.reset_dimensions()
    formulas = [
        (cell.row - 1, cell.column - 1, getattr(cell.value, 'text', cell.value))
        for cells in sheet.iter_rows()
        for cell in cells
        if cell.data_type == 'f'
    ]
    values = [rows[r][c] if r < len(rows) and c < len(rows[r]) else None for r, c, _ in formulas]
    # XlsxWriter, which pandas uses, saves 0 for every formula.
    are_placeholders = awaits_calculation and set(values) == {'0'}
    for (row, column, formula), value in zip(formulas, values, strict=True):
        if (value is None or are_placeholders) and row < len(rows) and column < len(rows[row]):
            rows[row][column] = ' '.join(str(formula).splitlines())


def _fill_merged(rows: list[list[str | None]], ranges: list[tuple[int, int, int, int]]) -> None:
    """Repeats the value of merged cells in each, but in no empty row. Ranges are inclusive, from 1."""
    n_filled = 0
    for left, top, right, bottom in ranges:
        for row in rows[top - 1 : bottom] if rows and left <= len(rows[0]) else ():
            count = len(row[left - 1 : right])
            if any(row):
                row[left - 1 : right] = [rows[top - 1][left - 1]] * count
            if (n_filled := n_filled + count) > len(rows) * len(row):
                raise DataError('its merged cells overlap. Unmerge them.')
