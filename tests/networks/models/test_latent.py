"""`unrolled_loss`, against a loop over each window that asks the entry points step by step."""

import collections

import numpy as np
import pytest
from keras import ops

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.functions.unrolls import unroll_extras
from episodic_trainer.networks.heads.log_value import LogCategoricalValue
from episodic_trainer.networks.models.latent import latent_network, unrolled_loss

LENGTH = 3


@pytest.fixture(scope='module')
def network():
    """Its numbers are plain, so that their losses are squared errors."""
    heads = {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((2,))}
    network = et.KerasNetwork(
        et.NetworkSignature(et.TensorSignature((4,)), heads),
        model_fn=lambda x: latent_network(x, latent_size=5, hidden_sizes=(), value_activation='linear'),
        loss_fn=unrolled_loss,
    )
    rng = np.random.default_rng(0)
    network.params = [rng.normal(0, 0.5, each.shape) for each in network.params]
    return network


@pytest.mark.parametrize(('terminated', 'burn_in'), [(True, 0), (False, 0), (True, 1)])
def test_steps_past_the_end_are_absorbing_after_a_termination_and_left_out_after_a_truncation(
    network, terminated, burn_in
):
    rng, players, rewards = np.random.default_rng(1), [0, 0, 1], [1.0, -2.0, 3.0]
    observations, values = rng.normal(size=(4, 4)).astype(np.float32), rng.normal(size=(3, 1))
    actions, policies = [1, 0, 1], rng.dirichlet([1, 1], 3)
    episode = et.Episode.from_arrays(
        observations,
        actions,
        rewards,
        terminated=terminated,
        agent_info={'player': players},
        final_agent_info={'player': 0},
        action_space_size=2,
    )
    targets, masks = (
        {'value': values, 'policy': policies},
        {'value': np.ones(3), 'policy': np.array([1, 0, 1])},
    )
    rows = et.Batch(observations[:3], targets, masks, extras=unroll_extras(episode))
    metrics = network.evaluate(et.windows(rows, LENGTH, 1, burn_in, to_end=True))
    n_windows = 3 - burn_in

    def ask(name, inputs):
        return pytree.take(network.entry_points[name].predict(pytree.stack([inputs])), 0)

    next_movers = [1, 2, 0 if terminated else 2]
    losses = {name: [] for name in ('value', 'policy', 'reward', 'next_mover', 'consistency')}
    for start in range(n_windows):
        latent = ask('representation', observations[start])
        for step in range(LENGTH if terminated else min(LENGTH, 3 - start)):
            time, heads = start + step, ask('prediction', latent)
            is_real, counted = time < 3, collections.defaultdict(list) if start and step < burn_in else losses
            counted['value'].append((heads['value'][0] - (values[time, 0] if is_real else 0)) ** 2)
            if is_real and time != 1:
                counted['policy'].append(-policies[time] @ np.log(heads['policy']))
            if is_real and step:
                counted['consistency'].append(
                    np.mean((latent - ask('representation', observations[time])) ** 2)
                )
            if step < LENGTH - 1:
                action = actions[time if is_real else (start - step - 1) % n_windows]  # Another window's.
                outputs = ask('dynamics', {'latent': latent, 'action': np.eye(2)[action]})
                counted['reward'].append((outputs['reward'][0] - (rewards[time] if is_real else 0)) ** 2)
                counted['next_mover'].append(
                    -np.log(outputs['next_mover'][next_movers[time] if is_real else 0])
                )
                latent = outputs['latent']
    for name, terms in losses.items():
        n_steps = n_windows * (LENGTH if name in ('value', 'policy') else LENGTH - 1)
        assert metrics[name] == pytest.approx(sum(terms) / n_steps, rel=1e-4), name
    whole = network.predict(observations)['value'][0]
    assert whole == pytest.approx(
        ask('prediction', ask('representation', observations[0]))['value'], abs=1e-5
    )


def test_a_warm_start_takes_the_dynamics_too(network):
    def model_fn(signature):
        return latent_network(signature, latent_size=3, hidden_sizes=(3, 3))

    source, fresh = (et.KerasNetwork(network.signature, model_fn=model_fn, seed=seed) for seed in (0, 1))
    assert not et.warm_start(fresh, source).new
    for ours, theirs in zip(fresh.params, source.params, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_logarithmic_head_is_best_at_its_target_whatever_the_scale():
    head, targets = LogCategoricalValue(), np.float32([[-3000], [-0.2], [0], [1], [77]])
    one_bin = np.where(np.eye(51), 0, -1).astype(np.float32)[:, None]
    losses = np.stack(
        [head.loss(ops.array(x[None].repeat(51, 0)), ops.array(one_bin))[:, 0] for x in targets]
    )
    masses = losses.max(1, keepdims=True) - losses  # Raising a bin's logit by 1 lowers the loss by its mass.
    outputs = head.activate(ops.array(np.log(masses + 1e-12)[:, None]))
    np.testing.assert_allclose(outputs, targets, rtol=1e-3, atol=1e-3)
