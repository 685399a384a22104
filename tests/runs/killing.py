"""Usage: killing.py FOLDER ARGUMENT...  Trains in FOLDER, killing the run again and again until it ends.

Each attempt is forked from this process, which has imported TensorFlow and never used it, to save time.
It prints how each one ended.
"""

import itertools
import os
import pathlib
import random
import signal
import sys
import time

import keras  # noqa: F401

from episodic_trainer.cli.main import main

folder, arguments, rng = pathlib.Path(sys.argv[1]), sys.argv[2:], random.Random(0)


def n_epochs():
    return (folder / 'metrics.jsonl').read_bytes().count(b'\n') if (folder / 'metrics.jsonl').exists() else 0


def is_saving():
    return any(folder.glob('checkpoints/.epoch*.partial'))


def attempt(number, moment):
    """Sends the signal `number` once `moment()` has come, and returns the exit status."""
    if not (pid := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os._exit(main(['train', *arguments, '--output_dir', str(folder)]))
    while not (ending := os.waitpid(pid, os.WNOHANG))[0]:
        if moment():
            os.kill(pid, number)
            ending = os.waitpid(pid, 0)
            break
        time.sleep(0.0002)
    return os.waitstatus_to_exitcode(ending[1])


def some_time_after_an_epoch():
    before, delay = n_epochs(), rng.uniform(0, 0.1)
    return lambda: n_epochs() > before and not time.sleep(delay)


def during_a_save():
    before = n_epochs()
    return lambda: n_epochs() > before and is_saving()


print('starting', attempt(signal.SIGKILL, (folder / 'config.gin').exists), flush=True)
for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
    print('running', attempt(number, some_time_after_an_epoch()), flush=True)
for _ in itertools.takewhile(lambda _: not is_saving(), range(9)):
    status = attempt(signal.SIGKILL, during_a_save())
print('saving', is_saving(), flush=True)
print('finishing', attempt(0, lambda: False))
