import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import episodic_trainer as et
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.functions.rewrites import RewardNormalizer, floor_rewards, replace_rewards, snap_actions
from tests.functions.episodes import numbered


def rewards(episode):
    return episode.transition_batch.reward.tolist()


class Neighbours:
    """Offers each observation less 1, itself and plus 1 as candidates."""

    def __init__(self, nest=lambda candidates: candidates):
        self.nest = nest

    def predict(self, inputs, masks=None):
        return self.nest(np.stack([inputs - 1, inputs, inputs + 1], axis=1))


def test_rewards_change_in_a_copy_that_keeps_the_rest():
    episode = numbered([-1, 2], terminated=False, final=False, solved=True, info={'level': 3})
    replaced, floored = replace_rewards(episode, 1), floor_rewards(episode, 0.5)
    assert (rewards(replaced), replaced.return_) == ([1, 1], 2)
    assert (rewards(floored), floored.return_) == ([0.5, 2], 2.5)
    assert (rewards(episode), episode.return_) == ([-1, 2], 1)
    assert (floored.solved, floored.truncated, floored.has_final_observation) == (True, True, False)
    assert floored.info == {'level': 3}


@given(st.integers(1, 20), st.sampled_from([(), (1,), (3,), (2, 2)]))
def test_actions_snap_to_the_nearest_candidate(length, shape):
    observations, actions = np.random.default_rng(length).normal(size=(2, length, *shape))
    episode = Episode.from_arrays(observations, actions, np.zeros(length))
    expected = [
        min(range(3), key=lambda k: np.linalg.norm(observation + k - 1 - action))
        for observation, action in zip(observations, actions, strict=True)
    ]
    snapped = snap_actions(episode, Neighbours())
    assert (snapped.transition_batch.action.tolist(), snapped.action_space_size) == (expected, 3)
    assert episode.transition_batch.action is actions
    assert snap_actions(snapped, Neighbours()) is snapped


def test_snapping_with_several_heads():
    episode = Episode.from_arrays([0.0, 5.0], [0.9, 3.0], [0, 0], final_agent_info={'action': 0.3})
    predictor = Neighbours(lambda candidates: {'a': np.stack([candidates] * 2, axis=2), 'b': candidates})
    snapped = snap_actions(episode, predictor, 'b')
    assert (snapped.transition_batch.action.tolist(), snapped.final_agent_info) == ([2, 0], {'action': None})
    with pytest.raises(UsageError, match="head must be one of 'a', 'b'"):
        snap_actions(episode, predictor)
    with pytest.raises(UsageError, match=r'need \(2, K\)'):
        snap_actions(episode, predictor, 'a')
    with pytest.raises(UsageError, match='NaN'):
        snap_actions(episode, Neighbours(lambda candidates: candidates * np.nan))


def test_snapping_follows_the_kinds_of_the_heads():
    episode = Episode.from_arrays([0.0, 5.0], [0.9, 3.0], [0, 0])
    predictor = Neighbours(lambda candidates: {'a': candidates[:, :2], 'b': candidates})
    heads = {'a': et.TensorSignature((2,)), 'b': et.TensorSignature((3,))}
    kinds = {'a': et.NormalKind(), 'b': et.CandidateKind()}
    predictor.signature = et.NetworkSignature(et.TensorSignature(()), heads, kinds=kinds)
    assert snap_actions(episode, predictor).transition_batch.action.tolist() == [2, 0]
    with pytest.raises(UsageError, match='needs candidates, but the head is of NormalKind'):
        snap_actions(episode, predictor, 'a')


@given(st.lists(st.integers(2, 20), min_size=1, max_size=4))
def test_the_normalizer_matches_a_slow_loop(lengths):
    normalizer, sums, rng = RewardNormalizer(discount=0.5, clip=1.5), [], np.random.default_rng(0)
    for length in lengths:
        raw, total = rng.normal(3, 100, length), 0
        for reward in raw:
            total = 0.5 * total + reward
            sums.append(total)
        np.testing.assert_allclose(rewards(normalizer(numbered(raw))), np.clip(raw / np.std(sums), -1.5, 1.5))


@pytest.mark.parametrize(('reward', 'expected'), [(0, 0), (0.1, 1), (-500, -1)])
def test_equal_rewards_are_not_blown_up(reward, expected):
    normalizer = RewardNormalizer(discount=0)
    for length in (1, 3, 7):
        assert rewards(normalizer(numbered([reward] * length))) == pytest.approx([expected] * length)


def test_the_normalizer_resumes_and_survives_a_bad_episode():
    first, second = RewardNormalizer(), RewardNormalizer()
    first(numbered([1, 50, -3]))
    second.set_state(first.get_state())
    with pytest.raises(UsageError, match='NaN'):
        second(numbered([1, np.nan]))
    assert rewards(first(numbered([2, 3]))) == rewards(second(numbered([2, 3])))


def test_a_runaway_ends_at_its_first_reward_beyond_the_limit():
    episode = et.Episode.from_arrays(np.arange(5), np.arange(4), [-1, -9, -2, -50], terminated=False)
    ended = et.end_runaways(episode, worst_reward=-5, penalty=100)
    assert (ended.transition_batch.reward.tolist(), ended.observations().tolist()) == ([-1, -100], [0, 1, 2])
    assert (ended.return_, ended.terminated, ended.truncated) == (-101, True, False)
    assert et.end_runaways(episode, worst_reward=-50, penalty=100) is episode
