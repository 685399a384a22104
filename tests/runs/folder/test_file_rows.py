"""Checkpoints leave out the rows that came from files."""

import itertools
import pathlib
import shutil
import zlib

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.runs.folder.data_intake import DataIntake, changed_files
from episodic_trainer.support.archive import read_archive
from episodic_trainer.support.versions import VersionError, check_version

WIDTH, LENGTH = 4096, 10
EPISODE_BYTES = 4 * WIDTH * LENGTH
SIGNATURE = et.NetworkSignature(et.TensorSignature((WIDTH,)), {'value': et.TensorSignature((1,))})


def episode(seed):
    rng = np.random.default_rng(seed)
    observations = rng.random((LENGTH + 1, WIDTH), np.float32)
    return et.Episode.from_arrays(observations, np.zeros(LENGTH), rng.random(LENGTH), solved=bool(seed % 3))


def write(path, seeds):
    path.parent.mkdir(exist_ok=True)
    steps = pytree.concatenate([episode(seed).transition_batch for seed in seeds])
    ends = np.arange(len(steps.reward)) % LENGTH == LENGTH - 1
    np.savez(path, observations=steps.observation, actions=steps.action, rewards=steps.reward, terminals=ends)


class Checksum:
    """A learner whose one weight depends on every byte that it has been shown, in order."""

    signature = SIGNATURE

    def __init__(self):
        self.total = 0

    def _see(self, batch):
        for leaf in pytree.leaves((batch.input, batch.target)):
            self.total = zlib.crc32(np.ascontiguousarray(leaf), self.total)

    def train_chunks(self, chunks, batch_size, chunk_steps, feedback):
        for chunk in chunks:
            self._see(chunk)
            if feedback:
                feedback(chunk.input[:, 0])
        return {'loss': self.total}

    def evaluate(self, batches):
        for batch in batches:
            self._see(batch)
        return {'loss': self.total}

    def predictor(self):
        return self

    def get_state(self):
        return {'total': self.total}

    def set_state(self, state):
        self.total = state['total']


def train(folder, n_epochs, *, plays=False, demonstrations_fn=None, names=('',), **options):
    dataset = et.open_dataset(folder.parent / 'data')
    options = {'target': et.target_reward, 'batch_size': 8, 'n_steps_per_epoch': 4, 'seed': 0} | options
    trainers = {
        name: et.SupervisedTrainer(
            SIGNATURE, demonstrations=demonstrations_fn and demonstrations_fn(iter(dataset)), **options
        )
        for name in names
    }
    run = et.Run(
        trainers,
        {name: Checksum() for name in names},
        (lambda _, seed: [episode(seed)]) if plays else None,
        folder,
        fill_fn=DataIntake(dataset.read, dataset, None, not plays, demonstrations_fn is not None),
        n_epochs=n_epochs,
        progress=False,
        tensorboard=False,
    )
    run.run()
    return run


def totals(run):
    return [network.total for network in run.network.values()]


def episodes_saved(run):
    files = [run.folder.checkpoints.files()[0], *run.folder.path.glob('checkpoints/rows/*')]
    return round(sum(each.stat().st_size for each in files) / EPISODE_BYTES)


def halves(episode):
    return [episode.with_steps(observation=episode.transition_batch.observation / n) for n in (1, 2)]


def noisy(rows):
    """Most episodes stay as they are, among them the first."""
    return rows.replace(input=rows.input + np.random.random()) if rows.input[0, 0] < 0.5 else rows


def numbering():
    numbers = itertools.count()
    return lambda episode: episode.transition_batch.observation + next(numbers)


class Counting:
    n_calls = 0

    def __call__(self, rows):
        self.n_calls += 1
        return rows.replace(input=rows.input + self.n_calls)

    def get_state(self):
        return {'n_calls': self.n_calls}

    def set_state(self, state):
        self.n_calls = state['n_calls']


def doubled(episodes):
    return et.sqil(each for episode in episodes for each in halves(episode))


@pytest.mark.parametrize(
    ('options', 'n_saved'),
    [
        (lambda: {'validation_fraction': 0.3, 'priority_exponent': 0.6, 'names': ('agent', 'model')}, 0),
        (lambda: {'replay_buffer_directory': 'scratch', 'prepare': halves}, 0),
        (lambda: {'plays': True, 'replay_buffer_capacity': 85, 'replay_buffer_compression': 'lz4'}, 3),
        (
            lambda: {
                'plays': True,
                'replay_buffer_capacity': 85,
                'replay_buffer_sampling_hierarchy': [lambda episode: bool(episode.return_ > 5)],
            },
            3,
        ),
        (lambda: {'plays': True, 'demonstrations_fn': et.sqil}, 3),
        (lambda: {'plays': True, 'demonstrations_fn': doubled}, 19),
        (lambda: {'transform': noisy}, 8),
        (lambda: {'transform': Counting()}, 8),
        (lambda: {'input': numbering()}, 8),
    ],
)
def test_only_rows_that_cannot_be_made_again_are_saved(tmp_path, monkeypatch, options, n_saved):
    monkeypatch.setattr('episodic_trainer.runs.folder.row_files._SMALL_BYTES', 2 * EPISODE_BYTES)
    monkeypatch.chdir(tmp_path)
    write(tmp_path / 'data/a.npz', range(8))
    whole = train(tmp_path / 'whole', 3, **options())
    for n_epochs in (1, 2, 3):
        resumed = train(tmp_path / 'resumed', n_epochs, **options())
    assert totals(resumed) == totals(whole)
    assert episodes_saved(resumed) == episodes_saved(whole) == n_saved


def test_rows_return_to_their_places_after_the_files_grow_and_change_order(tmp_path):
    write(tmp_path / 'data/b.npz', [1, 2, 1])
    train(tmp_path / 'run', 1, plays=True)
    write(tmp_path / 'data/a.npz', [3, 2])
    before = train(tmp_path / 'run', 2, plays=True)
    (tmp_path / 'data/a.npz').rename(tmp_path / 'data/c.npz')
    after = train(tmp_path / 'run', 2, plays=True)
    [rows] = after.trainer[''].replay_buffer.scan(999)
    np.testing.assert_equal([rows], list(before.trainer[''].replay_buffer.scan(999)))
    starts = rows['input'][::LENGTH, 0][[0, 1, 2, 4, 5]]
    assert starts.tolist() == [episode(n).transition_batch.observation[0, 0] for n in (1, 2, 1, 3, 2)]
    assert episodes_saved(after) == 2


def test_other_rows_are_refused_and_a_saved_trainer_is_whole(tmp_path):
    write(tmp_path / 'data/a.npz', range(3))
    run = train(tmp_path / 'run', 1)
    with pytest.raises(et.DataError, match=r'(?s)3 episodes they now come out differently.*--init_from'):
        train(tmp_path / 'run', 2, target=et.target_return)
    run.trainer[''].save(tmp_path / 'trainer.ckpt')
    shutil.rmtree(tmp_path / 'data')
    trainer = et.SupervisedTrainer(SIGNATURE)
    trainer.restore(tmp_path / 'trainer.ckpt')
    np.testing.assert_equal(vars(trainer.sample(8)), vars(run.trainer[''].sample()))
    with pytest.raises(et.UsageError, match='lacks the rows that came from files'):
        trainer.set_state(run.folder.checkpoints.read()['trainers'][''])


@pytest.mark.filterwarnings("ignore:LeRobot's format has no place")
def test_a_missing_file_deep_inside_a_dataset_is_named(tmp_path):
    et.write_episodes([episode(0)], tmp_path / 'data', format='lerobot')
    run = train(tmp_path / 'run', 1)
    [file] = tmp_path.glob('data/data/*/*.parquet')
    file.unlink()
    assert (
        changed_files(run.folder.checkpoints, lambda: et.open_dataset(tmp_path / 'data')) == f'Gone: {file}.'
    )


@pytest.mark.parametrize('version', [2, 3])
def test_stored_runs_resume_and_need_their_data_only_for_that(command, tmp_path, version):
    shutil.copytree(pathlib.Path(__file__).parent / 'from_files', tmp_path, dirs_exist_ok=True)
    folder = f'version_{version}'
    saved = read_archive(f'{folder}/checkpoints/epoch-000001.ckpt', 'checkpoint', ('trainers', ''))
    assert saved['version'] == version
    if version == 3:
        with pytest.raises(VersionError):  # As the release before does.
            check_version('The saved trainer', saved['version'], 2)
    et.load_config([f'{folder}/config.gin'])
    run = et.Experiment().build_run(folder, n_epochs=2)
    run.run()
    assert next(run.trainer.replay_buffer.scan(9))['input'].ravel().tolist() == [10, 11, 20, 21, 22]
    (tmp_path / 'logs/b.csv').unlink()
    with pytest.raises(et.DataError, match=f'Gone: {tmp_path}/logs/b.csv'):
        et.Experiment().build_run(folder).run()
    resume = ['train', f'{folder}/config.gin', '--output_dir', folder]
    shutil.rmtree('logs')
    assert f'Gone: {tmp_path}/logs/a.csv, {tmp_path}/logs/b.csv' in command(*resume, status=2).err
    command('report', folder, '--output', 'page.html')
    gin.clear_config()
    assert et.load_network(folder).predict([10])['value'] == run.network.predict([10])['value']
