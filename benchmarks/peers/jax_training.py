"""The JAX side of benchmarks/training.py, which starts it in an environment of its own.

Usage: python jax_training.py ROWS.npz BATCH_SIZE N_STEPS

For each line on standard input it trains for an epoch, as one jitted `lax.scan` that samples from a
Flashbax buffer and steps Optax's Adam. Then it prints the mean loss and the number of weights.
"""

import functools
import sys

import flashbax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


class MLP(nn.Module):
    @nn.compact
    def __call__(self, hidden):
        for size in (64, 64):
            hidden = nn.relu(nn.Dense(size)(hidden))
        return nn.Dense(1)(hidden), nn.Dense(4)(hidden)


def main() -> None:
    rows, (batch_size, n_steps) = dict(np.load(sys.argv[1])), map(int, sys.argv[2:])
    buffer = flashbax.make_item_buffer(len(rows['input']), batch_size, batch_size, add_batches=True)
    stored = buffer.init(jax.tree.map(lambda array: jnp.asarray(array[0]), rows))
    stored = jax.jit(buffer.add, donate_argnums=0)(stored, rows)
    model, optimizer = MLP(), optax.adam(1e-3, eps=1e-7)

    def loss_of(params, batch):
        value, logits = model.apply(params, batch['input'])
        squared_error = optax.squared_error(value, batch['value']).mean()
        return squared_error + optax.softmax_cross_entropy(logits, batch['policy']).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(learner, stored, key):
        def step(learner, key):
            params, moments = learner
            loss, gradients = jax.value_and_grad(loss_of)(params, buffer.sample(stored, key).experience)
            updates, moments = optimizer.update(gradients, moments, params)
            return (optax.apply_updates(params, updates), moments), loss

        key, own = jax.random.split(key)
        learner, losses = jax.lax.scan(step, learner, jax.random.split(own, n_steps))
        return learner, key, losses.mean()

    params, key = model.init(jax.random.key(0), rows['input'][:1]), jax.random.key(1)
    learner, n_weights = (params, optimizer.init(params)), sum(each.size for each in jax.tree.leaves(params))
    for _ in sys.stdin:
        learner, key, loss = jax.block_until_ready(epoch(learner, stored, key))
        print(float(loss), n_weights, flush=True)


if __name__ == '__main__':
    main()
