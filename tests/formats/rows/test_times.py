import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.read import read_episodes

pytestmark = pytest.mark.filterwarnings('error')

MOMENTS = [
    datetime.datetime(*moment)
    for moment in [(2025, 12, 31, 9, 5), (2026, 1, 2, 0, 30), (2026, 1, 13, 12, 0), (2026, 2, 1, 13, 0)]
]
SHUFFLE = [2, 0, 3, 1]


def save(tmp_path, cells, order=SHUFFLE, name='Timestamp'):
    """Saves a row for each cell, whose observation is its place in time."""
    lines = [f'0;{cells[index]};{index};0;1\n' for index in order]
    (tmp_path / 'a.csv').write_text(f'episode;{name};obs;action;reward\n' + ''.join(lines))
    return tmp_path / 'a.csv'


def observations(path, **options):
    (episode,) = read_episodes(path, **options)
    return episode.observations().tolist()


def assert_sorted(path, **options):
    with pytest.warns(match='rows are sorted by time'):
        seen = observations(path, **options)
    assert seen == list(range(len(seen)))


@pytest.mark.parametrize(
    'form',
    [
        *('%Y-%m-%d', '%Y-%m-%d %H:%M:%S.%f', '%Y-%m-%dT%H:%M:%SZ', '%Y/%m/%d %H:%M', '%Y%m%d', '%y-%m-%d'),
        *('%d.%m.%Y', '%d/%m/%y %H:%M', '%m/%d/%Y %I:%M %p', '%d-%b-%y', '%B %d, %Y', '%Y%m%d_%H%M%S'),
        *('%a %b %d %H:%M:%S %Y', '%a, %d %b %Y %H:%M:%S GMT', '%Y-%m-%d %H:%M:%S,123', '%Y年%m月%d日'),
    ],
)
def test_dates_order_rows(tmp_path, form):
    cells = [moment.strftime(form) for moment in MOMENTS]
    options = {'date_order': 'ymd'} if form == '%y-%m-%d' else {}
    assert_sorted(save(tmp_path, cells), **options)
    assert observations(save(tmp_path, cells, range(4)), **options) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    'cells',
    [
        ['12:10 AM', '9:00 am', '12:30 PM', '1:00 p.m.'],
        ['25 Oct 2026 02:30 +0200', '25 Oct 2026 02:10 +01:00', '25 Oct 2026 01:20Z', '24 Oct 2026 22:00-05'],
        ['0 days 09:00:00', '0 days 23:00:00.5', '1 days 01:00:00', '10 days 00:00:00'],
        ['0,5', '9', '10,25', '100'],
    ],
)
def test_so_do_clocks_zones_and_durations(tmp_path, cells):
    assert_sorted(save(tmp_path, cells))


def test_a_date_and_a_time_may_lie_in_two_columns(tmp_path):
    cells = ['30.01.2026;23:00', '31.01.2026;8:00', '31.01.2026;10:00', '01.02.2026;01:00']
    assert_sorted(save(tmp_path, cells, name='Date;Time'))


def test_dates_in_a_column_called_t_are_times(tmp_path):
    assert_sorted(save(tmp_path, MOMENTS, name='t'))


def test_a_clock_may_pass_midnight(tmp_path):
    assert observations(save(tmp_path, ['23:59:58', '23:59:59', '00:00:00'], range(3))) == [0, 1, 2]


def test_a_table_with_the_newest_row_first_is_turned_round(tmp_path):
    path = save(tmp_path, ['2026-01-01', '2026-01-02', '2026-01-02'], [2, 1, 0], 'Date')
    assert_sorted(path)
    assert_sorted(path, columns={'episode': None})


def test_typed_dates_order_rows(tmp_path):
    columns = {'episode': [0] * 4, 'obs': SHUFFLE, 'action': [0] * 4, 'reward': [1] * 4}
    times = np.array(MOMENTS, 'datetime64[ms]')[SHUFFLE]
    np.savez(tmp_path / 'a.npz', time=times, **columns)
    assert_sorted(tmp_path / 'a.npz')
    for kind in (pa.timestamp('ms', 'UTC'), pa.date32()):
        pq.write_table(pa.table({'time': pa.array(times).cast(kind), **columns}), tmp_path / 'a.parquet')
        assert_sorted(tmp_path / 'a.parquet')


def test_day_and_month_are_not_guessed_where_it_matters(tmp_path):
    assert observations(save(tmp_path, ['01/02/2026', '01/03/2026'], range(2))) == [0, 1]
    path = save(tmp_path, ['01/02/2026', '02/01/2026'], range(2))
    with pytest.raises(DataError, match="line 3: .*date_order='dmy' or date_order='mdy'"):
        observations(path)
    assert observations(path, date_order='mdy') == [0, 1]
    with pytest.warns(match='sorted'):
        assert observations(path, date_order='dmy') == [1, 0]


@pytest.mark.parametrize(
    ('name', 'cells', 'message'),
    [
        ('time', ['2026-01-01', 'noon'], "'time' is not a number or a date"),
        ('time', ['2026-01-01', ''], "'time' is not a number or a date"),
        ('date', ['13/01/2026', '01/14/2026'], "'date' is not a number or a date of one kind"),
        ('Recorded', ['2026-01-01', '2026-01-02'], "line 3: the date in 'Recorded' goes back"),
    ],
)
def test_times_that_cannot_order_rows_are_named(tmp_path, name, cells, message):
    path = save(tmp_path, cells, [1, 0], name)
    with pytest.warns(match=message):
        assert observations(path) == [1, 0]
    assert observations(path, columns={'time': None}) == [1, 0]
