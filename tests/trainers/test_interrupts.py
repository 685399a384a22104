"""Ctrl-C at each line that the library runs, in turn."""

import contextlib
import itertools
import signal
import sys

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.support.held_signals import held_signals

SCALAR = et.NetworkSignature(et.TensorSignature((1,)), et.TensorSignature((1,)))


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def is_interrupted(line, function, *arguments):
    """Calls the function with Ctrl-C before the library's n-th line. Says whether there was such a line."""
    lines = itertools.count()

    def trace(frame, event, _):
        is_ours = frame.f_globals['__name__'].startswith('episodic_trainer.')
        if event == 'line' and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace if is_ours else None

    sys.settrace(trace)
    try:
        function(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= line, 'The interrupt was lost.'
    return False


class Counting:
    def __init__(self):
        self.count = 0

    def __call__(self, episode):
        self.count += 1
        return [episode, episode]

    def get_state(self):
        return {'count': self.count}

    def set_state(self, state):
        self.count = state['count']


@pytest.mark.parametrize('prepare', [None, Counting])
def test_an_interrupted_episode_is_stored_whole_or_not_at_all(numbered, prepare):
    hook = prepare and prepare()
    trainer = et.SupervisedTrainer(
        SCALAR,
        target=et.target_reward,
        prepare=hook,
        replay_buffer_capacity=50,
        replay_buffer_sampling_hierarchy=[lambda episode: episode.info['level']],
        priority_exponent=0.5,
    )
    buffer = trainer.replay_buffer
    for line in itertools.count():
        was_interrupted = is_interrupted(
            line, trainer.add_episode, numbered(line, 4, info={'level': line % 7})
        )
        assert buffer.n_added == 8 * hook.count if hook else buffer.n_added % 4 == 0
        assert sum(buffer.bucket_sizes().values()) == len(buffer) == min(50, buffer.n_added)
        if len(buffer):
            batch = trainer.sample()
            np.testing.assert_array_equal(batch.target, 10 * batch.input)
        if not was_interrupted:
            break
    assert line > 100


def test_an_interrupted_epoch_counts_each_step_and_row_once(numbered):
    trainer = et.SupervisedTrainer(
        SCALAR, target=et.target_reward, n_steps_per_epoch=4, max_chunk_steps=2, priority_exponent=0.5, seed=0
    )
    network = et.KerasNetwork(SCALAR, normalize_inputs=True, jit_compile=False, seed=0)
    trainer.add_episode(numbered())
    trainer.train_epoch(network)
    for line in itertools.count(0, 7):
        trainer.add_episode(numbered(line % 5))
        was_interrupted = is_interrupted(line, trainer.train_epoch, network)
        trainer.train_epoch(network)
        assert network.n_steps == int(network.optimizer.iterations) == trainer.get_state()['counts']['steps']
        assert network.n_observed_inputs == len(trainer.replay_buffer)
        if not was_interrupted:
            break
    assert line > 100


def test_a_second_interrupt_does_not_wait():
    reached = []
    with contextlib.suppress(KeyboardInterrupt), held_signals:
        for count in (1, 2):
            signal.raise_signal(signal.SIGINT)
            reached.append(count)
    assert reached == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
