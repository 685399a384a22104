import shutil

import h5py
import numpy as np
import pytest

import episodic_trainer as et
from tests.formats.arrays.helpers import LENGTHS, WRITTEN, numbers, same

pytestmark = pytest.mark.filterwarnings('error')
FILE = WRITTEN / 'robomimic.hdf5'


@pytest.fixture
def copy(tmp_path):
    return shutil.copy(FILE, tmp_path)


def test_a_file_from_robomimic():
    dataset = et.open_dataset(FILE)
    for i, (episode, n) in enumerate(zip(dataset, LENGTHS, strict=True)):
        same(episode.observations()['eef_pos'], numbers(i, n + 1, 3))
        same(episode.observations()['image'], numbers(i, n + 1, 2, 2, 3).astype(np.uint8))
        same(episode.transition_batch.action, -numbers(i, n, 2))
        assert episode.transition_batch.reward.tolist() == numbers(i, n).tolist()
        assert episode.transition_batch.done.tolist() == [False] * (n - 1) + [i != 1]  # All its dones are 1.
    assert dataset.metadata['env_args']['env_kwargs'] == {'robots': ['Panda']}
    assert (dataset.n_episodes, list(dataset.left_out_columns)) == (3, ['states'])


def test_a_raw_recording_from_robosuite():
    dataset = et.open_dataset(WRITTEN / 'robosuite.hdf5')
    for i, (episode, n) in enumerate(zip(dataset, LENGTHS, strict=True)):
        assert episode.observations()['states'].tolist() == [[i, t] for t in range(n)]
        same(episode.transition_batch.action, -numbers(i, n, 2))
    assert not dataset.has_rewards and dataset.metadata['env_info'] == {'env_name': 'Lift'}


def test_demonstrations_come_in_numeric_order(copy):
    with h5py.File(copy, 'a') as file:
        file.move('data/demo_1', 'data/demo_10')
    with pytest.warns(UserWarning, match="'mask/train' lists demo_1, which it lacks"):
        assert [each.info['name'] for each in et.read_episodes(copy)] == ['demo_2', 'demo_3', 'demo_10']


def test_other_keys_are_not_read(copy):
    with h5py.File(copy, 'a') as file:
        del file['data/demo_2/obs/image'], file['data/demo_1/next_obs/image']
    with pytest.raises(et.DataError, match="demo_2: the array 'image' is missing"):
        list(et.read_episodes(copy))
    dataset = et.open_dataset(copy, inputs=['eef_pos[1:]'])
    same(list(dataset)[1].observations()['eef_pos'], numbers(1, 3, 3)[:, 1:])
    assert dataset.left_out_inputs == ['image', 'eef_pos[0:1]']


def test_roles_can_be_given_to_other_arrays():
    [episode] = et.read_episodes(
        FILE, split='valid', columns={'observation': 'states', 'action': 'obs/eef_pos'}
    )
    assert episode.observations().tolist() == [[1, 0], [1, 1]]
    same(episode.transition_batch.action, numbers(1, 2, 3))


@pytest.mark.parametrize('demo', ['demo_1', 'demo_3'])
def test_rewards_are_in_all_demonstrations_or_in_none(copy, demo):
    with h5py.File(copy, 'a') as file:
        del file[f'data/{demo}/rewards']
    with pytest.raises(et.DataError, match="'rewards'"):
        list(et.read_episodes(copy))
