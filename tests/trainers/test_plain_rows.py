"""After its first episode, a plain trainer takes a shorter way to its buffer."""

import collections

import numpy as np
import pytest

import episodic_trainer as et

Heads = collections.namedtuple('Heads', 'value policy unused')
PAIR = et.TensorSignature((2,))
SIGNATURE = et.NetworkSignature({'b': PAIR, 'a': PAIR}, Heads(PAIR, PAIR, PAIR), {'policy': 'legal'})


def episode(seed, length=3):
    return np.random.default_rng(seed).normal(size=(6, length, 2))


def build(calls, **options):
    def part(index):
        return lambda data, *_: calls.append(index) or (data[index] > 0 if index > 3 else data[index])

    return et.SupervisedTrainer(
        SIGNATURE,
        input={'a': part(0), 'b': part(1)},
        target=Heads(part(2), part(3), None),
        mask={'value': part(4), 'policy': part(5)},
        **options,
    )


def test_each_function_runs_once_and_fills_its_own_leaf_also_across_a_restore():
    calls, episodes = [], [episode(seed, length) for seed, length in enumerate([3, 1, 4, 0, 2, 2, 5, 1])]
    episodes[2][2, 0, 0], episodes[2][4, 0, 0] = np.nan, -1  # The mask excuses it.
    trainer = build(calls)
    for number, data in enumerate(episodes):
        if number == 6:
            trainer.set_state(trainer.get_state())
        trainer.add_episode(data)
    assert collections.Counter(calls) == dict.fromkeys(range(6), len(episodes))
    [rows], data = trainer.replay_buffer.scan(99), np.concatenate(episodes, 1).astype(np.float32)
    np.testing.assert_equal([rows['input']['a'], rows['input']['b'], *rows['target'][:2]], list(data[:4]))
    np.testing.assert_equal(rows['mask'][:2], tuple(data[4:] > 0))


@pytest.mark.parametrize(
    'spoil',
    [
        lambda data: [data[0], data[1][1:], *data[2:]],
        lambda data: [data[0][:, 0], *data[1:]],
        lambda data: [data[0] * np.nan, *data[1:]],
        lambda data: [*data[:2], {'x': data[2]}, *data[3:]],
        lambda data: [*data[:5], data[5][1:]],
    ],
)
def test_a_mistake_in_a_later_episode_reads_as_in_the_first(spoil):
    trainer, messages = build([]), []
    for _ in range(2):
        with pytest.raises(et.UsageError) as error:
            trainer.add_episode(tuple(spoil(episode(0))))
        messages.append(str(error.value))
        trainer.add_episode(episode(1))
    assert messages[0] == messages[1]
    assert len(trainer.replay_buffer) == 6
