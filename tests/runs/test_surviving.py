import os
import pathlib
import shutil
import subprocess
import sys

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.cli.main import main
from episodic_trainer.runs.folder.run_folder import RunFolder

HERE = pathlib.Path(__file__).parent
CONFIG = HERE / 'stored/version_1/config.gin'
"""Dropout, priorities, a hierarchy, a full buffer, both kinds of statistics, and averaged weights."""


def results(folder):
    folder = RunFolder(folder)
    lines = [{k: v for k, v in line.items() if not k.startswith('time/')} for line in folder.read_metrics()]
    state, best = folder.checkpoints.read(), folder.checkpoints.read(best=True)
    for each in (state, best):
        del each['networks']['']['recipe']  # Keras numbers its layers through the process.
    return lines, state, best


@pytest.mark.skipif(sys.platform != 'linux', reason='forks after importing TensorFlow')
def test_a_run_on_workers_killed_at_any_moment_ends_as_one_left_alone(tmp_path):
    arguments = [
        str(CONFIG),
        '--epochs=30',
        '--gin_param=Run.collect_steps=60',
        '--gin_param=Run.checkpoint_share=1',
    ]
    killed = subprocess.run(
        [sys.executable, HERE / 'killing.py', tmp_path / 'killed', *arguments, '--workers=2'],
        env=os.environ | {'PYTHONPATH': str(HERE.parents[1])},
        capture_output=True,
        text=True,
    )
    endings = ['starting -9', 'running -9', 'running 130', 'running -9', 'saving True', 'finishing 0']
    assert killed.stdout.splitlines() == endings, killed.stderr
    assert 'Traceback' not in killed.stderr
    assert 'Warning' not in killed.stderr
    assert main(['train', *arguments, '--output_dir', str(tmp_path / 'whole')]) == 0
    np.testing.assert_equal(results(tmp_path / 'killed'), results(tmp_path / 'whole'))
    assert len(results(tmp_path / 'killed')[0]) == 30
    assert sorted(os.listdir(tmp_path / 'killed/checkpoints')) == sorted(
        os.listdir(tmp_path / 'whole/checkpoints')
    )


@pytest.mark.xdist_group('ray')
def test_a_run_on_ray_equals_one_in_this_process(tmp_path, ray_cluster):
    for name, flags in {'ray': ['--workers=2', f'--ray_address={ray_cluster.address}'], 'here': []}.items():
        gin.clear_config()
        assert main(['train', str(CONFIG), '--output_dir', str(tmp_path / name), *flags]) == 0
    np.testing.assert_equal(results(tmp_path / 'ray'), results(tmp_path / 'here'))


@pytest.mark.parametrize('stored', sorted(HERE.glob('stored/*/')), ids=lambda path: path.name)
def test_stored_runs_keep_opening(stored, tmp_path):
    """Never change these folders. Add one whenever a format changes."""
    expected = np.load(stored / 'expected.npz')
    for model in [et.load_network(stored), *map(et.load_predictor, stored.glob('exports/*'))]:
        outputs = model.predict(expected['observations'])
        for head in ('policy', 'value'):
            np.testing.assert_allclose(outputs[head], expected[head], rtol=1e-4, atol=1e-5)
    for path in stored.glob('checkpoints/*'):
        assert et.load_network(path).n_steps == 16 * int(path.stem[-1])

    folder = shutil.copytree(stored, tmp_path / 'run')
    et.load_config([str(folder / 'config.gin')])
    run = et.Experiment().build_run(folder)
    before = run.run()  # It is finished, so this only restores it.
    rows = np.concatenate([part['input'] for part in run.trainer.replay_buffer.scan(999)])
    assert sorted(rows.tolist()) == sorted(expected['rows'].tolist())

    gin.clear_config()
    assert main(['train', str(folder / 'config.gin'), '--output_dir', str(folder), '--epochs=3']) == 0
    *_, kept, new = RunFolder(folder).read_metrics()
    assert kept == before
    assert (new['epoch'], new['replay/episodes']) == (3, before['replay/episodes'] + 4)
    assert main(['evaluate', str(folder), '--n_episodes=1']) == main(['report', str(folder)]) == 0
