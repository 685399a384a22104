import gzip
import pathlib
import pickle
import shutil

import gymnasium
import numpy as np
import pytest

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.tfrecord import record_files
from episodic_trainer.formats.tfrecord_observer import TFRecordObserver, read_records, read_signature

SAMPLES = pathlib.Path(__file__).parents[1] / 'tfrecord_samples'
CARTPOLE = pathlib.Path(__file__).parents[1] / 'samples/tfagents_box/data/trajectories.tfrecord'
CARTPOLE_LENGTHS = [18, 14, 16, 10, 18, 11, 8]

pytestmark = pytest.mark.filterwarnings('error')


def copy(source, tmp_path, content=None, name='data.tfrecord'):
    (tmp_path / name).write_bytes(source.read_bytes() if content is None else content)
    shutil.copyfile(f'{source}.spec', tmp_path / 'data.tfrecord.spec')
    return tmp_path / name


def lengths(path, **options):
    return [len(episode) for episode in read_episodes(path, **options)]


@pytest.fixture(params=[1 << 18, 300], ids=['one batch', 'tiny batches'])
def _any_batch_size(request, monkeypatch):
    monkeypatch.setattr(record_files, '_CHUNK_BYTES', request.param)


@pytest.mark.usefixtures('_any_batch_size')
@pytest.mark.parametrize(
    ('name', 'whole', 'unfinished'),
    [
        ('transitions.tfrecord', [0, 10, 20], {30: (2, True)}),
        ('named.tfrecord', [0, 10, 20], {30: (2, True)}),
        ('rotated', [0, 10, 20, 30], {40: (1, False)}),
        ('batched.tfrecord', [0, 10, 20, 100, 110, 120], {30: (1, False), 130: (1, False)}),
        ('turns.tfrecord', [0, 10, 20, 100, 110, 120], {30: (1, False), 130: (1, False)}),
    ],
)
def test_real_recordings_follow_their_formula(name, whole, unfinished):
    episodes = list(read_episodes(SAMPLES / name))
    starts = [int(episode.transition_batch.reward[0]) for episode in episodes]
    assert sorted(starts) == sorted([*whole, *unfinished])
    for start, episode in zip(starts, episodes, strict=True):
        env, index = divmod(start // 10, 10)
        length, has_final = unfinished.get(start, (2 + (index + env) % 3, True))
        terminated = start in whole and index % 2 == 0
        steps, observations = episode.transition_batch, episode.observations()
        counts = start + np.arange(length + has_final)
        assert (len(episode), episode.terminated, episode.action_space_size) == (length, terminated, 3)
        assert observations['count'].tolist() == counts.tolist()
        half, small, wide = observations['odd']
        assert (half.dtype, small.dtype, wide.dtype) == (np.float16, np.int8, np.uint16)
        assert (
            half[:, 0].tolist()
            == wide.tolist()
            == (start - small[:, 1, 1].astype(int)).tolist()
            == counts.tolist()
        )
        assert steps.reward.tolist() == counts[:length].tolist()
        assert steps.discount.tolist() == [0.5] * (length - 1) + [0 if terminated else 0.5]
        assert list(steps.agent_info) == ['log_probability']
        np.testing.assert_allclose(steps.agent_info['log_probability'], np.log(1 / 3), rtol=1e-6)
    assert len(pickle.loads(pickle.dumps(episodes))) == len(episodes)


def test_jpeg_frames_are_decoded():
    frames = list(read_episodes(SAMPLES / 'jpeg.tfrecord'))[1].observations()
    np.testing.assert_allclose(
        frames, np.broadcast_to(np.arange(10, 14).reshape(4, 1, 1, 1), (4, 8, 8, 1)), atol=1
    )


def test_spaces_come_from_the_bounds_without_the_batch_axis():
    dataset = open_dataset(SAMPLES / 'batched.tfrecord')
    assert dataset.action_space == gymnasium.spaces.Discrete(3)
    assert dataset.observation_space['odd'][1].high.tolist() == [[5, 127], [5, 127]]


def test_discounts_of_one_and_a_final_zero_are_not_kept():
    assert all(episode.transition_batch.discount is None for episode in read_episodes(CARTPOLE))


def test_the_spec_the_file_and_the_folder_give_the_same(tmp_path):
    path = copy(CARTPOLE, tmp_path, gzip.compress(CARTPOLE.read_bytes()), 'data.tfrecord.gz')
    assert lengths(path) == lengths(tmp_path) == lengths(tmp_path / 'data.tfrecord.spec') == CARTPOLE_LENGTHS


@pytest.mark.parametrize(('n_records', 'expected'), [(40, [18, 14]), (34, [18, 14]), (33, [18])])
def test_a_killed_recording_yields_its_whole_episodes(tmp_path, n_records, expected):
    size = len(record_files.frame(list(record_files.RecordReader(CARTPOLE))[:n_records])) + 20
    with pytest.warns(UserWarning, match=f'data.tfrecord is cut off after {n_records} records'):
        assert lengths(copy(CARTPOLE, tmp_path, CARTPOLE.read_bytes()[:size])) == expected


def test_damage_in_the_middle_names_the_record_after_the_episodes_before_it(tmp_path):
    content = bytearray(CARTPOLE.read_bytes())
    content[len(record_files.frame(list(record_files.RecordReader(CARTPOLE))[:40])) + 30] ^= 1
    episodes = read_episodes(copy(CARTPOLE, tmp_path, content))
    assert [len(next(episodes)), len(next(episodes))] == [18, 14]
    with pytest.raises(DataError, match='data.tfrecord, record 40: its content does not match its checksum'):
        next(episodes)


def test_a_missing_or_damaged_spec_and_missing_data_are_named(tmp_path):
    path, spec = copy(CARTPOLE, tmp_path), tmp_path / 'data.tfrecord.spec'
    spec.write_bytes(spec.read_bytes()[:50])
    with pytest.raises(DataError, match='data.tfrecord.spec: it is empty or cut off'):
        lengths(path)
    spec.unlink()
    with pytest.raises(DataError, match='cannot be read without data.tfrecord.spec'):
        lengths(path)
    copy(CARTPOLE, tmp_path).unlink()
    with pytest.raises(DataError, match='data.tfrecord, which is missing'):
        lengths(tmp_path)


def test_shards_that_are_not_neighbours_are_not_joined():
    with pytest.warns(UserWarning, match='part_2.tfrecord has steps whose episode began elsewhere'):
        episodes = list(read_episodes([SAMPLES / f'rotated/part_{number}.tfrecord' for number in (0, 2)]))
    assert [episode.transition_batch.reward.tolist() for episode in episodes] == [[0, 1], [10], [21, 22, 23]]


def test_environments_that_take_turns_from_mid_episode_need_n_envs(tmp_path):
    source = SAMPLES / 'turns.tfrecord'
    path = copy(source, tmp_path, record_files.frame(list(record_files.RecordReader(source))[2:]))
    with pytest.warns(UserWarning, match='began elsewhere'), pytest.raises(DataError, match='n_envs=N'):
        next(read_episodes(path))
    with pytest.warns(UserWarning, match='began elsewhere'):
        assert sorted(lengths(path, n_envs=2)) == [1, 1, 1, 2, 2, 3, 4, 4]


def test_shuffled_transitions_are_never_joined_wrongly(tmp_path):
    source = SAMPLES / 'transitions.tfrecord'
    records = list(record_files.RecordReader(source))
    np.random.default_rng(0).shuffle(records)
    with pytest.warns(UserWarning, match='began elsewhere'):
        steps = [
            episode.transition_batch
            for episode in read_episodes(copy(source, tmp_path, record_files.frame(records)))
        ]
    assert sum(len(each.reward) for each in steps) == 11
    assert all((each.next_observation['count'] == each.reward + 1).all() for each in steps)


def test_records_that_are_windows_in_time_are_not_read_as_environments(tmp_path):
    window = pytree.stack(list(read_records(CARTPOLE))[:34])
    with TFRecordObserver(
        tmp_path / 'a', pytree.tree_map(lambda x: TensorSignature(x.shape, x.dtype), window)
    ) as observer:
        observer(window)
        observer(window)
    assert lengths(tmp_path / 'a') == [18, 14, 18, 14]


def test_several_rewards_a_step_point_to_read_records(tmp_path):
    TFRecordObserver(tmp_path / 'a', read_signature(CARTPOLE)._replace(reward=TensorSignature((3,)))).close()
    with pytest.raises(DataError, match="'reward' has shape .* read_records"):
        lengths(tmp_path)
