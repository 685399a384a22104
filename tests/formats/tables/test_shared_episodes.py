import json
import random

import pytest

from episodic_trainer.core.errors import DataError
from tests.formats.tables.helpers import plain

pytestmark = pytest.mark.filterwarnings('error')


def vector_log(lengths=(5, 2, 7, 3, 4)):
    """Returns the rows of episodes that take turns, and the episodes. Each observation tells its place."""
    rows = [
        {'episode': i, 'step': t, 'is_first': t == 0, 'obs': 10 * i + t, 'action': t, 'reward': i}
        | {'terminated': t == length - 1 and i != 2}
        for t in range(max(lengths))
        for i, length in enumerate(lengths)
        if t < length
    ]
    return rows, [
        ([10 * i + t for t in range(n)], list(range(n)), [i] * n, i != 2) for i, n in enumerate(lengths)
    ]


def save_parts(save, rows, size, without=(), name='part'):
    lines = [json.dumps({key: x for key, x in row.items() if key not in without}) + '\n' for row in rows]
    for start in range(0, len(rows), size):
        save(''.join(lines[start : start + size]), f'{name}-{start}')


@pytest.mark.parametrize('size', [1, 3, 7, 11])
@pytest.mark.parametrize('without', ['is_first', 'step'])
def test_episodes_may_interleave_across_files(save, tmp_path, without, size):
    rows, expected = vector_log()
    save_parts(save, rows, size, [without], 'a')
    save_parts(save, rows, size, [without], 'b')  # Another recording, with the same ids.
    assert plain(tmp_path) == 2 * expected


def test_rows_may_be_shuffled_across_files(save, tmp_path):
    rows, expected = vector_log()
    save_parts(save, random.Random(0).sample(rows, len(rows)), 4, ['is_first'])
    assert plain(tmp_path) == expected


def test_parts_that_cannot_be_shown_to_be_one_episode_get_a_warning(save, tmp_path):
    save_parts(save, vector_log(lengths=(3, 3))[0], 4, ['step', 'is_first'])
    with pytest.warns(match='part-0: episode 0 has not ended, and its id comes back.*add a step column'):
        assert [each[0] for each in plain(tmp_path)] == [[0, 1], [10, 11], [2], [12]]


def test_a_lost_file_among_interleaved_ones_gets_a_warning(save, tmp_path):
    save_parts(save, vector_log(lengths=(3, 3))[0], 2, ['is_first'])
    (tmp_path / 'part-2').unlink()
    with pytest.warns(match='episode 0 has not ended'):
        assert [each[0] for each in plain(tmp_path)] == [[0], [10], [2], [12]]


@pytest.mark.parametrize('without', [['is_first'], ['step'], ['step', 'is_first']], ids=' '.join)
def test_files_that_each_count_episodes_from_0_stay_apart(save, tmp_path, without):
    rows, expected = vector_log()
    for name in 'ab':
        save_parts(save, rows, len(rows), without, name)
    assert plain(tmp_path) == 2 * expected


@pytest.mark.parametrize('header', ['env_id,obs,action,reward,done', 'Worker,obs,action,reward,done,episode'])
@pytest.mark.parametrize('env', ['{}', 'env{}'])
def test_environments_that_take_turns_stay_apart(save, header, env):
    rows = [(0, 1, 0, 0), (1, 11, 1, 0), (0, 2, 1, 0), (1, 12, 0, 1), (0, 3, 0, 1), (1, 13, 1, 1)]
    lines = [
        f'{env.format(index)},{seen},0,1,{done}' + f',{episode}' * ('episode' in header)
        for index, seen, done, episode in rows
    ]
    episodes = plain(save('\n'.join([header, *lines, ''])))
    assert [(each[0], each[3]) for each in episodes] == [
        ([1, 2], True),
        ([3], False),
        ([11], True),
        ([12, 13], True),
    ]


def test_features_of_other_names_are_not_merged(save, tmp_path):
    save('obs_x,obs_y,action,reward,done\n1,2,0,0,1\n', 'a')
    save('Observation X,Observation Y,action,reward,done\n3,4,0,0,1\n', 'b')
    assert [each[0] for each in plain(tmp_path)] == [[[1, 2]], [[3, 4]]]
    save('obs_x,obs_z,action,reward,done\n5,6,0,0,1\n', 'c')
    with pytest.raises(DataError, match="c has 'obs_z' in its observation where .*a has 'obs_y'"):
        plain(tmp_path)


def test_a_monitor_log_is_called_by_its_name(save):
    with pytest.raises(DataError, match='a Monitor log.*no steps'):
        plain(save('#{"t_start": 1.5, "env_id": "CartPole-v1"}\nr,l,t\n22.0,22,0.01\n9.0,9,0.02\n'))


def test_turns_under_another_name_are_pointed_out(save):
    path = save('time,actor,obs,action,reward,done\n5,0,1,0,1,0\n5,1,11,0,1,0\n6,0,2,0,1,1\n6,1,12,0,1,1\n')
    with pytest.warns(match="line 3: rows of one time differ in 'actor'"):
        plain(path)
    assert [each[0] for each in plain(path, columns={'env': 'actor'})] == [[1, 2], [11, 12]]


def test_a_measurement_called_env_splits_nothing(save):
    assert len(plain(save('env,obs,action,reward,done\n0.5,1,0,1,0\n0.75,2,0,1,1\n'))) == 1
