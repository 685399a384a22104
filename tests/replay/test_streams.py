import itertools
import threading

import numpy as np
import pytest

import episodic_trainer as et


def filled():
    buffer = et.UniformReplayBuffer(None, 99, seed=0)
    numbers = np.arange(50)
    buffer.add({'pair': [numbers.astype(np.uint8), numbers[:, None] / 2], 'absent': None})
    return buffer


@pytest.mark.parametrize('prefetch', [0, 3])
def test_the_iterator_gives_the_buffers_own_draws(prefetch):
    twin, threads = filled(), threading.active_count()
    samples = et.replay_iterator(filled(), 4, n_steps=3, prefetch=prefetch)
    for sample in itertools.islice(samples, 5):
        assert sample.data['pair'][1].shape == (3, 4, 1)
        np.testing.assert_equal(sample, twin.sample_with_info(4, n_steps=3))
    samples.close()
    assert threading.active_count() == threads


def test_an_error_in_the_prefetching_thread_reaches_the_learner():
    with pytest.raises(et.UsageError, match='empty'):
        next(et.replay_iterator(et.UniformReplayBuffer(None, 9), 4, prefetch=2))


def test_the_iterator_places_rows_and_leaves_keys_alone():
    sample = next(et.replay_iterator(filled(), 4, device='/CPU:0'))
    assert sample.data['pair'][0].device.endswith('CPU:0')
    assert isinstance(sample.info.key, np.ndarray)


@pytest.mark.parametrize('device', [None, '/CPU:0'])
def test_the_dataset_gives_the_buffers_own_draws(device):
    twin = filled()
    for sample in itertools.islice(et.replay_dataset(filled(), 4, n_steps=2, device=device), 3):
        expected = twin.sample_with_info(4, n_steps=2)
        assert isinstance(sample, et.ReplaySample)
        assert sample.data['pair'][0].dtype == np.uint8
        np.testing.assert_array_equal(sample.data['pair'][1], expected.data['pair'][1])
        np.testing.assert_array_equal(sample.info.key, expected.info.key)


def test_offline_rows_have_weights_of_one():
    info, rows = next(et.replay_iterator(et.OfflineRows({'x': np.arange(10, 20)}, seed=0), 50))
    np.testing.assert_array_equal(rows['x'], info.key + 10)
    np.testing.assert_array_equal(et.importance_weights(info, 0.7), np.ones(50))
