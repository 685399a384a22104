"""Stores rlax's answers for seeded cases in rlax_answers.json, so that the tests need no JAX.

Usage, wherever rlax is installed: python tests/functions/store_rlax_answers.py
"""

import json
import pathlib

import jax
import numpy as np
import rlax

N_ROWS, N_STEPS = 4, 7


def make_inputs():
    """Returns rows that go on, end in mid-sequence, have two players, and have both and end at the last."""
    rng, shape = np.random.default_rng(0), (N_ROWS, N_STEPS)
    discounts = rng.uniform(0.5, 1, shape)
    discounts[2:] *= [-1, -1, 1, -1, 1, 1, -1]
    discounts[1, 3] = discounts[3, 1] = discounts[3, -1] = 0
    inputs = {
        'rewards': rng.normal(size=shape),
        'discounts': discounts,
        'values': rng.normal(size=(N_ROWS, N_STEPS + 1)),
        'ratios': rng.uniform(0, 3, shape),
        'lambdas': rng.uniform(size=shape),
    }
    return {name: array.round(2) for name, array in inputs.items()}


def answer(rewards, discounts, values, ratios, lambdas):
    """Returns rlax's results for one row, by the name of the function and its option."""
    before, after = values[:-1], values[1:]
    answers = {'discounted_returns': rlax.discounted_returns(rewards, discounts, values[-1])}
    for n in (1, 2, 3, N_STEPS, 20):
        answers[f'n_step_returns {n}'] = rlax.n_step_bootstrapped_returns(rewards, discounts, after, n)
    for name, lambda_ in {'0': 0.0, '0.8': 0.8, '1': 1.0, 'lambdas': lambdas}.items():
        answers[f'lambda_returns {name}'] = rlax.lambda_returns(rewards, discounts, after, lambda_)
        answers[f'generalized_advantages {name}'] = rlax.truncated_generalized_advantage_estimation(
            rewards, discounts, lambda_, values
        )
    for limit in (0.5, 1.0, 2.0):
        output = rlax.vtrace_td_error_and_advantage(
            before, after, rewards, discounts, ratios, clip_rho_threshold=limit, clip_pg_rho_threshold=limit
        )
        answers[f'vtrace targets {limit}'] = before + output.errors
        answers[f'vtrace advantages {limit}'] = output.pg_advantage
    return answers


if __name__ == '__main__':
    jax.config.update('jax_enable_x64', True)
    inputs = make_inputs()
    arrays = inputs | jax.jit(jax.vmap(answer))(**inputs)
    stored = {'rlax': rlax.__version__} | {
        name: np.round(np.array(x), 10).tolist() for name, x in arrays.items()
    }
    lines = ',\n'.join(f'{json.dumps(name)}: {json.dumps(value)}' for name, value in stored.items())
    pathlib.Path(__file__).with_name('rlax_answers.json').write_text(f'{{\n{lines}\n}}\n')
