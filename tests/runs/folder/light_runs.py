"""Runs without TensorFlow. As a script, given a folder, it kills one at each file operation in turn."""

import itertools
import os
import pathlib
import signal
import sys
import zlib

import numpy as np

import episodic_trainer as et
from episodic_trainer.runs.folder import row_files

SIGNATURE = et.NetworkSignature(et.TensorSignature((64,)), et.TensorSignature((1,)))
SMALL_LIMITS = {'_SMALL_BYTES': 2000, '_MAX_SMALL_FILES': 3, '_MAX_FILE_BYTES': 5000}


class Checksum:
    """A learner whose one weight depends on every row that it has been shown, in order."""

    total = 0

    def train_chunks(self, chunks, batch_size, chunk_steps, feedback):
        for chunk in chunks:
            self.total = zlib.crc32(chunk.input, self.total)
            if feedback:
                feedback(chunk.input[:, 0])
        return {'loss': self.total}

    def predictor(self):
        return self

    def get_state(self):
        return {'total': self.total}

    def set_state(self, state):
        self.total = state['total']


def episode(seed, length, level=0):
    rows = np.random.default_rng(seed).random((length, 64), np.float32)
    return et.Episode.from_arrays(rows, np.zeros(length), np.ones(length), info={'level': level})


def collect(_, seed):
    """A rare row outlives the many that it shares a file with."""
    return [episode(seed, 1, 'rare'), episode(seed + 1, 14, 'common')]


def build(folder, n_epochs, collect_fn=collect, run=None, **options):
    defaults = {'replay_buffer_capacity': 24, 'replay_buffer_sampling_hierarchy': ['level'], 'seed': 0}
    trainer = et.SupervisedTrainer(
        SIGNATURE, target=et.target_reward, n_steps_per_epoch=1, **defaults | options
    )
    quiet = {'checkpoint_share': 1, 'progress': False, 'tensorboard': False}
    return et.Run(trainer, Checksum(), collect_fn, folder, n_epochs=n_epochs, **quiet | (run or {}))


def outcome(run):
    run.run()
    [rows] = run.trainer.replay_buffer.scan(10**6)
    return run.network.total, zlib.crc32(rows['input'])


def short_run(folder):
    """Its last checkpoint compacts a file of rows, and removes it."""
    return build(folder, 3, run={'keep_checkpoints': 1}, replay_buffer_capacity=20)


def was_killed(folder, n_operations):
    """Runs in a child, which is killed before it makes a further change among the checkpoints."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    operations = itertools.count()

    def watch(event, arguments):
        is_change = event in ('os.rename', 'os.remove') or (event == 'open' and arguments[1] == 'w')
        is_void = event == 'os.remove' and not os.path.exists(arguments[0])
        if (
            is_change
            and not is_void
            and 'checkpoints' in str(arguments[0])
            and next(operations) == n_operations
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    short_run(folder).run()
    os._exit(0)


if __name__ == '__main__':
    vars(row_files).update(SMALL_LIMITS)
    home = pathlib.Path(sys.argv[1])
    expected = outcome(short_run(home / 'whole'))
    assert len(list(home.glob('whole/checkpoints/rows/*'))) == 2
    for n in itertools.takewhile(lambda n: was_killed(home / str(n), n), itertools.count()):
        saved = short_run(home / str(n)).folder.checkpoints
        assert not saved.files() or saved.read()['epoch'] == int(saved.files()[0].stem[-1])
        assert outcome(short_run(home / str(n))) == expected, n
        needed = {
            name for path in saved.files() for name in row_files.read_archive(path, 'checkpoint')['row_files']
        }
        assert {path.name for path in home.glob(f'{n}/checkpoints/rows/*')} == needed, n
    assert 'tensorflow' not in sys.modules
    print(n)
