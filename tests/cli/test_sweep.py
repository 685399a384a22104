import os
import pathlib
import signal

import pytest

import episodic_trainer as et
from episodic_trainer.runs.folder.run_folder import RunFolder
from tests.sweeps.helpers import (
    TINY,
    is_gone,
    start_sweep,
    starts,
    wait_for_epochs,
    wait_until,
    write_toy_sweep,
)

HOOKS = """
import os
import time

import gin


@gin.configurable
def hold(run, metrics):
    while run.epoch == 2 and os.path.exists('hold'):
        time.sleep(0.02)
"""


def untimed(folder):
    return [
        {k: v for k, v in x.items() if not k.startswith('time/')} for x in RunFolder(folder).read_metrics()
    ]


def test_a_killed_sweep_of_real_runs_finishes_and_its_winner_trains_from_anywhere(command, monkeypatch):
    project = pathlib.Path('project')
    project.mkdir()
    (project / 'sweep_hooks.py').write_text(HOOKS)
    (project / 'tiny.gin').write_text(
        f'import sweep_hooks\n{TINY}Run.callbacks = [@hold]\nRun.checkpoint_share = 1'
    )
    (project / 'it.gin').write_text(
        "Sweep.base = 'tiny'\nSweep.seeds = 1\nSweep.metric = 'train/loss'\n"
        "Sweep.grid = {'KerasNetwork.optimizer': [@fast/SGD()], 'fast/SGD.learning_rate': [0.01]}"
    )
    arguments = ['project/it.gin', '--workers', 1, '--seed', 4, '--epochs', 4]
    pathlib.Path('hold').touch()
    with start_sweep(*arguments) as process:
        wait_until(lambda: process.poll() is not None or list(pathlib.Path().glob('runs/**/epoch-*.ckpt')))
        process.kill()
        assert 'Checking the settings.\n1 trial' in process.communicate()[0]
    os.remove('hold')

    printed = command('sweep', *arguments).out
    assert 'Resuming the sweep in runs/sweeps/it' in printed and 'runs/sweeps/it/report.html' in printed
    (good,) = et.read_sweep(pathlib.Path('runs/sweeps/it').absolute()).best.trials
    assert (good.seed, good.status) == (4, 'finished')
    assert 'Resuming' in (good.folder / 'train.log').read_text()

    os.mkdir('elsewhere')
    monkeypatch.chdir('elsewhere')
    command('train', '../runs/sweeps/it/best.gin', '--output_dir', 'again')
    assert len(untimed('again')) == 4
    assert untimed('again') == untimed(good.folder)


@pytest.mark.parametrize('number', [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_trials_end_with_their_sweep_and_a_second_sweep_is_refused(command, number):
    arguments = [
        write_toy_sweep(pathlib.Path('project'), 'Sweep.seeds = 2'),
        '--output_dir=out',
        '--workers=1',
    ]
    pathlib.Path('hold').touch()
    with start_sweep(*arguments) as process:
        try:
            wait_for_epochs('out', 1)
            assert 'Another sweep is running in out' in command('sweep', *arguments, status=2).err
        finally:
            process.send_signal(number)
            process.communicate()
    assert process.returncode == (130 if number == signal.SIGTERM else -number)
    ((folder, [(pid, _)]),) = starts('out').items()
    wait_until(lambda: is_gone(pid))
    assert (folder / 'saved').exists() == (number == signal.SIGTERM)
    assert [each.status for each in et.read_sweep('out').settings[0].trials] == ['waiting', 'waiting']


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ([], 'sweeps/sparse_reward'),
        (['cartpole'], 'describes no sweep'),
        (['sweeps/sparse_reward', '--workers=0'], '--workers must be'),
        (['sweeps/sparse_reward', '--seed=1', '--gin_param=Sweep.seeds=[3]'], 'Sweep.seeds lists them'),
        (['sweeps/sparse_reward', '--gin_param=mlp.output_zero_init=True'], 'but Sweep.grid varies it'),
    ],
    ids=['nothing', 'train config', 'workers', 'seed', 'overruled'],
)
def test_mistakes_on_the_command_line(command, arguments, message):
    assert message in command('sweep', *arguments, status=2).err
