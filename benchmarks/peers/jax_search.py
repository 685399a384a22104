"""The mctx and pgx side of benchmarks/search.py, which starts it in an environment of its own.

Usage: python jax_search.py {mlp,conv}

One jitted call plays a stretch of moves in all games. A game that ends starts again at once, so the batch
is always full, and every move is one of a live game. The weights are compiled in as constants.

No faster were: a call for each move, pgx's full `State` in the tree, convolutions as products of patches,
and XLA's options for threads, vector width, scheduling and library fusions.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import mctx
import numpy as np
from pgx._src.games.connect_four import Game
from search_task import N_ACTIONS, N_ENVS, N_SIMULATIONS, random_layers, serve

GAME = Game()
MOVES_PER_CALL = 16


def network(layers, boards, legal):
    """Returns the values `[B]` and the logits `[B, A]`."""
    hidden = boards.astype(jnp.float32)
    for kernel, bias in layers[:-2]:
        if kernel.ndim == 4:
            hidden = jax.lax.conv_general_dilated(
                hidden, kernel, (1, 1), 'SAME', dimension_numbers=('NHWC', 'HWIO', 'NHWC')
            )
        else:
            hidden = hidden.reshape(len(hidden), -1) @ kernel
        hidden = jax.nn.relu(hidden + bias)
    value, logits = (hidden @ kernel + bias for kernel, bias in layers[-2:])
    return jnp.tanh(value[:, 0]), jnp.where(legal, logits, jnp.finfo(logits.dtype).min)


@jax.vmap
def observe(state):
    return GAME.observe(state, state.color), GAME.legal_action_mask(state)


@jax.vmap
def step(state, action):
    """Returns the next state, the mover's reward and whether the game is over. One that is over stays so."""
    was_over, after = GAME.is_terminal(state), GAME.step(state, action)
    after = after._replace(winner=jnp.where(was_over, 0, after.winner))
    return after, jnp.float32((after.winner >= 0) & ~was_over), GAME.is_terminal(after)


def expand(layers, key, actions, states):
    states, rewards, over = step(states, actions)
    values, logits = network(layers, *observe(states))
    output = mctx.RecurrentFnOutput(
        reward=rewards,
        discount=jnp.where(over, 0.0, -1.0),
        prior_logits=logits,
        value=jnp.where(over, 0.0, values),
    )
    return output, states


@jax.vmap
def restart(state, over):
    return jax.tree.map(functools.partial(jnp.where, over), GAME.init(), state)


def move(layers, states, key):
    boards, legal = observe(states)
    values, logits = network(layers, boards, legal)
    root = mctx.RootFnOutput(prior_logits=logits, value=values, embedding=states)
    output = mctx.gumbel_muzero_policy(
        layers, key, root, expand, N_SIMULATIONS, ~legal, max_num_considered_actions=N_ACTIONS
    )
    states, rewards, over = step(states, output.action)
    record = {
        'observation': boards,
        'legal': legal,
        'action': output.action,
        'policy': output.action_weights,
        'reward': rewards,
        'over': over,
    }
    return restart(states, over), record


def main() -> None:
    layers = jax.device_put(random_layers(sys.argv[1]))
    new_games = jax.tree.map(lambda leaf: jnp.stack([leaf] * N_ENVS), GAME.init())

    @jax.jit
    def stretch(states, key):
        key, own = jax.random.split(key)
        keys = jax.random.split(own, MOVES_PER_CALL)
        return key, *jax.lax.scan(functools.partial(move, layers), states, keys)

    def predict(boards, legal):
        values, logits = network(layers, boards, legal)
        return values, jax.nn.softmax(logits)

    def prepare(seed, n_games):
        first_key = jax.random.key(seed)

        def play():
            states, key, records, n_finished = new_games, first_key, [], 0
            while n_finished < n_games:
                key, states, record = stretch(states, key)
                records.append(jax.device_get(record))
                n_finished += np.count_nonzero(records[-1]['over'])
            assert stretch._cache_size() == 1, 'It compiled again while it was timed.'
            return sum(record['action'].size for record in records)

        return play

    serve(predict, prepare)


if __name__ == '__main__':
    main()
