"""Checkpoints share files of rows."""

import os
import pathlib
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.parallel.cluster import connect
from episodic_trainer.runs.checkpointer import SaveTime
from episodic_trainer.runs.folder import row_files
from episodic_trainer.runs.folder.checkpoints import Checkpoints, RowCost
from episodic_trainer.support.archive import read_archive, write_archive
from tests.runs.folder.light_runs import SMALL_LIMITS, build, episode, outcome

HERE = pathlib.Path(__file__).parent


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    for name, value in SMALL_LIMITS.items():
        monkeypatch.setattr(row_files, name, value)


def files(folder):
    return sorted(folder.glob('checkpoints/rows/*'))


def n_rows(paths):
    return sum(len(row_files.unpacked(read_archive(path, 'file of rows', ('slots',)))) for path in paths)


@pytest.mark.skipif(sys.platform != 'linux', reason='forks')
def test_a_kill_at_any_file_operation_resumes_exactly(tmp_path):
    result = subprocess.run(
        [sys.executable, '-W', 'error::UserWarning', HERE / 'light_runs.py', tmp_path],
        env=os.environ | {'PYTHONPATH': str(HERE.parents[2])},
        capture_output=True,
        text=True,
    )
    assert not result.returncode, result.stderr
    assert int(result.stdout) > 20


def test_each_row_is_written_once_however_many_checkpoints_and_resumes(tmp_path):
    for n_epochs in (2, 3, 5):
        build(tmp_path, n_epochs, run={'keep_checkpoints': 9}, replay_buffer_capacity=999).run()
    assert [n_rows([path]) for path in files(tmp_path)] == [15] * 5
    assert len(list(tmp_path.glob('checkpoints/epoch-*'))) == 5


@pytest.mark.parametrize('eviction', ['fullest', 'oldest'])
def test_the_files_stay_few_and_at_most_half_dead(tmp_path, eviction):
    buffer = et.HierarchicalReplayBuffer(et.TensorSignature((8,), 'int64'), 400, 1, eviction=eviction)
    checkpoints, rng, n_written = Checkpoints(tmp_path), np.random.default_rng(0), 0
    for epoch in range(1, 41):
        for level, n in enumerate([4, rng.choice([1, 150])]):
            buffer.add(np.full((n, 8), buffer.n_added) + np.arange(n)[:, None], [level])
        n_written += checkpoints.write({'epoch': epoch, 'buffer': buffer.get_state()}, None, 1).n_written / 64
        assert n_rows(files(tmp_path)) <= 2 * len(buffer)
        assert len(files(tmp_path)) <= 16
    assert n_written < 1.3 * buffer.n_added
    restored = et.HierarchicalReplayBuffer(None, 400, 1, eviction=eviction)
    restored.set_state(pickle.loads(pickle.dumps(Checkpoints(tmp_path).read(('buffer',)))))
    np.testing.assert_equal(restored.get_state(), buffer.get_state())
    np.testing.assert_array_equal(restored.get_state()['columns'][0][:, 0], restored.get_state()['serial'])


def test_rows_come_back_into_any_storage_in_a_moved_folder(tmp_path):
    def options():
        demonstrations = et.Demonstrations([episode(0, 20, 'shown')])
        return {'priority_exponent': 0.5, 'demonstrations': demonstrations}

    storages = [{'replay_buffer_compression': 'lz4'}, {'replay_buffer_directory': tmp_path / 'scratch'}, {}]
    for n_epochs, storage in enumerate([*storages, storages[0], {}], 1):
        resumed = outcome(build(tmp_path / str(n_epochs), n_epochs, **options(), **storage))
        (tmp_path / str(n_epochs)).rename(tmp_path / str(n_epochs + 1))
    assert resumed == outcome(build(tmp_path / 'whole', 5, **options()))


@pytest.mark.xdist_group('ray')
def test_a_services_rows_are_written_once_too(tmp_path, ray_cluster):
    with connect(ray_cluster.address), et.ReplayService(None, 999, 1, compression='lz4') as service:
        for n_epochs in (2, 3):
            run = build(tmp_path / 'run', n_epochs, replay_buffer=service, replay_buffer_capacity=10**6)
            resumed = outcome(run)
    assert [n_rows([path]) for path in files(tmp_path / 'run')] == [15] * 3
    assert resumed == outcome(build(tmp_path / 'whole', 3, replay_buffer_capacity=999))


@pytest.mark.parametrize('harm', ['missing', 'flipped', 'swapped'])
def test_a_harmed_file_sends_a_resume_back_to_a_checkpoint_that_does_not_need_it(tmp_path, harm):
    folder, roomy = tmp_path / 'run', {'replay_buffer_capacity': 999}
    build(folder, 3, **roomy).run()
    first, _, last = files(folder)
    if harm == 'missing':
        last.unlink()
    else:
        content = last.read_bytes()
        last.write_bytes(
            first.read_bytes() if harm == 'swapped' else content[:3000] + b'oops' + content[3004:]
        )
    with pytest.warns(
        UserWarning, match=f'000003.ckpt has its networks.*{last.name}.*before it, epoch-000002'
    ):
        assert outcome(build(folder, 4, **roomy)) == outcome(build(tmp_path / 'whole', 4, **roomy))
    assert (folder / 'set_aside/rows' / last.name).exists() == (harm != 'missing')

    first.unlink()
    before = sorted(folder.rglob('*'))
    with pytest.raises(et.DataError, match=f'(?s){first.name}.*--init_from'):
        build(folder, 5, **roomy).run()
    assert sorted(folder.rglob('*')) == before
    assert Checkpoints(folder).read_latest(('epoch',)) == 4


def test_files_that_are_lost_during_a_run_are_written_again(tmp_path):
    def lose(run, _):
        shutil.rmtree(run.folder.path / 'checkpoints/rows', ignore_errors=True)

    expected = outcome(build(tmp_path, 3, run={'callbacks': [lose]}))
    assert outcome(build(tmp_path, 3)) == expected


def test_going_back_and_playing_otherwise_leaves_no_stale_rows(tmp_path):
    build(tmp_path, 3).run()
    (tmp_path / 'checkpoints/epoch-000003.ckpt').unlink()
    expected = outcome(build(tmp_path, 3, lambda *_: [episode(7, 1, 'rare'), episode(8, 14, 'common')]))
    assert outcome(build(tmp_path, 3)) == expected


def test_rows_that_a_callback_rewrites_are_saved_again_and_its_own_saves_are_whole(tmp_path):
    def relabel(run, _):
        state = run.trainer.replay_buffer.get_state()
        state['columns'][0] += 1
        run.trainer.replay_buffer.set_state(state)
        run.trainer.save(tmp_path / 'trainer.ckpt')

    for n_epochs in (1, 3):
        run = build(tmp_path / 'run', n_epochs, run={'callbacks': [relabel]})
        expected = outcome(run)
    assert outcome(build(tmp_path / 'run', 3)) == expected
    shutil.rmtree(tmp_path / 'run')
    trainer = build(tmp_path / 'other', 1).trainer
    trainer.restore(tmp_path / 'trainer.ckpt')
    np.testing.assert_equal(trainer.get_state(), run.trainer.get_state())
    assert trainer.replay_buffer.get_state()['version'] == 2


def test_a_state_that_is_kept_for_later_keeps_its_rows(tmp_path):
    buffer, rows = et.UniformReplayBuffer(None, 400), np.arange(3200).reshape(400, 8)
    buffer.add(rows)
    state = {'hook': buffer.get_state()}
    for epoch in (1, 2, 3):
        Checkpoints(tmp_path).write({'epoch': epoch, 'hook': state['hook']}, None, 1)
        state = Checkpoints(tmp_path).read()
    buffer = et.UniformReplayBuffer(None, 400)
    buffer.set_state(state['hook'])
    np.testing.assert_array_equal(next(buffer.scan(400)), rows)


def test_a_state_that_a_user_asks_for_is_plain_arrays(tmp_path):
    run = build(tmp_path, 1, replay_buffer_compression='lz4')
    run.run()
    leaves = pytree.leaves(run.trainer.replay_buffer.get_state()['columns'])
    assert [leaf.dtype for leaf in leaves] == [np.int64, np.uint8, np.float32]


def test_a_checkpoint_names_no_file_outside_its_rows(tmp_path):
    build(tmp_path, 1).run()
    state = read_archive(path := tmp_path / 'checkpoints/epoch-000001.ckpt', 'checkpoint')
    saved = state['trainers']['']['parts']['replay']
    with pytest.raises(et.DataError, match='checkpoints/rows'):
        et.HierarchicalReplayBuffer(None, 24, 1).set_state(
            saved | {'serial': np.arange(15), 'slots': np.arange(15)}
        )
    for names, message in [(['../best-000001.ckpt'], 'not the name'), ([], 'lack some')]:
        saved['replay_row_files'] = names
        write_archive(path, 'checkpoint', state)
        with pytest.raises(et.DataError, match=message):
            build(tmp_path, 2).run()


def test_a_stored_run_with_files_of_rows_resumes(tmp_path):
    folder = shutil.copytree(HERE / 'fixtures/row_files', tmp_path / 'run')
    options = {'priority_exponent': 0.5, 'replay_buffer_compression': 'lz4'}
    assert outcome(build(folder, 3, **options)) == outcome(build(tmp_path / 'whole', 3, **options))


def test_a_save_is_expected_to_take_the_time_for_its_epochs_rows():
    time = SaveTime()
    time.note(2.5, RowCost(2e9, 2e9, 2.0), n_epochs=1)
    assert time.expected(1) == time.expected(9) == pytest.approx(2.5)
    time.note(0.52, RowCost(1e7, 2e9, 0.02), n_epochs=5)
    assert [time.expected(n) for n in (5, 100, 10**6)] == pytest.approx([0.52, 0.71, 2.51])


def test_the_first_save_is_expected_to_take_time_only_for_new_rows(tmp_path):
    expected = []
    options = {
        'checkpoint_share': 0,
        'callbacks': [lambda run, _: expected.append(run._checkpointer.seconds_per_save)],
    }
    for n_epochs, n_rows in (1, 40_000), (2, 1):
        episodes = [episode(0, n_rows)]
        build(tmp_path, n_epochs, lambda *_, x=episodes: x, options, replay_buffer_capacity=10**5).run()
    all_rows = 40_000 * 65 * 4 * 4e-9  # At 4 s for each GB.
    assert expected[0] == pytest.approx(all_rows, rel=0.1)
    assert expected[1] < 0.1 * all_rows
