"""Stores what mctx makes of random trees, for tests/agents/search/test_against_mctx.py.

Usage, with the Python of JAX's environment: python mctx_answers.py ANSWERS.npz

For each number of actions A there is one table of S states. The first R are roots, which no action leads
to, and each is one case. A tree is the table unrolled from a root, so it is as deep as a search cares to
go. A value is from the side of the player to move, and a reward goes to the player who moved.

The file's keys are 'A/name':
    child, reward, prior `[S, A]`; value, terminal `[S]`: the table.
    n_simulations, discount, n_players `[R]`; legal `[R, A]`: the cases. Below the root, all is legal.
    SEARCH/visits, SEARCH/qualities `[R, A]`: the root's statistics after each of `SEARCHES`.
    gumbel/action `[R]`; gumbel/action_weights `[R, A]`: the move, and the improved policy.
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import mctx
import numpy as np

WIDTHS = (2, 3, 6, 20)
SIMULATIONS = (1, 2, 5, 16, 33, 64, 200)
SEARCHES = {'gumbel': None, 'puct_1.25': 1.25, 'puct_4.0': 4.0}  # With their pb_c_init.
N_INNER_STATES = 64


def random_problem(width: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    cases = itertools.product(SIMULATIONS, (1.0, 0.9), (1, 2), (False, True))
    n_simulations, discount, n_players, restricted = map(np.array, zip(*cases, strict=True))
    n_roots = len(n_simulations)
    n_states = n_roots + N_INNER_STATES
    legal = np.ones((n_roots, width), bool)
    for root in np.flatnonzero(restricted):
        legal[root, rng.choice(width, rng.integers(1, width // 2 + 1), replace=False)] = False
    return {
        'child': rng.integers(n_roots, n_states, (n_states, width), np.uint8),
        'reward': rng.normal(0, 0.5, (n_states, width)).astype(np.float32),
        'prior': rng.dirichlet([1.5] * width, n_states).astype(np.float32),
        'value': rng.normal(size=n_states).astype(np.float32),
        'terminal': np.arange(n_states) >= n_states - N_INNER_STATES // 6,
        'n_simulations': n_simulations,
        'discount': discount,
        'n_players': n_players,
        'legal': legal,
    }


@functools.partial(jax.jit, static_argnums=2)
def search(problem, roots, n_simulations, pb_c_init):
    reward, value, prior = (problem[name].astype(jnp.float64) for name in ('reward', 'value', 'prior'))
    terminal, logits = problem['terminal'], jnp.log(prior)
    discount = problem['discount'][roots] * jnp.where(problem['n_players'][roots] == 2, -1, 1)

    def step(params, key, action, state):
        # A terminal state absorbs, so that each further visit backs up the reward for reaching it.
        child = jnp.where(terminal[state], state, problem['child'][state, action])
        output = mctx.RecurrentFnOutput(
            reward=jnp.where(terminal[state], 0, reward[state, action]),
            discount=jnp.where(terminal[child], 0, discount),
            prior_logits=logits[child],
            value=jnp.where(terminal[child], 0, value[child]),
        )
        return output, child

    root = mctx.RootFnOutput(prior_logits=logits[roots], value=value[roots], embedding=roots)
    arguments = (), jax.random.key(0), root, step, n_simulations, ~problem['legal'][roots]
    if pb_c_init is None:
        output = mctx.gumbel_muzero_policy(*arguments, gumbel_scale=0.0)
        answers = {'action': output.action, 'action_weights': output.action_weights}
    else:
        output = mctx.muzero_policy(*arguments, dirichlet_fraction=0.0, temperature=0.0, pb_c_init=pb_c_init)
        answers = {}
    summary = output.search_tree.summary()
    return {**answers, 'visits': summary.visit_counts.astype(jnp.uint8), 'qualities': summary.qvalues}


def answer(problem: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    answers = {}
    for name, pb_c_init in SEARCHES.items():
        parts = [
            search(problem, np.flatnonzero(problem['n_simulations'] == count), count, pb_c_init)
            for count in SIMULATIONS
        ]
        for key in parts[0]:
            joined = np.concatenate([part[key] for part in parts])
            answers[f'{name}/{key}'] = joined.astype(np.float32) if joined.dtype == np.float64 else joined
    return answers


def survives_rounding(problem: dict[str, np.ndarray], rng: np.random.Generator) -> bool:
    """Returns whether no answer hangs on a near tie, which float32 arithmetic might break the other way."""
    answers = answer(problem)
    for _ in range(8):
        shaken = {
            name: (problem[name] * rng.normal(1, 1e-6, problem[name].shape)).astype(np.float32)
            for name in ('reward', 'value', 'prior')
        }
        others = answer(problem | shaken)
        if not all(np.allclose(answers[key], others[key], rtol=0, atol=1e-4) for key in answers):
            return False
    return True


def main(path: str) -> None:
    jax.config.update('jax_enable_x64', True)
    jax.config.update('jax_disable_most_optimizations', True)  # Nearly all the time goes to compiling.
    rng, arrays = np.random.default_rng(0), {}
    for width in WIDTHS:
        problem = random_problem(width, rng)
        while not survives_rounding(problem, rng):
            print(f'A near tie with {width} actions. Sampling another table.', flush=True)
            problem = random_problem(width, rng)
        arrays |= {f'{width}/{name}': array for name, array in (problem | answer(problem)).items()}
    np.savez_compressed(path, **arrays)


if __name__ == '__main__':
    main(*sys.argv[1:])
