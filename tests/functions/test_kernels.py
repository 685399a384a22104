"""The compiled targets give the bits of the NumPy ones, which processes without Numba use."""

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.functions import kernels, multistep


@pytest.mark.parametrize('width', [1, 4, 7, 8, 9, 16, 65, 128, 129])
def test_histograms(width):
    counts = np.random.default_rng(width).random((200, width), np.float32) ** 9
    counts[3] = 0
    episode = et.Episode.from_arrays(
        counts, np.zeros(200), np.zeros(200), agent_info={'action_histogram': counts}
    )
    totals = counts.sum(1, keepdims=True)
    assert et.target_action_histogram(episode).tobytes() == (counts / (totals + (totals == 0))).tobytes()
    counts[-1, -1] = -1
    assert not kernels.shares(counts, np.empty_like(counts))
    with pytest.raises(et.UsageError, match='holds -1'):
        et.target_action_histogram(episode)


@pytest.mark.parametrize('dtype', [np.float32, np.float64])
@pytest.mark.parametrize('discount', [0, 0.5, 0.99, 1])
def test_returns(discount, dtype):
    for length in (1, 300, 5000):
        rewards = np.random.default_rng(length).normal(size=length).astype(dtype)
        rewards[-1] = -0.0
        returns = et.target_return(et.Episode.from_arrays(rewards, rewards, rewards), discount)
        assert returns.tobytes() == multistep.discounted_sums(rewards, discount).astype(np.float32).tobytes()


def test_a_return_stops_at_an_earlier_ending():
    episode = et.Episode.from_arrays([0] * 3, [0] * 3, [1, 2, 4]).with_steps(
        done=np.array([True, False, True])
    )
    assert et.target_return(episode).ravel().tolist() == [1, 6, 4]
