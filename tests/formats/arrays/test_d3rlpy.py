import numpy as np
import pytest

from episodic_trainer.formats.read import read_episodes
from tests.formats.arrays.helpers import EXPECTED, STEPS, plain, save_hdf5


def test_d3rlpy_tuple_observations(tmp_path):
    arrays = {f'observations_0_{part}': np.full((2, 1), part) for part in range(11)}
    path = save_hdf5(
        tmp_path / 'a.h5',
        **arrays,
        actions_0=[[1], [0]],
        rewards_0=[[0.5], [1.5]],
        terminated_0=True,
        num_episodes=1,
    )
    (episode,) = read_episodes(path)
    steps = episode.transition_batch
    assert [part[0, 0] for part in steps.observation] == list(range(11))
    assert (steps.action.tolist(), steps.reward.tolist(), episode.terminated) == ([1, 0], [0.5, 1.5], True)


def test_d3rlpy_flat_dumps_before_and_since_version_1(tmp_path):
    arrays = {
        **STEPS,
        'terminals': [0.0, 0, 0, 0, 1],
        'episode_terminals': [0.0, 0, 1, 0, 1],
        'discrete_action': True,
    }
    path = save_hdf5(tmp_path / 'a.h5', **arrays, version='1.0')
    assert plain(path) == EXPECTED
    assert [episode.terminated for episode in read_episodes(path)] == [False, True]
    with pytest.warns(match='before 1.0'), pytest.warns(match='the reward 0.5 is left out'):
        assert plain(save_hdf5(path, **arrays)) == [([0, 1, 2], [5, 6], [1.5, 2.5]), ([10, 11], [8], [4.5])]
