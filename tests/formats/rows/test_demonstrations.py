import json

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
