"""Tests .npz, D4RL and d3rlpy files."""

import io
import os
import tracemalloc
import warnings
import zipfile

import h5py
import numpy as np
import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays import flat
from episodic_trainer.formats.read import open_dataset, read_episodes

STEPS = {
    'observations': [0.0, 1, 2, 10, 11],
    'actions': [5, 6, 7, 8, 9],
    'rewards': [0.5, 1.5, 2.5, 3.5, 4.5],
}
EXPECTED = [([0, 1, 2], [5, 6, 7], [0.5, 1.5, 2.5]), ([10, 11], [8, 9], [3.5, 4.5])]
FLAGS = {'terminals': [0, 0, 1, 0, 0], 'timeouts': [0, 0, 0, 0, 1]}


def save_hdf5(path, **arrays):
    with h5py.File(path, 'w') as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def save_npz(path, **arrays):
    with path.open('wb') as file:
        np.savez_compressed(file, **arrays)
    return path


@pytest.fixture(params=[save_npz, save_hdf5])
def save(request, tmp_path, monkeypatch):
    monkeypatch.setattr(flat, 'BLOCK_BYTES', 100)
    return lambda **arrays: request.param(tmp_path / 'data', **arrays)


def plain(path, **options):
    return [
        (e.observations().tolist(), e.transition_batch.action.tolist(), e.transition_batch.reward.tolist())
        for e in read_episodes(path, **options)
    ]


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
    assert plain(path, columns=columns, action_offset=1, reward_offset=1) == [([0, 1, 2], [5, 6], [0.5, 1.5])]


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


def test_old_d4rl_files_need_their_time_limit(tmp_path):
    path = save_hdf5(tmp_path / 'old.hdf5', **STEPS, terminals=[0, 0, 0, 0, 1])
    with pytest.warns(match='max_episode_steps'):
        assert len(plain(path)) == 1
    assert plain(path, max_episode_steps=3) == EXPECTED


@pytest.mark.parametrize('kind', ['link', 'storage', 'virtual'])
def test_nothing_outside_an_hdf5_file_is_read(tmp_path, kind):
    other = save_hdf5(tmp_path / 'other.h5', x=np.arange(5.0))
    path = save_hdf5(tmp_path / 'data.h5', actions=STEPS['actions'], rewards=STEPS['rewards'], **FLAGS)
    with h5py.File(path, 'a') as file:
        if kind == 'link':
            file['observations'] = h5py.ExternalLink(str(other), 'x')
        elif kind == 'storage':
            file.create_dataset('observations', (5,), 'u1', external=[(str(other), 0, 5)])
        else:
            layout = h5py.VirtualLayout((5,), 'f8')
            layout[:] = h5py.VirtualSource(str(other), 'x', (5,))
            file.create_virtual_dataset('observations', layout)
    with pytest.raises(DataError, match='observations.* points to data elsewhere'):
        plain(path)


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


def test_pickles_are_never_loaded(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    objects = np.array([MakesFolder()] * 5)
    assert plain(save_npz(tmp_path / 'a.npz', **STEPS, **FLAGS, infos=objects)) == EXPECTED
    with pytest.raises(DataError, match='pickled objects'):
        plain(save_npz(tmp_path / 'a.npz', **{**STEPS, 'observations': objects}, **FLAGS))
    assert not (tmp_path / 'ran').exists()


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
    with pytest.warns(match='before 1.0'):
        assert plain(save_hdf5(path, **arrays)) == [([0, 1, 2], [5, 6], [1.5, 2.5]), ([10, 11], [8], [4.5])]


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


@pytest.mark.parametrize('writer', [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_read_unchanged(tmp_path, writer):
    path, rng = tmp_path / 'a.npz', np.random.default_rng(0)
    writer(path, **STEPS, **FLAGS)
    original = path.read_bytes()
    for trial in range(300):
        content = bytearray(original)
        content[rng.integers(len(content))] = rng.integers(256)
        path.write_bytes(content if trial % 10 else content[: rng.integers(len(content))])
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            try:
                assert plain(path) == EXPECTED
            except DataError as error:
                assert 'a.npz' in str(error)
