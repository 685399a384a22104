import json
import shutil
import sys

import gymnasium as gym
import h5py
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.read import open_dataset, read_episodes

STORAGES = ['hdf5', 'arrow', 'parquet']
BOX = gym.spaces.Box(-9999, 9999, (2,))


def record(folder, storage, observations, actions, spaces, n_episodes=1, **fields):
    """Writes episodes of 3 steps with Minari's own storage."""
    writer = MinariStorage.new(folder, *spaces, data_format=storage)
    ending = {'terminations': [False, False, True], 'truncations': [False] * 3}
    writer.update_episodes(
        EpisodeBuffer(observations=observations, actions=actions, rewards=[n, 0.5, 0.25], **ending, **fields)
        for n in range(n_episodes)
    )
    return folder


def record_plain(folder, storage='hdf5', n_episodes=3, **fields):
    observations = np.arange(8, dtype=np.float32).reshape(4, 2)
    return record(
        folder, storage, observations, [2, 0, 1], (BOX, gym.spaces.Discrete(3)), n_episodes, **fields
    )


def edit_metadata(folder, **changes):
    path = folder / 'metadata.json'
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize('storage', STORAGES)
def test_every_kind_of_space(tmp_path, storage):
    spaces = gym.spaces
    observation_space = spaces.Dict(
        board=spaces.Box(0, 99, (2, 3), np.int16),
        scalar=spaces.Box(0, 9, ()),
        mission=spaces.Text(9),
        pair=spaces.Tuple([spaces.Discrete(4, start=-1), spaces.Dict(bits=spaces.MultiBinary(2))]),
        many=spaces.Tuple([spaces.Discrete(20)] * 12),
    )
    action_space = spaces.Tuple([spaces.MultiDiscrete([3, 9]), spaces.Box(0, 9, (1,))])
    observations = {
        'board': np.arange(24, dtype=np.int16).reshape(4, 2, 3),
        'scalar': np.arange(4, dtype=np.float32),
        'mission': ['go', 'gó left', '', 'stop'],
        'pair': (np.arange(-1, 3), {'bits': np.eye(4, 2, dtype=np.int8)}),
        'many': tuple(np.arange(4) + index for index in range(12)),
    }
    actions = (np.array([[0, 5], [1, 6], [2, 7]]), np.float32([[1], [2], [3]]))
    dataset = open_dataset(
        record(tmp_path, storage, observations, actions, (observation_space, action_space))
    )
    assert (dataset.observation_space, dataset.action_space) == (observation_space, action_space)
    (episode,) = dataset
    assert isinstance(episode.transition_batch.action, tuple)
    pytree.tree_map(
        lambda ours, theirs: np.testing.assert_array_equal(ours, theirs, strict=True),
        (episode.observations(), episode.transition_batch.action),
        (observations, actions),
    )


@pytest.mark.parametrize('storage', STORAGES)
@pytest.mark.parametrize('shape', [(32, 40), (32, 40, 3)])
def test_jpeg_frames_that_all_have_one_length(tmp_path, storage, shape):
    frames = np.full((4, *shape), 128, np.uint8)
    spaces = gym.spaces.Dict(pixels=gym.spaces.Box(0, 255, shape, np.uint8)), gym.spaces.Discrete(3)
    (episode,) = read_episodes(record(tmp_path, storage, {'pixels': frames}, [2, 0, 1], spaces))
    np.testing.assert_array_equal(episode.observations()['pixels'], frames, strict=True)


@pytest.mark.parametrize('storage', STORAGES)
def test_infos_go_with_their_observations(tmp_path, storage):
    infos = {'value': np.arange(4.0), 'deep': {'grid': np.arange(16).reshape(4, 2, 2)}, 'note': list('abcd')}
    (episode,) = read_episodes(
        record_plain(tmp_path, storage, 1, infos=infos, seed=7, options={'level': 'b'})
    )
    agent_info, final = episode.transition_batch.agent_info, episode.final_agent_info
    assert (agent_info['value'].tolist(), final['value']) == ([0, 1, 2], 3)
    assert (agent_info['note'].tolist(), final['note']) == (['a', 'b', 'c'], 'd')
    assert (agent_info['deep']['grid'].shape, final['deep']['grid'].tolist()) == (
        (3, 2, 2),
        [[12, 13], [14, 15]],
    )
    assert episode.info == {'seed': 7, 'options': {'level': 'b'}}


@pytest.mark.parametrize('storage', STORAGES)
def test_episode_2_comes_before_episode_10(tmp_path, storage):
    episodes = read_episodes(record_plain(tmp_path, storage, 12))
    assert [episode.transition_batch.reward[0] for episode in episodes] == list(range(12))


def test_the_environment_is_described_and_never_imported(tmp_path):
    spec = {
        'id': 'this:Maze-v3',
        'entry_point': 'this:s',
        'reward_threshold': 1.75,
        'max_episode_steps': 30,
        'kwargs': {'size': 5},
        'additional_wrappers': [{'name': 'Scale', 'entry_point': 'this:d', 'kwargs': {}}],
    }
    edit_metadata(record_plain(tmp_path), env_spec=json.dumps(spec))
    dataset = open_dataset(tmp_path)
    assert (dataset.env_id, dataset.env_kwargs, dataset.env_wrappers) == ('Maze-v3', {'size': 5}, ('Scale',))
    assert (dataset.max_episode_steps, dataset.n_episodes) == (30, 3)
    assert [(e.solved, e.action_space_size) for e in dataset] == [(False, 3), (True, 3), (True, 3)]
    assert 'this' not in sys.modules


def test_metadata_inside_the_file_as_in_minari_0_4(tmp_path):
    metadata = record_plain(tmp_path) / 'metadata.json'
    with h5py.File(tmp_path / 'main_data.hdf5', 'a') as file:
        file.attrs.update(json.loads(metadata.read_text()))
    metadata.unlink()
    assert [episode.action_space_size for episode in read_episodes(tmp_path)] == [3, 3, 3]


def replace_array(folder, name, create):
    with h5py.File(folder / 'main_data.hdf5', 'a') as file:
        del file[name]
        create(file, name)


def test_three_actions_and_three_observations_name_the_episode(tmp_path):
    replace_array(
        record_plain(tmp_path), 'episode_2/observations', lambda f, n: f.create_dataset(n, (3, 2), 'f')
    )
    episodes = read_episodes(tmp_path)
    assert [len(next(episodes)), len(next(episodes))] == [3, 3]
    with pytest.raises(DataError, match='main_data.hdf5, episode_2: It has 3 observations.*need 4'):
        next(episodes)


@pytest.mark.parametrize('kind', ['link', 'soft link', 'storage', 'virtual', 'huge', 'loop'])
def test_nothing_outside_the_file_or_beyond_the_limits_is_read(tmp_path, kind):
    other = shutil.copy(record_plain(tmp_path / 'data') / 'main_data.hdf5', tmp_path / 'other.h5')

    def create(file, name):
        if kind == 'storage':
            file.create_dataset(name, (3,), 'f', external=[(str(other), 0, 12)])
        elif kind == 'virtual':
            layout = h5py.VirtualLayout((3,), 'd')
            layout[:] = h5py.VirtualSource(other, name, (3,))
            file.create_virtual_dataset(name, layout)
        elif kind == 'huge':
            file.create_dataset(name, (1 << 40,), 'f', chunks=(8,))
        else:
            file['outside'] = h5py.ExternalLink(other, name)
            links = {'link': h5py.ExternalLink(other, name), 'soft link': h5py.SoftLink('/outside')}
            file[name] = links.get(kind, file['episode_1'])

    replace_array(tmp_path / 'data', 'episode_1/rewards', create)
    with pytest.raises(
        DataError, match='episode_1.*' + ('limit' if kind in ('huge', 'loop') else 'elsewhere')
    ):
        list(read_episodes(tmp_path / 'data'))


@pytest.mark.parametrize('storage', STORAGES)
def test_a_half_written_last_episode_is_left_out(tmp_path, storage):
    record_plain(tmp_path, storage)
    if storage == 'hdf5':
        replace_array(tmp_path, 'episode_2/rewards', lambda file, name: None)
    else:
        part = tmp_path / '2' / f'part-0.{storage}'
        part.write_bytes(part.read_bytes()[:200])
    with pytest.warns(UserWarning, match='2 whole episodes.*episode_2'):
        assert [episode.return_ for episode in read_episodes(tmp_path)] == [0.75, 1.75]


def test_a_missing_episode_is_reported(tmp_path):
    shutil.rmtree(record_plain(tmp_path, 'arrow') / '1')
    with pytest.warns(UserWarning, match='2 whole episodes, though its metadata counts 3'):
        assert [episode.return_ for episode in read_episodes(tmp_path)] == [0.75, 2.75]


@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16'])
def test_metadata_saved_again_by_an_editor(tmp_path, encoding):
    path = record_plain(tmp_path, 'arrow') / 'metadata.json'
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline='\r\n')
    assert open_dataset(tmp_path).observation_space == BOX


@pytest.mark.parametrize(
    ('changes', 'cause'),
    [
        ({'data_format': 'zarr'}, 'zarr'),
        ({'action_space': '{"type": "Graph"}'}, 'Graph'),
        ({'episodic_trainer': {'version': 99}}, 'version 99'),
        ({'observation_space': '{"type": "MultiBinary", "n": 5}'}, r'\(2,\), but their space has \(5,\)'),
    ],
)
def test_wrong_metadata_is_named(tmp_path, changes, cause):
    edit_metadata(record_plain(tmp_path), **changes)
    with pytest.raises(DataError, match=cause):
        list(read_episodes(tmp_path))


def test_a_damaged_episode_stops_reading_only_when_its_turn_comes(copy_sample):
    folder = copy_sample('minari_arrow_box')
    (folder / '3' / 'part-0.arrow').write_bytes(b'ARROW1')
    episodes = read_episodes(folder)
    assert all(len(next(episodes)) for _ in range(3))
    with pytest.raises(DataError, match='episode_3: it cannot be read'):
        next(episodes)
