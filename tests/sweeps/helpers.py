"""Sweeps of the toy, and ways to watch their processes."""

import pathlib
import shutil
import subprocess
import sys
import time

import psutil

TINY = """
Experiment.env = 'CartPole-v1'
Experiment.agent = @explore/PolicyAgent()
explore/PolicyAgent.epsilon = 0.5
Experiment.episodes_per_epoch = 2
Experiment.evaluation_episodes = 2
SupervisedTrainer.target = {'qualities': @target_action_return}
SupervisedTrainer.mask = @mask_action_taken
SupervisedTrainer.n_steps_per_epoch = 3
mlp.hidden_sizes = (4,)
KerasNetwork.jit_compile = False
Run.n_epochs = 3
"""


def write_toy_sweep(folder, *lines):
    """Writes sweep.gin, beside a base config and the module that it imports."""
    folder.mkdir(exist_ok=True)
    shutil.copy(pathlib.Path(__file__).with_name('toy.py'), folder / 'toy_module.py')
    (folder / 'base.gin').write_text('import toy_module\nRun.n_epochs = 3\ntoy.height = 1\n')
    usual = [
        "Sweep.base = 'base.gin'",
        "Sweep.metric = 'score'",
        'Sweep.seeds = 1',
        'Sweep.check_seconds = 0',
    ]
    (folder / 'sweep.gin').write_text('\n'.join([*usual, *lines]))
    return folder / 'sweep.gin'


def starts(output_dir):
    """Returns, for each toy trial's folder, the process id and thread limit of each of its starts."""
    return {
        path.parent: [tuple(map(int, line.split())) for line in path.read_text().splitlines()]
        for path in pathlib.Path(output_dir).glob('trials/*/*/starts')
    }


def start_sweep(*arguments):
    command = [sys.executable, '-m', 'episodic_trainer', 'sweep', *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def wait_for_epochs(output_dir, n_trials):
    paths = lambda: pathlib.Path(output_dir).glob('trials/*/*/metrics.jsonl')  # noqa: E731
    wait_until(lambda: sum(bool(path.read_text()) for path in paths()) >= n_trials)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
