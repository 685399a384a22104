import json
import pathlib

import numpy as np
import pytest

import episodic_trainer as et
from tests.functions.episodes import numbered, slow_vtrace

STORED = json.loads(pathlib.Path(__file__).with_name('rlax_answers.json').read_text())
RLAX = {name: np.array(rows) for name, rows in STORED.items() if name != 'rlax'}


def our_answers(rewards, discounts, values, ratios, lambdas):
    before, after = values[..., :-1], values[..., 1:]
    answers = {'discounted_returns': et.discounted_returns(rewards, discounts, values[..., -1])}
    for n in (1, 2, 3, 7, 20):
        answers[f'n_step_returns {n}'] = et.n_step_returns(rewards, discounts, after, n)
    for name, lambda_ in {'0': 0, '0.8': 0.8, '1': 1, 'lambdas': lambdas}.items():
        answers[f'lambda_returns {name}'] = et.lambda_returns(rewards, discounts, after, lambda_)
        advantages = et.generalized_advantages(rewards, discounts, before, after, lambda_)
        answers[f'generalized_advantages {name}'] = advantages
    for limit in (0.5, 1.0, 2.0):
        targets, advantages = et.vtrace(rewards, discounts, before, after, ratios, max_rho=limit)
        answers |= {f'vtrace targets {limit}': targets, f'vtrace advantages {limit}': advantages}
    return answers


@pytest.mark.parametrize('rows', [0, 1, 2, 3, [0, 1, 2, 3], [[3, 0, 1], [2, 2, 0]], [1], []], ids=str)
def test_the_answers_are_those_of_rlax_with_any_batch_axes(rows):
    expected = {name: array[np.array(rows, int)].copy() for name, array in RLAX.items()}
    inputs = {name: expected.pop(name) for name in ('rewards', 'discounts', 'values', 'ratios', 'lambdas')}
    for array in inputs.values():
        array.flags.writeable = False
    actual = our_answers(**inputs)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-9, err_msg=name, strict=True)


@pytest.mark.parametrize('row', [0, 2])
def test_an_episodes_targets_are_those_of_rlax(row):
    discounts, values = RLAX['discounts'][row], RLAX['values'][row]
    players = np.cumsum([0, *(discounts < 0)]) % 2
    episode = numbered(
        RLAX['rewards'][row],
        terminated=False,
        discount=abs(discounts),
        agent_info={'value': values[:-1], 'player': players[:-1]},
        final_agent_info={'value': values[-1], 'player': players[-1]},
    )
    for name, actual in {
        'n_step_returns 3': et.target_n_step_return(episode, n=3),
        'n_step_returns 20': et.target_n_step_return(episode, n=20),
        'lambda_returns 0.8': et.target_lambda_return(episode, lambda_=0.8),
        'generalized_advantages 0.8': et.target_advantage(episode, lambda_=0.8),
    }.items():
        np.testing.assert_allclose(actual[:, 0], RLAX[name][row], atol=1e-5, err_msg=name)


@pytest.mark.parametrize('limits', [(1.0, 1.0), (2.0, 0.7)])
def test_vtrace_matches_its_definition(limits):
    rng = np.random.default_rng(0)
    rewards, values = rng.normal(size=(5, 7)), rng.normal(size=(5, 8))
    discounts, ratios = 0.9 * (rng.random((5, 7)) > 0.2), rng.uniform(0.1, 3, (5, 7))
    actual = et.vtrace(rewards, discounts, values[:, :-1], values[:, 1:], ratios, *limits)
    expected = [slow_vtrace(*row, *limits) for row in zip(rewards, discounts, values, ratios, strict=True)]
    np.testing.assert_allclose(np.stack(actual, axis=1), expected)


def test_lists_of_integers_and_one_discount_for_all_steps():
    assert et.discounted_returns([1, 2, 4], 0.5).tolist() == [3, 4, 4]
    assert et.discounted_returns([[1, 2], [3, 4]], -1, final_value=10).tolist() == [[9, -8], [9, -6]]


def test_a_lambda_of_zero_cuts_the_sequence_at_a_time_limit():
    assert et.lambda_returns([1, 2, 4], 1, [50, 10, 20], [1, 0, 1]).tolist() == [13, 12, 24]


@pytest.mark.parametrize(('steps', 'expected'), [([], []), ([2], [3])])
def test_the_shortest_sequences(steps, expected):
    assert et.n_step_returns(steps, 0.5, steps, 3).tolist() == expected
    assert et.lambda_returns(steps, 0.5, steps, 0.5).tolist() == expected
    assert et.vtrace(steps, 0.5, steps, steps, steps)[0].tolist() == expected


STEPS = np.ones((2, 3))


@pytest.mark.parametrize(
    ('function', 'arguments', 'message'),
    [
        (et.discounted_returns, (np.ones((3, 1)), 0.9), r'time on its last axis.*\(3, 1\)'),
        (et.discounted_returns, (1, 0.9), 'time on its last axis'),
        (et.discounted_returns, ([[1], [1, 2]], 0.9), 'rewards has rows of different shapes'),
        (et.discounted_returns, (STEPS, STEPS[0]), r'discounts must have shape \(2, 3\).*\(3,\)'),
        (et.discounted_returns, (STEPS, 1.5), 'discounts must be from -1 to 1, but it holds 1.5'),
        (et.discounted_returns, (STEPS, 1, STEPS), r'final_value must have shape \(2,\)'),
        (et.n_step_returns, (STEPS, 1, np.ones((2, 4)), 2), r'next_values must have shape.*\(2, 4\)'),
        (et.n_step_returns, (STEPS, 1, STEPS, 0), 'n must be a whole number'),
        (et.lambda_returns, (STEPS, 1, 0.95), 'next_values must have shape'),
        (et.generalized_advantages, (STEPS, 1, STEPS, STEPS, 2), 'lambda_ must be from 0 to 1'),
        (et.vtrace, (STEPS, 1, STEPS, STEPS, -STEPS), 'ratios must be from 0'),
        (et.vtrace, (STEPS, 1, STEPS, STEPS, STEPS, -1), 'max_rho must be'),
    ],
)
def test_mistakes_are_explained(function, arguments, message):
    with pytest.raises(et.UsageError, match=message):
        function(*arguments)
