import dataclasses
import json
import os
import pathlib
import shutil
import subprocess

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.formats.lerobot import chunk_files
from episodic_trainer.formats.splits import SPLIT
from tests.formats.lerobot import make_samples as truth

HERE = pathlib.Path(__file__).parent
SAMPLES = HERE / 'samples'

pytestmark = pytest.mark.filterwarnings('error')


def varied(number, length=4, *, has_camera=True, **fields):
    rng = np.random.default_rng(number)
    observations = {
        'arm': {'joints': rng.random((length, 3), np.float32), 'is/open': rng.random(length) < 0.5},
        'pair': (rng.random((length, 1)), rng.integers(9, size=(length, 2, 3), dtype=np.int16)),
        'task': np.array([f'task {(number + step) // 3}' for step in range(length)]),
        'note': np.array(['é' * step for step in range(length)]),
    }
    if has_camera:
        observations['pixels'] = rng.integers(256, size=(length, 33, 40, 3), dtype=np.uint8)
    return et.Episode.from_arrays(
        observations,
        rng.random((length, 2), np.float32),
        rng.random(length),
        terminated=number % 2 == 0,
        solved=number == 1,
        agent_info={'value': rng.random((length, 1))},
        discount=rng.random(length),
        **fields,
    )


def write(episodes, path, **options):
    return et.write_episodes(episodes, path, format='lerobot', **options)


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(chunk_files, '_MAX_EPISODES', 2)
    monkeypatch.setattr(chunk_files, 'CHUNK_SIZE', 2)


def test_a_round_trip_over_several_files(tmp_path, small_files, assert_same_steps):
    episodes = [varied(n, 1 + n, info={SPLIT: 'train' if n < 3 else 'validation'}) for n in range(5)]
    assert write(episodes, tmp_path / 'set', fps=12.5) == 5
    assert (tmp_path / 'set/data/chunk-001/file-000.parquet').exists()
    dataset = et.open_dataset(tmp_path / 'set')
    assert_same_steps(read := list(dataset), episodes)
    assert [each.solved for each in read] == [each.solved for each in episodes]
    assert isinstance(read[0].transition_batch.observation['pair'], tuple)
    assert (dataset.metadata['fps'], dataset.splits) == (12.5, {'train': 3, 'validation': 2})


def test_version_1_keeps_opening(assert_same_steps):
    expected = [varied(number, has_camera=False) for number in range(2)]
    assert_same_steps(list(et.read_episodes(SAMPLES / 'ours_version_1')), expected)


def test_stats(tmp_path):
    episodes = [varied(number, 2 + 3 * number) for number in range(3)]
    write(episodes, tmp_path)
    stats = json.loads((tmp_path / 'meta/stats.json').read_text())
    actions = np.concatenate([each.transition_batch.action for each in episodes])
    pixels = np.concatenate([each.transition_batch.observation['pixels'] for each in episodes]) / 255
    for name in ('min', 'max', 'mean', 'std'):
        np.testing.assert_allclose(stats['action'][name], getattr(actions, name)(0), 1e-5)
        expected = getattr(pixels, name)((0, 1, 2))[:, None, None]
        np.testing.assert_allclose(stats['observation.images.pixels'][name], expected, strict=True)
    assert stats['action']['count'] == [15]


def test_from_an_environment(tmp_path):
    env = et.make_env('CartPole-v1')
    episodes = et.play('CartPole-v1', et.RandomAgent(), n_episodes=2)
    with pytest.warns(UserWarning, match="no place for final observations; episodes' info"):
        write(episodes, tmp_path, source=env)
    dataset = et.open_dataset(tmp_path)
    assert (dataset.env_id, dataset.max_episode_steps, dataset.action_space.n) == ('CartPole-v1', 500, 2)
    for read, played in zip(dataset, episodes, strict=True):
        assert (read.action_space_size, read.return_, read.terminated) == (2, played.return_, True)
        for field in ('observation', 'action'):
            ours, theirs = (getattr(each.transition_batch, field) for each in (read, played))
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_actions_that_start_elsewhere_and_a_task(tmp_path):
    episode = et.Episode.from_arrays(np.eye(3), [-1, 1, 0], [0, 0, 1], action_space_size=3, action_start=-1)
    write([episode], tmp_path, task='Go left')
    [read] = et.read_episodes(tmp_path)
    assert (read.action_space_size, read.action_start, read.transition_batch.action[0]) == (3, -1, -1)
    seen = read.transition_batch.observation
    assert seen['task'].tolist() == ['Go left'] * 3 and (seen['state'] == np.eye(3)).all()


def test_convert_keeps_lerobots_names(command, tmp_path, small_files):
    command('convert', SAMPLES / 'v30_h264', 'out', '--format', 'lerobot', '--video')
    old, new = (
        json.loads((each / 'meta/info.json').read_text()) for each in (SAMPLES / 'v30_h264', tmp_path / 'out')
    )
    assert new['features'].pop('next.done')
    assert new == old | {'video_files_size_in_mb': 100, 'chunks_size': 2}
    dataset = et.open_dataset(tmp_path / 'out')
    assert not dataset.has_rewards
    for number, episode in enumerate(dataset):
        expected = [truth.picture('wrist', number, step) for step in range(truth.LENGTHS[number])]
        assert (
            np.abs(episode.transition_batch.observation['wrist'] - np.array(expected, int)).mean((1, 2)).max()
            < 8
        )


def test_other_losses_are_named(tmp_path):
    episodes = [varied(0, info={SPLIT: 'test'}), varied(1, return_=7.0), varied(2, info={SPLIT: 'test'})]
    episodes[1] = dataclasses.replace(episodes[1], solved=None)
    with pytest.warns(UserWarning, match='returns that are not.*; solved flags.*; splits whose'):
        write(episodes, tmp_path)


@pytest.mark.parametrize('video', [False, True])
def test_an_interruption_keeps_whole_episodes(tmp_path, video):
    with pytest.raises(et.UsageError, match='Episode 2 .* observation/pixels is absent'):
        write([varied(0), varied(1), varied(2, has_camera=False)], tmp_path / 'set', video=video)
    assert [len(each) for each in et.read_episodes(tmp_path / 'set')] == [4, 4]


@pytest.mark.parametrize(
    ('observations', 'options', 'message'),
    [
        ({'a.b': np.ones(2), 'a': {'b': np.ones(2)}}, {}, 'both be the feature observation.a.b'),
        (np.ones((2, 2), complex), {}, 'dtype complex128'),
        (np.ones((2, 0)), {}, r'shape \(0,\)'),
        (np.ones(2), {'fps': 0}, 'fps must be'),
        (np.ones(2), {'vidoe': True}, "Did you mean 'video'"),
    ],
)
def test_refusals_leave_nothing(tmp_path, observations, options, message):
    with pytest.raises(et.UsageError, match=message):
        write([et.Episode.from_arrays(observations, [0, 1], [0, 1])], tmp_path / 'set', **options)
    assert not any(tmp_path.iterdir())


def test_overwriting(tmp_path):
    write([varied(0)], path := tmp_path / 'set', video=True)
    write([varied(0), varied(1)], path, overwrite=True)
    assert et.open_dataset(path).n_episodes == 2 and not (path / 'videos').exists()
    for output in (path, path / 'data'):
        with pytest.raises(et.UsageError, match='would replace the input'):
            write(et.open_dataset(path), output, overwrite=True)
    (path / 'notes.txt').write_text('Mine')
    with pytest.raises(et.UsageError, match='holds .*notes.txt'):
        write([varied(0)], path, overwrite=True)


def test_features_that_were_edited_go_by_their_names(tmp_path):
    root = shutil.copytree(SAMPLES / 'ours_version_1', tmp_path / 'set')
    info = json.loads((root / 'meta/info.json').read_text())
    del info['features']['observation.note']
    (root / 'meta/info.json').write_text(json.dumps(info))
    assert 'arm.joints' in next(et.read_episodes(root)).transition_batch.observation


@pytest.mark.skipif(
    'LEROBOT_PYTHON' not in os.environ, reason='LEROBOT_PYTHON must name a Python with lerobot'
)
def test_lerobot_and_we_read_the_same(tmp_path, small_files):
    write([varied(number, 3 + number) for number in range(5)], tmp_path / 'images')
    write([varied(number, 3 + number) for number in range(5)], tmp_path / 'odd', video=True, fps=29.97)
    write(et.open_dataset(SAMPLES / 'v21'), tmp_path / 'video', video=True)
    for name in ('v30', 'v30_h264'):
        shutil.copytree(SAMPLES / name, tmp_path / name)
    folders = list(tmp_path.iterdir())
    environment = os.environ | {'HF_HUB_OFFLINE': '1', 'HF_HOME': str(tmp_path / 'cache')}
    script = [os.environ['LEROBOT_PYTHON'], HERE / 'load_with_lerobot.py', *folders]
    subprocess.run(script, env=environment, check=True)
    for folder in folders:
        theirs, dataset = np.load(f'{folder}.npz'), et.open_dataset(folder)
        assert theirs['action:std'].shape == (2,)
        for role in ('observation', 'action', 'reward'):
            for name in dataset.columns.get(role, ()):
                parts = et.read_episodes(folder, columns={role: name})
                ours = np.concatenate([getattr(each.transition_batch, role) for each in parts])
                if ours.dtype.kind == 'U':
                    assert ours.tolist() == theirs['task' if name == 'task_index' else name].tolist()
                elif '.images.' in name:  # Two releases of FFmpeg may round colours differently.
                    assert np.abs(ours - 255 * theirs[name].transpose(0, 2, 3, 1)).max() < 3
                else:
                    np.testing.assert_allclose(ours.reshape(theirs[name].shape), theirs[name], 1e-6)
