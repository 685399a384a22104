import base64
import collections
import json
import os
import pickle
import shutil

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits, pickles
from episodic_trainer.formats.read import read_episodes
from episodic_trainer.formats.rllib import column_codecs, joiner


def pack(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value))).decode()


def batch(episode, start, stop, *, ends=False, **columns):
    """Steps `start` to `stop` of an episode in which every value tells its step."""
    steps = [100 * episode + t for t in range(start, stop)]
    whole = {
        'eps_id': [2**60 + episode] * len(steps),
        't': list(range(start, stop)),
        'obs': [[step] for step in steps],
        'new_obs': [[step + 1] for step in steps],
        'actions': [step % 2 for step in steps],
        'rewards': [float(step) for step in steps],
        'terminateds': [ends and step == steps[-1] for step in steps],
        'truncateds': [False] * len(steps),
    }
    return {name: column for name, column in (whole | columns).items() if column is not None}


def save_json(path, *batches):
    path.write_text(''.join(json.dumps({'type': 'SampleBatch', **each}) + '\n' for each in batches))
    return path


def save_run(folder, number, *parts):
    run = folder / f'run-000001-{number:05}'
    run.mkdir()
    for index, columns in enumerate(parts):
        pq.write_table(pa.table(columns).drop_columns('t'), run / f'0_{index:06}-0.parquet')


def rewards(path, **options):
    return [episode.transition_batch.reward.tolist() for episode in read_episodes(path, **options)]


def test_policy_outputs_arrive_in_agent_info(samples):
    (file,) = (samples / 'rllib_json_plain' / 'data').iterdir()
    first = json.loads(file.read_text().splitlines()[0])['policy_batches']['default_policy']
    episode = next(read_episodes(file))
    agent_info = episode.transition_batch.agent_info
    assert agent_info['action_logp'].tolist() == first['action_logp'][:18]
    assert not {'t', 'eps_id', 'prev_actions', 'infos'} & agent_info.keys()
    assert (episode.action_space_size, episode.info['eps_id']) == (2, first['eps_id'][0])
    assert episode.transition_batch.observation.dtype == np.float32


def test_pieces_are_joined_by_id_and_ordered_by_time(tmp_path):
    pieces = batch(1, 2, 3, ends=True), batch(2, 0, 1), batch(1, 0, 2), batch(2, 1, 2)
    episodes = list(read_episodes(save_json(tmp_path / 'a.json', *pieces)))
    assert [e.observations().ravel().tolist() for e in episodes] == [[100, 101, 102, 103], [200, 201, 202]]
    assert [e.terminated for e in episodes] == [True, False]


def test_an_episode_is_yielded_before_later_lines_are_read(tmp_path):
    path = save_json(
        tmp_path / 'a.json', batch(1, 0, 1), batch(2, 0, 1, ends=True), batch(3, 0, 2, actions=[0])
    )
    episodes = read_episodes(path)
    assert next(episodes).return_ == 200
    with pytest.raises(DataError, match="a.json, line 3: It has 2 rewards, but the column 'actions'"):
        next(episodes)


def test_unfinished_episodes_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(joiner, 'MAX_OPEN_EPISODES', 1)
    path = save_json(tmp_path / 'a.json', batch(1, 0, 1), batch(2, 0, 1), batch(3, 0, 1, ends=True))
    assert rewards(path) == [[100], [300], [200]]


@pytest.mark.parametrize('columns', [{}, {'t': None}])
def test_missing_steps_never_become_a_transition(tmp_path, columns):
    path = save_json(tmp_path / 'a.json', batch(1, 0, 2, **columns), batch(1, 5, 6, ends=True, **columns))
    with pytest.warns(UserWarning, match='steps are missing from 1 episodes'):
        episodes = list(read_episodes(path))
    assert [e.observations().ravel().tolist() for e in episodes] == [[100, 101, 102], [105, 106]]
    assert [e.terminated for e in episodes] == [False, True]


def test_recordings_that_use_the_same_ids_stay_apart(tmp_path):
    save_json(tmp_path / 'a.json', batch(1, 0, 1, ends=True, eps_id=[0]), batch(2, 0, 1, eps_id=[1]))
    save_json(
        tmp_path / 'b.json', batch(3, 0, 1, ends=True, eps_id=[0]), batch(4, 0, 1, ends=True, eps_id=[1])
    )
    assert rewards(tmp_path) == [[100], [300], [200], [400]]


def test_each_agent_has_its_own_episode(tmp_path):
    red = batch(1, 0, 2, ends=True, eps_id=[5, 5], agent_index=[0, 0])
    other_red = batch(2, 0, 2, ends=True, eps_id=[5, 5], agent_index=[1, 1])
    reds = {
        name: [row for pair in zip(red[name], other_red[name], strict=True) for row in pair] for name in red
    }
    batches = {'red': reds, 'blue': batch(3, 0, 1, ends=True, eps_id=[5], agent_index=[2])}
    path = save_json(tmp_path / 'a.json', {'type': 'MultiAgentBatch', 'policy_batches': batches})
    assert rewards(path) == [[100, 101], [200, 201], [300]]
    (blue,) = read_episodes(path, module_id='blue')
    assert blue.info == {'eps_id': 5, 'agent_index': 2, 'module_id': 'blue'}


def test_the_single_flag_of_older_releases(tmp_path):
    old = {'terminateds': None, 'truncateds': None, 'eps_id': None, 't': None, 'dones': [True, False, True]}
    path = save_json(
        tmp_path / 'a.json', batch(1, 0, 3, infos=[{}, {}, {'TimeLimit.truncated': True}], **old)
    )
    assert [(len(e), e.terminated) for e in read_episodes(path)] == [(1, True), (2, False)]


def test_nested_observations(tmp_path):
    def nested(start):
        return collections.OrderedDict(a=np.arange(start, start + 2), b=(np.eye(3)[start : start + 2],))

    save_json(tmp_path / 'a.json', batch(0, 0, 2, ends=True, obs=pack(nested(0)), new_obs=pack(nested(1))))
    rows = [{'a': step, 'b': [[0.5, step]]} for step in range(3)]
    save_run(tmp_path, 1, batch(0, 0, 2, ends=True, obs=rows[:2], new_obs=rows[1:]))
    packed, struct = (episode.observations() for episode in read_episodes(tmp_path))
    assert packed['a'].tolist() == struct['a'].tolist() == [0, 1, 2]
    np.testing.assert_array_equal(packed['b'][0], np.eye(3))
    assert struct['b'].tolist() == [[[0.5, 0]], [[0.5, 1]], [[0.5, 2]]]


def test_rows_that_ray_data_wrote_as_json(tmp_path):
    columns = batch(1, 0, 3, ends=True, t=None)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    (tmp_path / 'a.json').write_text('\n'.join(map(json.dumps, rows)))
    assert rewards(tmp_path) == [[100, 101, 102]]


@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16'])
def test_json_reformatted_in_an_editor(tmp_path, encoding):
    batches = [{**batch(1, start, start + 1), 'type': 'SampleBatch'} for start in range(2)]
    (tmp_path / 'a.json').write_text(json.dumps(batches, indent=1), encoding, newline='\r\n')
    assert rewards(tmp_path) == [[100, 101]]


def test_a_killed_recording_yields_its_whole_lines(tmp_path):
    path = save_json(tmp_path / 'a.json', batch(1, 0, 2, ends=True), batch(2, 0, 2, ends=True))
    path.write_text(path.read_text()[:-20])
    with pytest.warns(UserWarning, match='cut off in line 2'):
        assert rewards(path) == [[100, 101]]
    path.write_text(path.read_text() + '\n{}\n')
    with pytest.raises(DataError, match='a.json: Line 2 is not valid JSON'):
        rewards(path)


def test_repeated_writes_count_once_however_they_are_split(tmp_path):
    save_run(tmp_path, 1, batch(1, 0, 2))
    save_run(tmp_path, 2, batch(1, 0, 1), batch(1, 1, 4))
    save_run(tmp_path, 3, batch(1, 0, 3), batch(1, 3, 4))
    assert rewards(tmp_path) == [[100, 101, 102, 103]]


def test_the_last_write_may_repeat_the_only_other(copy_sample, samples):
    folder = copy_sample('rllib_parquet_repeated') / 'drift'
    for number in (1, 2):
        shutil.rmtree(folder / f'run-000001-0000{number}')
    shutil.copytree(folder / 'run-000001-00003', folder / 'run-000001-00004')
    assert rewards(folder) == rewards(samples / 'rllib_parquet_repeated')


def test_a_stuck_agent_is_no_repeat(tmp_path):
    for number in (1, 2, 3):
        stuck = {'obs': [7, 7], 'new_obs': [7, 7], 'actions': [0, 0], 'rewards': [1.0, 1.0]}
        save_run(tmp_path, number, batch(1, 0, 2, ends=number == 3, **stuck))
    assert rewards(tmp_path) == [[1] * 6]


def test_chunks_skip_their_lookback(tmp_path):
    def chunk(start, stop, lookback):
        def buffer(values):
            return {'data': values, 'lookback': lookback, 'finalized': False}

        steps = list(range(start - lookback, stop))
        state = {
            'id_': 'a',
            'observations': buffer([{'x': step, 'y': (step, 0.5)} for step in [*steps, stop]]),
            'actions': buffer(steps),
            'rewards': buffer(steps),
            'extra_model_outputs': {'vf_preds': buffer([-step for step in steps])},
            't_started': start,
            'is_terminated': stop == 4,
            'is_truncated': False,
        }
        return msgpack.packb(state)

    pq.write_table(pa.table({'item': [chunk(0, 2, 0), chunk(2, 4, 2)]}), tmp_path / 'a.parquet')
    (episode,) = read_episodes(tmp_path)
    assert episode.observations()['y'][0].tolist() == [0, 1, 2, 3, 4]
    assert episode.transition_batch.agent_info['vf_preds'].tolist() == [0, -1, -2, -3]
    assert episode.terminated


@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.boolean_dtypes(), arrays.array_shapes(max_dims=4, max_side=3)
    ),
    st.sampled_from([3, 4, 5]),
    st.data(),
)
def test_pickled_arrays_come_back_whole_or_by_row(array, protocol, data):
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    np.testing.assert_array_equal(pickles.load_arrays(pickle.dumps({'a': [array]}, protocol))['a'][0], array)
    rows = [pickle.dumps(row, protocol) for row in array]
    np.testing.assert_array_equal(column_codecs.decode_column(rows, 'obs'), array)


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'sprung'),)

    for value, cause in [
        (Trap(), 'mkdir'),
        (np.array([None, 1]), 'O8'),
        (np.zeros(2, 'i4,i4'), 'V8'),
        ({1}, 'SET'),
    ]:
        with pytest.raises(DataError, match=f'line 1: .*{cause}'):
            rewards(save_json(tmp_path / 'a.json', batch(1, 0, 2, obs=pack(value))))
    assert not (tmp_path / 'sprung').exists()


def test_small_pickles_cannot_stand_for_vast_values(monkeypatch):
    doubled, loop = 0, []
    for _ in range(30):
        doubled = (doubled, doubled)
    loop.append(loop)
    monkeypatch.setattr(limits, 'MAX_DECOMPRESSED_BYTES', 1000)
    for value in (doubled, loop, np.zeros(1000)):
        with pytest.raises(DataError, match='limit'):
            column_codecs.decode_column(pack(value), 'obs')
