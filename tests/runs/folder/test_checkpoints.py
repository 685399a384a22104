import shutil

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.support import archive
from tests.runs.test_run import build, collect, metrics, parts, scripted
from tests.runs.test_surviving import CONFIG


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
    """A run of three epochs whose first is the best, and the weights after each."""
    folder, params = tmp_path_factory.mktemp('run'), {}
    options = {'evaluate_fn': scripted([5, 1, 2]), 'n_epochs': 3, 'checkpoint_share': 1}
    note = [lambda run, _: params.update({run.epoch: run.network.params})]
    et.Run(*parts(), collect, folder, callbacks=note, **options).run()
    return folder, params


def set_aside(folder):
    shutil.copy(folder / 'set_aside/metrics.log', folder / 'set_aside/metrics.jsonl')
    return metrics(folder / 'set_aside')


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob('*') if path.is_file()}


def test_any_checkpoint_loads_under_any_name(trained, tmp_path):
    folder, params = trained
    for name, epoch in {'best-000001': 1, 'epoch-000002': 2}.items():
        copy = shutil.copy(folder / f'checkpoints/{name}.ckpt', tmp_path / 'my model (1).bin')
        np.testing.assert_equal(et.load_network(copy).params, params[epoch])
    np.testing.assert_equal(et.load_network(folder / 'checkpoints').params, params[3])
    with pytest.raises(et.DataError, match='Its folder has: best-000001.ckpt, epoch-000002.ckpt'):
        et.load_network(folder / 'checkpoints/epoch-000001.ckpt')


@pytest.mark.parametrize('fate', ['only best', 'only metrics', 'damaged', 'newer'])
def test_what_cannot_be_resumed_is_left_as_it_is(trained, tmp_path, monkeypatch, fate):
    folder = shutil.copytree(trained[0], tmp_path / 'run')
    for path in folder.glob('checkpoints/*' if fate == 'only metrics' else 'checkpoints/epoch-*'):
        path.unlink()
        if fate == 'damaged':
            path.write_bytes(b'half a file')
        elif fate == 'newer':
            with monkeypatch.context() as patch:
                patch.setattr(archive, 'VERSION', 99)
                archive.write_archive(path, 'checkpoint', {})
    before = contents(folder)
    offer = 'CHECKPOINT' if fate == 'only metrics' else '.*best-000001.ckpt'
    with pytest.raises(et.DataError, match=f'--init_from {offer}'):
        build(folder, 1).run()
    assert contents(folder) == before
    if fate == 'only best':
        for best in (False, True):
            np.testing.assert_equal(et.load_network(folder, best=best).params, trained[1][1])


def test_a_run_that_ends_between_its_first_best_and_its_first_checkpoint_starts_again(tmp_path, monkeypatch):
    def write(path, *arguments):
        if path.name.startswith('epoch'):
            raise KeyError
        archive.write_archive(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr('episodic_trainer.runs.folder.checkpoints.write_archive', write)
        build(tmp_path, 1).run()
    first = metrics(tmp_path)
    build(tmp_path, 1).run()
    assert metrics(tmp_path) == set_aside(tmp_path) == first
    assert (tmp_path / 'set_aside/best-000001.ckpt').exists()


@pytest.mark.parametrize(('planned', 'is_finished'), [(1, True), (2, False)])
def test_metrics_alone_of_an_old_run_are_results_if_it_had_finished(tmp_path, planned, is_finished):
    (tmp_path / 'config.gin').write_text(f'Run.n_epochs = {planned}')
    (tmp_path / 'metrics.jsonl').write_text('{"epoch": 1}\n')
    assert RunFolder(tmp_path).has_results() == is_finished


def test_a_resume_sets_aside_the_damaged_checkpoint_that_it_passes_over(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / 'run')
    (folder / 'checkpoints/epoch-000003.ckpt').write_bytes(b'half a file')
    with pytest.warns(UserWarning, match='epoch-000002.ckpt'):
        build(folder, 3).run()
    assert (folder / 'set_aside/epoch-000003.ckpt').read_bytes() == b'half a file'
    assert set_aside(folder) == metrics(trained[0])[2:]


def test_commands_take_a_checkpoint_in_its_run_or_alone(command, tmp_path):
    command('train', CONFIG, '--output_dir', 'run', '--epochs', 1)
    [best] = tmp_path.glob('run/checkpoints/best-*')
    shutil.copy(best, 'sent.ckpt')
    results = {
        command('evaluate', each, '--n_episodes', 2, '--json').out for each in ('run', best, 'sent.ckpt')
    }
    assert len(results) == 1
    command('export', best, '--format', 'keras')
    assert (tmp_path / 'run/exports/network_best-000001.keras').exists()
