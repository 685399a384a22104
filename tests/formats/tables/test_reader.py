import csv
import gzip
import io
import json
import random
import tracemalloc
import warnings

import gin
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.tables import file_kinds
from tests.formats.tables.helpers import first_steps, plain

pytestmark = pytest.mark.filterwarnings('error')

CLEAN = """\
episode,obs_0,obs_1,action,reward,terminated,truncated
0,0.5,-1.25,1,0.25,0,0
0,1.5,2000.5,0,1,1,0
1,2.5,3,2,-2.5,0,0
1,3.5,4,1,3,0,1
"""
EXPECTED = [
    ([[0.5, -1.25], [1.5, 2000.5]], [1, 0], [0.25, 1], True),
    ([[2.5, 3], [3.5, 4]], [2, 1], [-2.5, 3], False),
]
HEADER, *LINES = CLEAN.splitlines(keepends=True)
RECORDS = [
    {name: json.loads(cell) for name, cell in row.items()} for row in csv.DictReader(io.StringIO(CLEAN))
]
JSON_LINES = ''.join(json.dumps(record) + '\n' for record in RECORDS)


def each_line(function):
    return ''.join(function(index, line) + '\n' for index, line in enumerate(CLEAN.splitlines()))


SEMICOLONS = CLEAN.replace(',', ';').replace('.', ',')
DIALECTS = {
    'clean': CLEAN,
    'tabs': CLEAN.replace(',', '\t'),
    'savetxt': '# ' + CLEAN.replace(',', ' '),
    'semicolons and points': CLEAN.replace(',', ';'),
    'decimal commas': 'sep=;\n' + SEMICOLONS,
    'thousands points': SEMICOLONS.replace('2000,5', '2.000,5'),
    'thousands spaces': SEMICOLONS.replace('2000,5', '2\u202f000,5'),
    'thousands commas': CLEAN.replace('2000.5', '"2,000.5"'),
    'quoted decimal commas': each_line(
        lambda _, line: '"' + line.replace(',', '","').replace('.', ',') + '"'
    ),
    'BOM and CRLF': '\ufeff' + CLEAN.replace('\n', '\r\n'),
    'CR': CLEAN.replace('\n', '\r'),
    'UTF-16': CLEAN.encode('utf-16'),
    'Windows': each_line(lambda i, line: line + (',café' if i else ',Größe')).encode('cp1252'),
    'gzip': gzip.compress(CLEAN.encode()),
    'words': CLEAN.replace(',0,0\n', ',FALSE,no\n')
    .replace(',1,0\n', ',Yes,\n')
    .replace(',0,1\n', ',,WAHR\n'),
    'header spelling': ' Episode ID ,Obs[0],Obs 1,ACTION,Rewards,isTerminal,Time-out\n' + ''.join(LINES),
    'title': 'Observation, action, reward log\nExported,3 May\n\n' + CLEAN,
    'padded title': 'Run 7,,,,,,\n,,,,,,\n' + CLEAN,
    'blank rows': HEADER + '\n'.join(LINES) + '  \n,,,,,,\n# the end\n',
    'no last newline': CLEAN.rstrip(),
    'index': each_line(lambda i, line: f'{i - 1 if i else ""},{line}'),
    'index saved twice': each_line(lambda i, line: (f'{i},{i},' if i else ',Unnamed: 0,') + line),
    'spaces': CLEAN.replace(',', ' , '),
    'trailing separators': CLEAN.replace('\n', ',,\n'),
    'reversed columns': each_line(lambda _, line: ','.join(line.split(',')[::-1])),
    'whole floats': each_line(
        lambda i, line: ','.join(str(float(c)) for c in line.split(',')) if i else line
    ),
    'typographic minus': CLEAN.replace('-', '−'),
    'notes': each_line(lambda i, line: line + (',"two\nlines, ""quoted""\0"' if i else ',note')),
    'joined files': HEADER + ''.join(LINES[:2]) + '\ufeff' + HEADER + ''.join(LINES[2:]),
    'interleaved': HEADER + ''.join(LINES[i] for i in (0, 2, 1, 3)),
    'shuffled': 'step,' + HEADER + ''.join(f'{i % 2},{LINES[i]}' for i in (3, 1, 0, 2)),
    'flags alone': each_line(lambda _, line: line.partition(',')[2]),
    'named features': CLEAN.replace('obs_0,obs_1', 'obs_x,obs_angle'),
    'JSON Lines': JSON_LINES,
    'JSON Lines, untidy': '// log\n' + JSON_LINES.replace('}\n', '}\r\n\r\n').replace(': 1,', ': "1",'),
    'JSON Lines, sparse flags': JSON_LINES.replace(', "terminated": 0', '').replace(', "truncated": 0', ''),
    'JSON array': json.dumps(RECORDS),
    'JSON array, indented': json.dumps(RECORDS, indent=2),
    'Parquet': RECORDS,
}


@pytest.mark.parametrize('dialect', DIALECTS)
def test_a_table_as_people_save_it_gives_the_same_episodes(save, dialect):
    path = save(DIALECTS[dialect])
    assert plain(path) == EXPECTED
    steps = first_steps(path)
    assert (steps.action.dtype, steps.agent_info) == (np.int64, {})


@hypothesis.given(
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    width=st.integers(1, 12),
    kind=st.sampled_from([',', ';', '\t', 'json', 'parquet']),
    in_one_cell=st.booleans(),
    block=st.sampled_from([10, 300, 1 << 20]),
    seed=st.integers(0, 1000),
)
def test_round_trips(tmp_path_factory, lengths, width, kind, in_one_cell, block, seed):
    rng, records, expected = np.random.default_rng(seed), [], []
    for index, length in enumerate(lengths):
        seen = (rng.normal(size=(length + 1, width)) * 10.0 ** rng.integers(-8, 8)).tolist()
        actions, rewards = rng.normal(size=(length, 2)).tolist(), rng.normal(size=length).tolist()
        expected.append((seen, actions, rewards, index % 2 == 0))
        for t in range(length):
            record = {
                'episode': f'run{9 - index}',
                'reward': rewards[t],
                'done': t == length - 1 and index % 2 == 0,
            }
            for name, vector in {
                'observation': seen[t],
                'next_observation': seen[t + 1],
                'action': actions[t],
            }.items():
                record |= {name: vector} if in_one_cell else {f'{name}_{i}': x for i, x in enumerate(vector)}
            records.append(dict(sorted(record.items())))
    path = tmp_path_factory.mktemp('tables') / 'steps'
    if kind == 'parquet':
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=3)
    elif kind == 'json':
        path.write_text(''.join(json.dumps(record) + '\n' for record in records))
    else:
        with path.open('w', newline='') as file:
            rows = [
                [str(x).replace('.', ',') if kind == ';' and isinstance(x, float) else x for x in r.values()]
                for r in records
            ]
            csv.writer(file, delimiter=kind).writerows([records[0], *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_kinds, 'BLOCK_CHARACTERS', block)
        assert plain(path) == expected


def test_dtypes_are_those_of_the_whole_column(save):
    path = save('obs,action,reward,done,count,value\n' + '1,2,0,1,3,4\n' * 20 + '1,2.5,0,1,3,\n')
    steps = first_steps(path)
    assert (steps.observation.dtype, steps.action.dtype) == (np.int64, np.float64)
    assert (steps.agent_info['count'].dtype, steps.agent_info['value'].dtype) == (np.int64, np.float64)
    assert np.isnan([*read_episodes(path)][-1].transition_batch.agent_info['value'][0])
    assert first_steps(save(CLEAN), discrete_actions=False).action.dtype == np.float64


@pytest.mark.parametrize('closing', ['0,7,,,,0.75\n', '0,7,nan,nan,0,0.75\n'])
def test_a_closing_row_holds_the_final_observation(save, closing):
    path = save(
        'episode,obs,action,reward,truncated,value\n0,6,1.0,0.5,1,0.25\n' + closing + '1,8,0.0,2,0,1\n'
    )
    assert plain(path) == [([6, 7], [1], [0.5], False), ([8], [0], [2], False)]
    episode = next(read_episodes(path))
    assert (episode.transition_batch.action.dtype, episode.final_agent_info) == (np.int64, {'value': 0.75})


def test_a_blank_last_next_observation_is_not_invented(save):
    (episode,) = read_episodes(save('obs,next_obs,action,reward,done\n1,2,0,0,0\n2,,0,0,1\n'))
    assert (episode.observations().tolist(), episode.has_final_observation) == ([1, 2], False)


def test_offsets(save):
    path = save('obs,action,reward,done\n1,,,0\n2,5,0.5,0\n3,6,1.5,1\n')
    assert plain(path, action_offset=1, reward_offset=1) == [([1, 2, 3], [5, 6], [0.5, 1.5], True)]
    with pytest.raises(DataError, match='line 2: there is no action.*action_offset=1'):
        plain(path)
    with pytest.raises(DataError, match='line 3: there is the reward 0.5 but no action.*reward_offset=1'):
        plain(save('obs,action,reward,done\n1,5,0,0\n2,,0.5,1\n'))


@pytest.mark.parametrize('kind', ['json', 'parquet'])
def test_nested_observations_agent_info_and_solved(save, kind):
    records = [
        {
            'obs': {'grid': [[t, 1], [2, 3]], 'arm': {'q': t / 2}},
            'action': t,
            'reward': 0,
            'terminated': False,
            'done': t == 1,
            'success': t == 1,
            'action_histogram': [t, 0.5],
            'info': {'value': t + 0.5, 'name': 'x'},
        }
        for t in range(2)
    ]
    (episode,) = read_episodes(
        save(records if kind == 'parquet' else '\n'.join(map(json.dumps, records)) + '\n')
    )
    steps = episode.transition_batch
    assert steps.observation['grid'].tolist() == [[[0, 1], [2, 3]], [[1, 1], [2, 3]]]
    assert steps.observation['arm']['q'].tolist() == [0, 0.5]
    info = {key: rows.tolist() for key, rows in steps.agent_info.items()}
    assert info == {'action_histogram': [[0, 0.5], [1, 0.5]], 'value': [0.5, 1.5]}
    assert (episode.solved, episode.truncated) == (True, True)


def test_columns_can_be_mapped_from_gin(save):
    path = save('Run,x,y,q_10,q_9,Move,Score\n4,1,2,3,4,5,6\n')
    gin.parse_config(
        "open_dataset.columns = {'episode': 'run', 'observation': {'at': ['y', 'x'], 'q': 'q_*'}, "
        "'action': 'move', 'reward': 'Score'}"
    )
    steps = first_steps(path)
    assert {key: rows.tolist() for key, rows in steps.observation.items()} == {'at': [[2, 1]], 'q': [[4, 3]]}
    assert (steps.action.tolist(), steps.reward.tolist()) == ([5], [6])


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'columns': {'rewrad': 'x'}}, "Did you mean 'reward'"),
        ({'columns': {'reward': 'rewad'}}, "names 'rewad', which is not there. Did you mean 'reward'"),
        ({'columns': {'reward': ['obs_0', 'obs_1']}}, 'must be one name'),
        ({'columns': ['reward']}, 'must be a dict'),
        ({'decimal': ';'}, 'decimal must be one of'),
    ],
)
def test_bad_options_are_named(save, options, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(save(CLEAN), **options)


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (
            'Title\n\n' + CLEAN.replace('\n1,2.5,3', '\n\n1,2.5,abc'),
            "line 7, column 'obs_1': 'abc' is not a number.* a 0/1 column for each word",
        ),
        (
            CLEAN.replace('2.5,3,', '2.5,,'),
            "line 4, column 'obs_1': the empty cell needs a value. Fill the gap",
        ),
        ('Intervention,action,reward\n1,2,3\n', 'nothing is named as the observation. The names'),
        (CLEAN.replace('\n1,3.5', '\n,3.5'), "line 5, column 'episode': the empty cell"),
        (CLEAN.replace('3,0,1', '3,0,2'), "line 5, column 'truncated': '2' is not a flag"),
        (CLEAN.replace('2,-2.5', '2,'), 'line 4: there is no reward'),
        (CLEAN.replace('2.5,3,', '2,5,3,'), 'line 4: it has 8 cells, but the header has 7'),
        (CLEAN.replace('2.5,3,', '2.5,'), "line 4: the row ends before the column 'truncated'"),
        (CLEAN.replace('2.5,3,', '"2.5,3,'), 'line 4: its quotes do not pair up'),
        (SEMICOLONS.replace('3,5', '3.5'), "line 5, column 'obs_0': '3.5' needs a decimal point"),
        (CLEAN.replace('obs_1', 'obs_2'), "there is 'obs_2' but no number 1"),
        (CLEAN.replace('truncated', 'reward'), 'could be the reward'),
        (CLEAN.replace('reward', 'score'), "nothing is named as the reward.*'score'"),
        (CLEAN + ''.join(LINES), 'line 3: a flag ends the episode here, but it goes on in .*line 6'),
        (HEADER, 'no whole row'),
        (''.join(LINES), 'has no header'),
        ('obs,action,reward\n1,2,3\n', 'nothing shows where episodes end'),
        ('episode,obs,action,reward\n0,1,2,3\n1,1,2,3\n0,1,2,3\n', 'an episode id comes back'),
        ('obs,action,reward,done\n"[1, 2]",0,0,0\n"[1]",0,0,1\n', "line 3, column 'obs': '.1.' .* shape"),
        ('obs,action,reward,done\n[1 2 ... 9],0,0,1\n', 'has numbers left out'),
        (JSON_LINES.replace('2.5,', '2.5'), 'line 3: .* is not a JSON object'),
        (JSON_LINES.replace('3.5', '"high"'), "line 4, column 'obs_0': 'high' is not a number"),
        (JSON_LINES + '{"a": ' + '[' * 5000 + ']' * 5000 + '}\n', 'line 5: .* nested beyond'),
        ('{"obs": [1, 2], "action": [1, 2], "reward": [1, 2], "done": 0}\n', 'one row per step'),
        ([*RECORDS[:3], {**RECORDS[3], 'obs_1': None}], "row 3, column 'obs_1': the empty cell"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_reported_with_its_place(save, content, message):
    with pytest.raises(DataError, match=f'steps.*{message}'):
        plain(save(content))


def test_one_file_for_each_episode_can_be_confirmed(tmp_path):
    for day in 1, 2:
        (tmp_path / f'{day}.csv').write_text(f'obs,action,reward,Foam,Flow (ml),OD600\n{day},0,0,no,2,3\n')
    with pytest.warns(match="add 'episode': None to columns"):
        list(open_dataset(tmp_path))
    with warnings.catch_warnings(action='error'):
        first, _ = open_dataset(tmp_path, columns={'episode': None})
    assert first.transition_batch.agent_info.keys() == {'foam', 'flow_ml', 'od_600'}


def test_an_extra_column_with_a_stray_word_is_left_out_aloud(save):
    with pytest.warns(match="line 3, column 'value': 'oops' is not a number. The column is left out"):
        assert first_steps(save('obs,action,reward,done,value\n1,0,0,0,0.5\n2,0,0,1,oops\n')).agent_info == {}


@pytest.mark.parametrize(
    'content',
    [CLEAN[:-8], JSON_LINES[:-20], gzip.compress(CLEAN.encode(), 0, mtime=0)[:-12]],
    ids=['csv', 'json', 'gzip'],
)
def test_a_killed_recording_gives_its_whole_episodes(save, content):
    with pytest.warns(match='line [45]: the file is cut off'):
        assert plain(save(content)) == EXPECTED[:1]


def test_an_episode_may_run_on_into_the_next_file(save, tmp_path):
    save(RECORDS[:3], 'part-9')
    save(RECORDS[3:], 'part-10')
    save('epoch,loss,time\n1,0.5,3\n2,0.4,6\n', 'progress')
    with pytest.warns(match='progress is left out'):
        assert plain(tmp_path) == EXPECTED


def test_files_of_one_episode_each_stay_apart_and_agree(save, tmp_path):
    save('episode,obs_x,obs_y,action,reward\n0,1,2,0,0\n', 'a')
    save('episode,obs_y,obs_x,action,reward\n0,4.5,3,0,0\n', 'b')
    assert [each[0] for each in plain(tmp_path)] == [[[1, 2]], [[3, 4.5]]]
    assert first_steps(tmp_path).observation.dtype == np.float64


def test_ten_times_the_data_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(file_kinds, 'BLOCK_CHARACTERS', 1 << 15)
    peaks = []
    for count in (10, 10_000, 100_000):
        lines = (f'{i // 200},{i}.5,1,0.5\n' for i in range(count))
        (tmp_path / 'a.csv').write_text('episode,obs,action,reward\n' + ''.join(lines))
        tracemalloc.start()
        held = [pa.total_allocated_bytes() for _ in read_episodes(tmp_path / 'a.csv')]
        peaks.append(tracemalloc.get_traced_memory()[1] + max(held))
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize('dialect', ['notes', 'decimal commas', 'UTF-16', 'gzip', 'JSON Lines', 'Parquet'])
def test_damage_gives_episodes_or_a_message(save, dialect):
    original, rng = save(DIALECTS[dialect]).read_bytes(), random.Random(0)
    for _ in range(40):
        content = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content))
            content[start : start + rng.choice([0, 1, 1, 9])] = rng.choice(
                [rng.randbytes(1), b'', b'"', b'\n', b',', b'[']
            )
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            try:
                assert all(map(len, read_episodes(save(bytes(content)))))
            except DataError as error:
                assert 'steps' in str(error)
