import os
import pickle

import numpy as np
import pytest

import episodic_trainer as et
from tests.formats.arrays.helpers import EXPECTED, FLAGS, LENGTHS, STEPS, numbers, plain, same, save_npz

pytestmark = pytest.mark.filterwarnings('error')


@pytest.fixture
def save(tmp_path):
    def write(content, protocol=4):
        (path := tmp_path / 'a.pkl').write_bytes(pickle.dumps(content, protocol))
        return path

    return write


def paths():
    return [
        {
            'observation': np.asfortranarray(numbers(i, n, 3)),
            'image_obs': np.array([], np.uint8),
            'action': -numbers(i, n, 2),
            'reward': list(numbers(i, n)),
            'next_observation': numbers(i, n + 1, 3)[1:],
            'terminal': (np.arange(n) == n - 1) & (i != 1),
            'env_infos': np.array([{'tick': t, 'note': None} for t in range(n)]),
            'task': np.array(['lift'] * n),
            'operator': 'left hand',
        }
        for i, n in enumerate(LENGTHS)
    ]


@pytest.mark.parametrize('protocol', [2, 3, 4, 5, 'NumPy 1'])
def test_a_dict_for_each_episode(save, protocol):
    path = save(paths(), 3 if protocol == 'NumPy 1' else protocol)
    if protocol == 'NumPy 1':
        path.write_bytes(path.read_bytes().replace(b'numpy._core', b'numpy.core'))
    dataset = et.open_dataset(path)
    for i, (episode, n) in enumerate(zip(dataset, LENGTHS, strict=True)):
        same(episode.observations(), numbers(i, n + 1, 3))
        same(episode.transition_batch.action, -numbers(i, n, 2))
        same(episode.transition_batch.reward, numbers(i, n))
        assert episode.transition_batch.agent_info['env_infos']['tick'].tolist() == list(range(n))
        assert episode.terminated == (i != 1)
    assert dataset.left_out_columns.keys() == {'image_obs', 'env_infos/note', 'task', 'operator'}


def test_lists_of_dicts_with_a_final_observation_and_one_flag(save):
    content = [
        {'obs': [{'q': row} for row in numbers(i, n + 1, 2)], 'acts': [i] * n, 'success': np.bool_(i == 1)}
        for i, n in enumerate(LENGTHS)
    ]
    for i, (episode, n) in enumerate(zip(et.read_episodes(save(content)), LENGTHS, strict=True)):
        same(episode.observations()['q'], numbers(i, n + 1, 2))
        assert (episode.transition_batch.action.tolist(), episode.solved) == ([i] * n, i == 1)


def test_one_dict_for_all_steps_or_one_for_each(save):
    assert plain(save(STEPS | FLAGS)) == EXPECTED
    steps = [{key: values[t] for key, values in (STEPS | FLAGS).items()} for t in range(5)]
    assert plain(save(steps)) == EXPECTED


@pytest.mark.parametrize('rewards', [{}, {'reward': 1.0}])
def test_steps_with_as_many_actions_as_features_are_not_taken_for_episodes(save, rewards):
    steps = [
        {'obs': row, 'action': -row, 'done': t == 2, **rewards} for t, row in enumerate(numbers(0, 5, 2))
    ]
    episodes = list(et.read_episodes(save(steps)))
    assert [each.transition_batch.action.shape for each in episodes] == [(3, 2), (2, 2)]


def test_unusual_keys_can_be_mapped(save):
    path = save([{'x': numbers(i, n + 1, 2), 'u': numbers(i, n, 2)} for i, n in enumerate(LENGTHS)])
    with pytest.raises(et.DataError, match="format='pickle'"):
        et.open_dataset(path)
    episodes = et.read_episodes(path, format='pickle', columns={'observation': 'x', 'action': 'u'})
    assert list(map(len, episodes)) == LENGTHS


@pytest.mark.parametrize(
    ('change', 'cause'),
    [
        ({'reward': [1.0]}, r"episode 1, of 2 actions, 'reward' has the shape \(1,\)"),
        ({'reward': None}, "episode 1, 'reward' is missing"),
        ({'terminal': None}, "episode 1, 'terminal' is missing"),
        ({'terminal': np.ones(2)}, 'a flag ends the episode here'),
        ({'observation': numbers(0, 2, 4)}, r"'observation' has the shape \(2, 4\)"),
    ],
)
def test_episodes_that_do_not_fit_are_refused(save, change, cause):
    content = paths()
    content[1] |= change
    with pytest.raises(et.DataError, match=cause):
        plain(save(content))


def test_no_code_is_run(save, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'made'),)

    with pytest.raises(et.DataError, match=r'a\.pkl.*mkdir'):
        et.open_dataset(save([paths()[0] | {'extra': Call()}]))
    assert not (tmp_path / 'made').exists()


def test_a_short_pickle_cannot_stand_for_vast_data(save):
    with pytest.raises(et.DataError, match='repeats its parts'):
        et.open_dataset(save([{'obs': np.zeros(10_000), 'action': np.zeros(10_000)}] * 10_000))


def test_a_pickle_beside_what_it_was_converted_to_is_left_out(save, tmp_path):
    save(STEPS | FLAGS), save_npz(tmp_path / 'b.npz', **STEPS, **FLAGS)
    with pytest.warns(UserWarning, match=r'a\.pkl is left out'):
        assert plain(tmp_path) == EXPECTED
