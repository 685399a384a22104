import functools

import gin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episodic_trainer.core.errors import UsageError
from episodic_trainer.functions.returns import (
    target_action_return,
    target_advantage,
    target_lambda_return,
    target_n_step_return,
    target_return,
    weight_advantage,
)
from tests.functions import episodes as slow
from tests.functions.episodes import episodes, fractions, numbered


def assert_column(actual, expected):
    assert (actual.shape, actual.dtype) == ((len(expected), 1), np.float32)
    np.testing.assert_allclose(actual[:, 0], expected, rtol=1e-6, atol=1e-6)


def test_the_first_reward_is_not_discounted():
    assert_column(target_n_step_return(numbered([1, 2, 4]), n=3, discount=0.5), [3, 4, 4])
    assert_column(target_return(numbered([1, 2, 4]), discount=0.5), [3, 4, 4])
    assert_column(target_return(numbered([1, 2, 4])), [7, 6, 4])


@pytest.mark.parametrize('values', [[0, 0.8], [[0], [0.8]]])
def test_lambda_zero_is_the_one_step_target(values):
    episode = numbered([0, 1], agent_info={'value': values})
    assert_column(target_lambda_return(episode, discount=1, lambda_=0), [0.8, 1])
    assert_column(target_advantage(episode, discount=1, lambda_=0), [0.8, 0.2])


@pytest.mark.parametrize(('movers', 'values'), [([0, 1, 0], [1, -1, 1]), ([0, 0, 1], [-1, -1, 1])])
def test_returns_are_from_the_movers_side(movers, values):
    episode = numbered([0, 0, 1], agent_info={'player': movers}, final_agent_info={'player': -4})
    assert_column(target_return(episode), values)


@pytest.mark.parametrize(
    ('ending', 'expected'),
    [
        ({'final_agent_info': {'value': 8}}, [4, 6]),
        ({'final_agent_info': {'value': np.array([8.0])}}, [4, 6]),
        ({}, [11, 20]),
        ({'terminated': True, 'final_agent_info': {'value': np.nan}}, [2, 2]),
    ],
)
def test_only_truncation_bootstraps_and_only_from_what_was_recorded(ending, expected):
    episode = numbered([1, 2], agent_info={'value': [10, 20]}, **{'terminated': False} | ending)
    assert_column(target_n_step_return(episode, 3, 0.5), expected)
    assert_column(target_lambda_return(episode, 0.5, 1), expected)
    assert_column(target_advantage(episode, 0.5, 1), np.subtract(expected, [10, 20]))
    assert_column(target_return(episode, 0.5), [2, 2])


@settings(max_examples=200)
@given(episodes, st.integers(1, 30), fractions)
def test_returns_match_a_slow_loop(episode, n, discount):
    times = range(len(episode))
    expected = [slow.slow_n_step_return(episode, time, n, discount) for time in times]
    assert_column(target_n_step_return(episode, n, discount), expected)
    expected = [slow.slow_window(episode, time, len(episode), discount)[0] for time in times]
    assert_column(target_return(episode, discount), expected)


@given(episodes, fractions, fractions)
def test_lambda_returns_are_the_weighted_mean_of_n_step_returns(episode, discount, lambda_):
    length = len(episode)
    shares = [(1 - lambda_) * lambda_**k for k in range(length)] + [lambda_**length]
    expected = [
        sum(share * slow.slow_n_step_return(episode, time, n, discount) for n, share in enumerate(shares, 1))
        for time in range(length)
    ]
    advantages = expected - episode.transition_batch.agent_info['value']
    assert_column(target_lambda_return(episode, discount, lambda_), expected)
    assert_column(target_advantage(episode, discount, lambda_), advantages)
    weights = weight_advantage(episode, discount, lambda_, temperature=2, max_weight=3)
    np.testing.assert_allclose(weights, np.minimum(np.exp(advantages / 2), 3), rtol=1e-6)


@pytest.mark.parametrize(('n', 'discount'), [(3, 0.5), (4_999, 0.5), (60_000, 0.99999), (10**9, 1.0)])
def test_a_hundred_thousand_steps(n, discount):
    episode = slow.random_episode(100_000, 0, False, True, True, False, slow.FINAL_KEYS)
    times = [0, 39_999, 60_000, 99_997, 99_999]
    expected = [slow.slow_n_step_return(episode, time, n, discount) for time in times]
    assert_column(target_n_step_return(episode, n, discount)[times], expected)
    if n > len(episode):
        assert_column(target_lambda_return(episode, discount, 1)[times], expected)


@pytest.mark.parametrize('discount', [0, 1e-30, 0.5, 0.99, 1])
@pytest.mark.parametrize('length', [1, 4, 330, 340, 4096, 4097])
def test_returns_stay_accurate_however_small_the_discount_of_the_last_reward(length, discount):
    rewards, expected = np.random.default_rng(0).normal(size=length), [0.0]
    for reward in rewards[::-1]:
        expected.append(reward + discount * expected[-1])
    assert_column(target_return(numbered(rewards), discount), expected[:0:-1])


def test_sums_do_not_round_to_float32_on_the_way():
    episode = numbered(np.full(100_000, 0.1, np.float32))
    assert_column(target_return(episode), np.arange(100_000, 0, -1) * 0.1)


@pytest.mark.filterwarnings('error')
def test_advantage_weights_do_not_overflow():
    episode = numbered([1e30, -1e30, 0], agent_info={'value': [0, 0, 0]})
    weights = weight_advantage(episode, discount=0, temperature=1e-300, max_weight=7)
    assert (weights.tolist(), weights.dtype) == ([7, 0, 1], np.float32)
    assert np.isfinite(weight_advantage(episode, discount=0, max_weight=np.inf)).all()


def test_action_returns_repeat_any_return():
    episode = numbered([1, 2], action_space_size=3)
    halved = functools.partial(target_return, discount=0.5)
    assert target_action_return(episode, halved, n_actions=2).tolist() == [[2, 2], [2, 2]]
    assert target_action_return(episode).tolist() == [[3, 3, 3], [2, 2, 2]]
    gin.parse_config('target_return.discount = 0')
    assert target_action_return(episode).tolist() == [[1, 1, 1], [2, 2, 2]]


@pytest.mark.parametrize(
    ('function', 'info', 'options', 'message'),
    [
        (target_return, {'player': [0, 1, 2]}, {}, r'players \[0, 1, 2\]'),
        (target_return, {}, {'discount': 1.5}, 'discount must be a number from 0 to 1'),
        (target_n_step_return, {}, {'n': 0}, 'n must be a whole number'),
        (target_n_step_return, {'values': [0, 0, 0]}, {'n': 2}, r"no 'value'; its keys are \['values'\]"),
        (target_lambda_return, {'value': np.zeros((3, 2))}, {}, r'one number for each.*\(3, 2\)'),
        (target_advantage, {}, {'lambda_': -1}, 'lambda_ must be'),
        (weight_advantage, {}, {'temperature': 0}, 'temperature must be above 0'),
        (target_action_return, {}, {}, 'action_space_size'),
    ],
)
def test_mistakes_are_explained(function, info, options, message):
    with pytest.raises(UsageError, match=message):
        function(numbered([1, 2, 3], agent_info=info), **options)
