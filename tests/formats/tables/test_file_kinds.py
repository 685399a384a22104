import bz2
import gzip
import lzma
import pathlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.formats.tables import file_kinds
from tests.formats.tables.helpers import first_steps, plain

pytestmark = pytest.mark.filterwarnings('error')

FROM_PANDAS = pathlib.Path(__file__).with_name('from_pandas')
TABLE = 'episode,obs,action,reward\n0,1,0,0\n0,2,1,1\n'
EXPECTED = [([1, 2], [0, 1], [0, 1], False)]


@pytest.mark.parametrize(
    'name',
    [
        *(f'steps.{suffix}' for suffix in ('csv.bz2', 'csv.xz', 'csv.zip', 'feather', 'xlsx')),
        *(f'{orient}.json' for orient in ('columns', 'index', 'records', 'split', 'table')),
        'merged.xlsx',
    ],
)
def test_what_pandas_writes(name):
    assert plain(FROM_PANDAS / name) == [
        ([[t + 0.125, -t] for t in steps], [(2, 0, 1)[t % 3] for t in steps], [t / 2 for t in steps], ended)
        for steps, ended in [(range(7), True), (range(7, 12), False)]
    ]


def test_a_formula_that_pandas_wrote_is_not_taken_for_zero():
    with pytest.raises(DataError, match=r"Sheet1, row 2, column 'reward': '=1\+1' .* spreadsheet program"):
        plain(FROM_PANDAS / 'uncalculated.xlsx')


@pytest.mark.parametrize('writer', [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files_of_several_batches_keep_their_dtypes(tmp_path, writer):
    observations = pa.array([[1, 2], [3, 4]], pa.list_(pa.float32()))
    table = pa.table({'episode': [0, 0], 'obs': observations, 'action': [0, 1], 'reward': [0, 1]})
    with writer(tmp_path / 'steps', table.schema) as file:
        file.write_table(table, max_chunksize=1)
    steps = first_steps(tmp_path / 'steps')
    assert (steps.observation.tolist(), steps.observation.dtype) == ([[1, 2], [3, 4]], 'float32')


def test_r_writes_row_names_and_letters_for_flags(save):
    path = save('"obs" "action" "reward" "done"\n"1" 1 0 0 F\n"2" 2 1 1 T\n"3" 3 0 2 n\n')
    assert plain(path) == [([1, 2], [0, 1], [0, 1], True), ([3], [0], [2], False)]


def test_letters_are_flags_only_in_a_column_of_flags(save):
    with pytest.raises(DataError, match="column 'obs': 'N' is not a number"):
        plain(save('episode,obs,action,reward\n0,N,0,0\n0,T,1,1\n'))
    assert first_steps(save('episode,obs,action,reward,grade\n0,1,0,0,F\n')).agent_info == {}


@pytest.mark.parametrize('note', ['#3 retry', '// again', '#', '#N/A', '#3'])
def test_a_whole_row_is_no_comment(save, note):
    rows = f'ok,0,1,0,0\n# seed 3, 5 runs\n{note},0,2,1,1\n# a, b, c, d, e\n'
    assert plain(save('note,episode,obs,action,reward\n' + rows)) == EXPECTED


def test_episode_ids_may_start_with_a_hash(save):
    assert plain(save(TABLE.replace('\n0', '\n#1'))) == EXPECTED


@pytest.mark.parametrize('mark', ['#', '# ', '//'])
def test_a_row_that_is_commented_out_is_left_out_aloud(tmp_path, mark):
    (tmp_path / 'steps').write_text(TABLE + f'{mark}7,3,0,0\n')
    with pytest.warns(match='line 4: a row that is marked as a comment is left out') as caught:
        assert plain(tmp_path / 'steps') == EXPECTED
    assert len(caught) == 1


def test_an_error_of_a_spreadsheet_is_no_comment(save):
    with pytest.raises(DataError, match="line 3, column 'obs': '#REF!' is not a number"):
        plain(save('obs,action,reward,done\n1,0,0,0\n#REF!,0,0,1\n'))


@pytest.mark.parametrize('kind', ['csv', 'json', 'parquet'])
def test_too_many_columns_are_refused(save, monkeypatch, kind):
    monkeypatch.setattr(limits, 'MAX_COLUMNS', 3)
    record = {'episode': 0, 'obs': 1, 'action': 0, 'reward': 0}
    with pytest.raises(DataError, match='steps.*4 columns, but the limit is 3'):
        plain(save({'csv': TABLE, 'json': str(record).replace("'", '"'), 'parquet': [record]}[kind]))


def test_a_stream_that_unpacks_beyond_the_limit_is_refused(tmp_path):
    row = b'0,1,0,0,' + b'x' * (1 << 20) + b'\n'
    (tmp_path / 'steps').write_bytes(
        bz2.compress(b'episode,obs,action,reward,note\n') + bz2.compress(row) * 900
    )
    with pytest.raises(DataError, match='steps.* more than the limit of 500 times its size'):
        plain(tmp_path / 'steps')


@pytest.mark.parametrize('module', [gzip, bz2, lzma])
def test_compressed_json_lines(save, module):
    lines = [f'{{"episode": 0, "obs": {t + 1}, "action": {t}, "reward": {t}}}\n' for t in range(2)]
    assert plain(save(module.compress(''.join(lines).encode()))) == EXPECTED


def test_small_files_are_parsed_once(tmp_path, monkeypatch):
    for index in range(3):
        (tmp_path / f'{index}.csv').write_text(TABLE.replace('\n0', f'\n{index}'))
    opened, chunks = [], file_kinds.chunks
    monkeypatch.setattr(
        file_kinds, 'chunks', lambda table, *rest: opened.append(table) or chunks(table, *rest)
    )
    assert (plain(tmp_path), len(opened)) == (EXPECTED * 3, 3)


@pytest.mark.parametrize('codec', ['lz4', 'zstd'])
@pytest.mark.parametrize('new', [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize('is_dictionary', [False, True])
def test_a_compressed_batch_is_measured_before_it_is_unpacked(
    tmp_path, monkeypatch, codec, new, is_dictionary
):
    note = pa.array(['x' * 1_000_000])
    steps = {'episode': [0], 'obs': [1], 'action': [0], 'reward': [2]}
    table = pa.table(steps | {'note': note.dictionary_encode() if is_dictionary else note})
    with new(tmp_path / 'steps', table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
        writer.write(table)
    assert plain(tmp_path / 'steps') == [([1], [0], [2], False)]
    monkeypatch.setattr(limits, 'MAX_DECOMPRESSED_BYTES', 500_000)
    with pytest.raises(DataError, match='A batch would take 1,000,0'):
        open_dataset(tmp_path / 'steps')  # Which reads no batch.


@pytest.mark.parametrize('kind', [pa.timestamp('ns', 'UTC'), pa.duration('ns'), pa.time64('ns')])
def test_times_may_have_nanoseconds(tmp_path, kind):
    times = pa.array([5_000_000_001, 2_000_000_003], kind)
    steps = {'episode': [0, 0], 'obs': [1, 2], 'action': [0, 1], 'reward': [3, 4]}
    pq.write_table(pa.table(steps | {'time': times, 'logged': times}), tmp_path / 'steps')
    with pytest.warns(match='sorted by time'):
        assert plain(tmp_path / 'steps') == [([2, 1], [1, 0], [4, 3], False)]


@pytest.mark.parametrize(
    'rows',
    [
        '{0}.0,1e-3,-7,2,0.125,False,+5,99999999999999999999\n{0},1.250,0,1,-3,TRUE,6,1\n',
        '{0},0.001,-7,2,1,0,"[1, 2]","[1e-05, 2.500]"\n{0},1.25,0,1,-3,1,"[3, -4]","[1, 2]"\n',
        '{0};0,001;-7;2;1,234;0;"a ""b"";";[1, 2]\n{0};1,250;0;1;-3;1;;[3, 4]\n',
    ],
)
def test_a_few_rows_give_what_many_do(tmp_path, rows):
    header = 'episode,obs_0,obs_1,action,reward,done,count,big\n'.replace(',', ';' if ';' in rows else ',')
    (tmp_path / 'few').write_text(header + rows.format(0))
    (tmp_path / 'many').write_text(header + ''.join(map(rows.format, range(2000))))
    few, many = (next(iter(open_dataset(tmp_path / name))) for name in ('few', 'many'))
    assert few.observations().tolist() == [[0.001, -7], [1.25, 0]]
    assert repr(few.transition_batch) == repr(many.transition_batch)


@pytest.mark.parametrize(('cell', 'values'), [('5.678', [1.234, 5.678]), ('5.678.900', [1234, 5678900])])
def test_a_small_file_shows_what_its_points_mean(save, cell, values):
    assert plain(save(f'episode,obs,action,reward\n0,1.234,0,1\n0,{cell},1,1\n'))[0][0] == values
