import json
import pickle
import shutil

import pytest

import episodic_trainer as et
from tests.formats.arrays.helpers import FLAGS, STEPS, plain, save_hdf5, save_npz

pytestmark = pytest.mark.filterwarnings('error')
ROWS = [{'obs': [t, 0.5], 'action': [-t, 1.5], 'done': t in (1, 2)} for t in range(3)]
EXPECTED = [([[0, 0.5], [1, 0.5]], [[0, 1.5], [-1, 1.5]], [0, 0]), ([[2, 0.5]], [[-2, 1.5]], [0])]
EPISODES = [{'observations': seen, 'actions': acts} for seen, acts, _ in EXPECTED]
TEXTS = {
    'a.csv': 'obs_r,obs_rear,action_0,action_1,done\n0,.5,0,1.5,0\n1,.5,-1,1.5,1\n2,.5,-2,1.5,1\n',
    'steps.jsonl': '\n'.join(map(json.dumps, ROWS)),
    'steps.json': json.dumps(ROWS),
    'episodes.jsonl': '\n'.join(map(json.dumps, EPISODES)),
    'wrapped.json': json.dumps({'obs_size': 2, 'actions': ['x', 'y'], 'episodes': EPISODES}),
    'nested.json': json.dumps([{'steps': ROWS[:2]}, {'steps': ROWS[2:]}]),
}


@pytest.mark.parametrize('name', [*TEXTS, 'a.npz', 'a.h5'])
def test_rewards_are_optional(tmp_path, name):
    if name in TEXTS:
        (tmp_path / name).write_text(TEXTS[name])
    else:
        arrays = {key: [row[key] for row in ROWS] for key in ROWS[0]}
        (save_npz if name == 'a.npz' else save_hdf5)(tmp_path / name, **arrays, timeouts=[0, 0, 0])
    assert plain(tmp_path / name) == EXPECTED
    assert not et.summarize_dataset(et.open_dataset(tmp_path / name))['has_rewards']


@pytest.mark.parametrize('name', ['rewrad', 'Rewad', 'r', 'score', 'forward_reward', 'obs_rewrd'])
def test_a_name_like_a_rewards_must_be_decided_on(tmp_path, name):
    (path := tmp_path / 'a.csv').write_text(f'obs,action,{name},done\n1,0,5,0\n2,1,7,1\n')
    with pytest.raises(et.DataError, match=f"nothing is named as the reward.*'{name}'"):
        plain(path)
    assert plain(path, columns={'reward': name}) == [([1, 2], [0, 1], [5, 7])]


def test_a_column_of_unknown_meaning_is_named(tmp_path):
    (path := tmp_path / 'a.csv').write_text('obs,action,Belohnung,done\n1,0,5,0\n2,1,7,1\n')
    with pytest.warns(UserWarning, match="rewards are 0. If they are in 'Belohnung'"):
        assert plain(path) == [([1, 2], [0, 1], [0, 0])]
    assert plain(path, columns={'reward': None}) == [([1, 2], [0, 1], [0, 0])]


def test_files_with_and_without_rewards_are_not_mixed(tmp_path):
    save_npz(tmp_path / 'a.npz', **STEPS, **FLAGS)
    save_npz(tmp_path / 'b.npz', observations=STEPS['observations'], actions=STEPS['actions'], **FLAGS)
    with pytest.raises(et.DataError, match='Only one of .* has rewards'):
        plain(tmp_path)


def test_datasets_with_and_without_rewards_are_mixed_with_a_warning(tmp_path):
    save_npz(tmp_path / 'a.npz', observations=STEPS['observations'], actions=STEPS['actions'], **FLAGS)
    episode = et.Episode.from_arrays([[0.0], [1.0]], [0], [5.0])
    et.write_episodes([episode], tmp_path / 'minari')
    dataset = et.open_dataset([tmp_path / 'a.npz', tmp_path / 'minari'])
    with pytest.warns(UserWarning, match='a.npz has no rewards'):
        assert sum(each.return_ for each in dataset) == 5
    assert dataset.has_rewards


@pytest.mark.parametrize(
    'content',
    [
        {'observation': {'mean': [0, 1], 'std': [1, 1]}, 'action': {'mean': [0], 'std': [1]}},
        {'norm_stats': {'state': {'mean': [0, 1]}, 'actions': {'mean': [0, 1]}}},
        {'observation': 'Box(4)', 'action': 'Discrete(2)'},
        {'obs': 4, 'action': 2},
        {'observations': [84, 84], 'actions': [6]},
        {'observations': ['x', 'y'], 'actions': ['left', 'right']},
    ],
)
def test_json_that_describes_the_data_is_no_demonstration(tmp_path, content):
    (tmp_path / 'a.json').write_text(json.dumps(EPISODES[1]))
    (tmp_path / 'about.json').write_text(json.dumps(content))
    assert plain(tmp_path) == EXPECTED[1:]


def test_pickled_statistics_are_no_demonstration(tmp_path):
    (tmp_path / 'a.csv').write_text(TEXTS['a.csv'])
    shutil.make_archive(tmp_path / 'data/steps', 'zip', tmp_path, 'a.csv')
    (tmp_path / 'data/stats.pkl').write_bytes(pickle.dumps({'obs_mean': [0.5], 'action_mean': [0.5]}))
    assert plain(tmp_path / 'data') == EXPECTED


@pytest.mark.parametrize('name', ['next_done', 'next_truncated', 'next_success'])
def test_lerobots_names_mean_nothing_beside_a_named_reward(tmp_path, name):
    (path := tmp_path / 'a.csv').write_text(f'obs,action,reward,terminal,{name}\n1,0,5,0,1\n2,1,7,1,0\n')
    [episode] = et.read_episodes(path)
    assert (episode.solved, episode.transition_batch.agent_info[name].tolist()) == (None, [1, 0])


def test_rewards_that_only_later_steps_have_are_not_read_as_zeros(tmp_path):
    (path := tmp_path / 'a.jsonl').write_text(
        '\n'.join(map(json.dumps, [*ROWS[:2], ROWS[2] | {'reward': 1}]))
    )
    with pytest.raises(et.DataError, match='reward'):
        plain(path)
