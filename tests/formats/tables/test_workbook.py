import datetime
import re
import zipfile

import openpyxl
import pytest

from episodic_trainer.core.errors import DataError
from tests.formats.tables.helpers import plain

pytestmark = pytest.mark.filterwarnings('error')

HEADER = ['episode', 'obs', 'action', 'reward']


def book(**sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return workbook


@pytest.fixture
def path(tmp_path):
    return tmp_path / 'steps.xlsx'


def test_sheets_titles_and_merged_or_empty_rows(path):
    first = [['Observation, action, reward'], [], HEADER, [0, 1.234, 0, 0.5], [], [None, 2, 1, '1.5']]
    second = [[None, *HEADER, 'note'], [None, 1, 3, 0, 2, 'two\nlines']]
    workbook = book(Notes=[['Recorded on Monday']], First=first, Second=second)
    workbook['First'].merge_cells('A1:D1')
    workbook['First'].merge_cells('A4:A6')
    workbook.save(path)
    assert plain(path) == [([1.234, 2], [0, 1], [0.5, 1.5], False), ([3], [0], [2], False)]


def test_dates_order_the_rows(path):
    rows = [[0, day, 0, 0, datetime.datetime(2026, 1, day)] for day in (13, 2, 1)]
    book(Steps=[[*HEADER, 'timestamp'], *rows]).save(path)
    with pytest.warns(match='sorted by time'):
        assert plain(path)[0][0] == [1, 2, 13]


def test_a_formula_gives_its_saved_value_and_never_a_blank(path, tmp_path):
    book(Steps=[[*HEADER, 'done'], [0, 1, 0, '=B2*7', 0], [0, 2, 0, 0, '=B3=2']]).save(path)
    with pytest.raises(DataError, match=r"steps.xlsx/Steps, row 2, column 'reward': '=B2\*7'"):
        plain(path)
    values = iter([b'<v>7</v>', b'<v>1</v>'])
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / 'saved.xlsx', 'w') as saved:
        for name in source.namelist():
            saved.writestr(name, re.sub(rb'<v ?/>|<v></v>', lambda _: next(values), source.read(name)))
    assert plain(tmp_path / 'saved.xlsx') == [([1, 2], [0, 0], [7, 0], True)]


def test_hidden_sheets_and_those_without_a_header_are_left_out_aloud(path):
    workbook = book(Steps=[HEADER, [0, 1, 0, 0]], Old=[HEADER, [5, 9, 0, 0]], More=[[1, 2, 0, 0]] * 2)
    workbook['Old'].sheet_state = 'hidden'
    workbook.save(path)
    with pytest.warns(match='Old is a hidden sheet'), pytest.warns(match='More has no header'):
        assert plain(path) == [([1], [0], [0], False)]


def test_a_stray_cell_far_away_is_refused(path):
    workbook = book(Steps=[HEADER, [0, 1, 0, 0]])
    workbook['Steps']['XFD100000'] = 1
    workbook.save(path)
    with pytest.raises(DataError, match="sheet 'Steps' is beyond the limit"):
        plain(path)


def test_hidden_rows_are_read_aloud(path):
    workbook = book(Steps=[HEADER, [0, 1, 0, 0], [0, 2, 1, 5]])
    for number in (3, 9):
        workbook['Steps'].row_dimensions[number].hidden = True
    workbook.save(path)
    with pytest.warns(match=r'Steps has hidden or filtered rows \(1\)'):
        assert plain(path) == [([1, 2], [0, 1], [0, 5], False)]


@pytest.mark.parametrize(
    ('old', 'new'),
    [
        (rb'<patternFill ?/>', b''),
        (rb'schemas.openxmlformats.org/spreadsheetml/2006', b'purl.oclc.org/ooxml/spreadsheetml'),
    ],
)
def test_a_workbook_that_only_excel_opens_is_not_called_damaged(path, old, new):
    book(Steps=[HEADER, [0, 1, 0, 0]]).save(plain_path := path.with_stem('plain'))
    with zipfile.ZipFile(plain_path) as source, zipfile.ZipFile(path, 'w') as saved:
        for name in source.namelist():
            saved.writestr(name, re.sub(old, new, source.read(name)))
    with pytest.raises(DataError, match='steps.xlsx: .*Save it again as an ordinary'):
        plain(path)
