"""Tests .npz, D4RL and d3rlpy files."""

import io
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays import flat
from episodic_trainer.formats.read import open_dataset, read_episodes
from tests.formats.arrays.helpers import EXPECTED, FLAGS, STEPS, plain, save_hdf5, save_npz


@pytest.fixture(params=[save_npz, save_hdf5])
def save(request, tmp_path, monkeypatch):
    monkeypatch.setattr(flat, 'BLOCK_BYTES', 100)
    return lambda **arrays: request.param(tmp_path / 'data', **arrays)


def test_a_reset_is_never_a_transition(save):
    path = save(
        observations=[0, 1, 10, 11],
        actions=[0] * 4,
        rewards=[0] * 4,
        terminals=[0] * 4,
        timeouts=[0, 1, 0, 1],
    )
    episodes = list(read_episodes(path))
    assert [episode.observations().tolist() for episode in episodes] == [[0, 1], [10, 11]]
    assert all(episode.truncated and not episode.has_final_observation for episode in episodes)
    assert 10 not in episodes[0].transition_batch.next_observation


@pytest.mark.parametrize(
    'borders',
    [
        FLAGS,
        {'dones': np.array([[0], [0], [1], [0], [1]], np.float32), 'truncated': [False] * 5},
        {'episode_starts': [True, False, False, True, False]},
        {'episode_starts': [1.0, 0, 0, 1, 0]},
        {'episode_starts': [0, 3]},
        {'episode_start_indices': [0, 3, 5]},
        {'episode_ends': [3, 5]},
        {'episode_ends': [2, 4]},
        {'episode_lengths': [3, 2]},
        {'episode_id': [7, 7, 7, 3, 3]},
    ],
)
def test_every_way_of_marking_episodes(save, borders):
    assert plain(save(**STEPS, **borders, episode_returns=[4.5, 8.0], discount=0.99)) == EXPECTED


def test_a_final_observation_and_a_flag_for_each_episode(save):
    path = save(**{**STEPS, 'observations': [0, 1, 2, 3, 10, 11, 12]}, starts=[0, 3], terminal=[False, True])
    assert [each[0] for each in plain(path)] == [[0, 1, 2, 3], [10, 11, 12]]
    assert [episode.terminated for episode in read_episodes(path)] == [False, True]


def test_interleaved_episodes(save):
    order = [0, 3, 1, 4, 2]
    arrays = {name: np.array(array)[order] for name, array in {**STEPS, **FLAGS}.items()}
    assert plain(save(**arrays, episode=[0, 1, 0, 1, 0])) == EXPECTED


def test_nested_keys_infos_dtypes_and_memory_order(save):
    image = np.asfortranarray(np.arange(30, dtype=np.uint8).reshape(5, 2, 3))
    nested = {'obs/image': image, 'obs/arm/q': np.arange(5, dtype='>f4'), 'infos/qpos': np.arange(5) * 2}
    _, episode = read_episodes(
        save(**nested, act=STEPS['actions'], rew=STEPS['rewards'], **FLAGS, value=np.arange(5))
    )
    steps = episode.transition_batch
    np.testing.assert_array_equal(steps.observation['image'], image[3:], strict=True)
    np.testing.assert_array_equal(steps.observation['arm']['q'], np.float32([3, 4]), strict=True)
    assert {key: rows.tolist() for key, rows in steps.agent_info.items()} == {'qpos': [6, 8], 'value': [3, 4]}


def test_other_names_can_be_mapped_and_offset(save):
    path = save(x=[0, 1, 2], u=[-1, 5, 6], r=[-1, 0.5, 1.5], over=[0, 0, 1], timeouts=[0, 0, 0])
    with pytest.raises(DataError, match="nothing is named as the observation.*'x'"):
        open_dataset(path)
    columns = {'observation': 'x', 'actions': 'u', 'reward': 'r', 'terminated': 'over'}
    with pytest.warns(match='row 0: the reward -1.0 is left out'):
        episodes = plain(path, columns=columns, action_offset=1, reward_offset=1)
    assert episodes == [([0, 1, 2], [5, 6], [0.5, 1.5])]


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        ({}, 'nothing shows where episodes end'),
        ({**FLAGS, 'rewards': [1, 2]}, "'rewards' has 2 rows, but 'actions' has 5"),
        ({**FLAGS, 'rewards': np.ones((5, 2))}, 'needs one number per step'),
        ({**FLAGS, 'observations': range(6)}, '6 observations for 5 actions in 2 episodes'),
        ({**FLAGS, 'terminals': [0, 0, 0, 0.9, 1]}, "row 3: 'terminals' is 0.9"),
        ({**FLAGS, 'next_observations': np.ones((5, 2))}, 'the next one has'),
        ({'episode_starts': [1, 4]}, 'does not divide the rows'),
        ({'episode_starts': [0, 9]}, 'does not divide the rows'),
        ({'episode_starts': [0, 3], 'episode_lengths': [2, 3]}, 'disagree'),
    ],
)
def test_inconsistent_arrays_are_refused(save, changes, message):
    with pytest.raises(DataError, match=f'data.*{message}'):
        plain(save(**{**STEPS, **changes}))


def test_done_at_every_time_limit_is_queried(save):
    path = save(**STEPS, dones=[0, 0, 1, 0, 1], timeouts=FLAGS['timeouts'])
    with pytest.warns(match="columns={'end': 'dones'}"):
        assert [episode.terminated for episode in read_episodes(path)] == [True, True]
    assert [episode.terminated for episode in read_episodes(path, columns={'end': 'dones'})] == [True, False]


def test_declared_sizes_are_not_believed(tmp_path):
    with h5py.File(tmp_path / 'data.h5', 'w') as file:
        for name in (*STEPS, *FLAGS):
            file.create_dataset(name, (10**12,), 'f4', chunks=(1000,))
    with pytest.raises(DataError, match='far more than the file holds'):
        plain(tmp_path / 'data.h5')
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {'descr': '<f4', 'fortran_order': False, 'shape': (10**12,)})
    with zipfile.ZipFile(tmp_path / 'data.npz', 'w') as archive:
        archive.writestr('obs.npy', header.getvalue())
    with pytest.raises(DataError, match='declares the shape'):
        plain(tmp_path / 'data.npz')


def test_ten_times_the_data_takes_no_more_memory(save, monkeypatch):
    monkeypatch.setattr(flat, 'BLOCK_BYTES', 1 << 18)
    peaks = []
    for count in (10_000, 100_000):
        ends = np.arange(count) % 500 == 499
        path = save(
            obs=np.ones((count, 16)), actions=np.arange(count), rewards=ends, terminals=ends, timeouts=ends
        )
        episodes = read_episodes(path)
        tracemalloc.start()
        assert sum(map(len, episodes)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
