import importlib.util
import pathlib

import numpy as np
import pytest

import episodic_trainer as et
from tests.functions.episodes import slow_vtrace


def load(name):
    path = pathlib.Path(__file__).parents[2] / 'examples' / f'{name}.py'
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_adversarial_imitation_learns_to_balance():
    result = load('adversarial_imitation').main()
    assert result['random_return'] < 40
    assert result['learned_return'] > 200


def test_aquadem_finds_the_demonstrated_moves_and_then_the_best_of_them():
    result = load('aquadem').main()
    assert result['candidate_error'] < 0.2  # The mean of the three moves is 0.93 from them.
    assert result['learned_steps'] < 5.5  # A straight line takes about 4.3 steps.
    assert result['demonstrator_steps'] > 10


def test_vtrace_improves_the_policy():
    result = load('vtrace').main()
    assert result['last_return'] > 3 * result['first_return']


@pytest.mark.parametrize('terminated', [True, False])
def test_vtrace_targets_of_drawn_windows_match_the_definition(terminated):
    example, rng = load('vtrace'), np.random.default_rng(0)
    n = 21  # A whole window of 16, and a padded one.
    observations, actions, rewards = rng.normal(size=(n + 1, 4)), rng.integers(2, size=n), rng.normal(size=n)
    behaviour = rng.dirichlet([3, 3], n)
    episode = et.Episode.from_arrays(
        observations,
        actions,
        rewards,
        terminated=terminated,
        agent_info={'action_histogram': behaviour},
        action_space_size=2,
    )
    signature = et.infer_signature(episode, target={'value': et.target_return, 'policy': et.target_action})
    network = et.KerasNetwork(
        signature, model_fn=lambda s: et.mlp(s, output_activation={'policy': 'softmax'}), seed=0
    )
    trainer = example.make_trainer(signature, seed=0)
    trainer.add_episode(episode)
    batch = trainer.sample(16, network=network)

    outputs = network.predict(observations)
    values, policy = outputs['value'][:, 0], outputs['policy'][:n]
    ratios = (policy / behaviour)[np.arange(n), actions]
    discounts = np.append(np.full(n - 1, example.DISCOUNT), 0 if terminated else example.DISCOUNT)
    lengths = batch.valid.sum(axis=1).tolist()
    for start, stop in ((0, 16), (16, n)):
        steps, drawn = slice(start, stop), (lengths.index(stop - start), slice(stop - start))
        targets, advantages = slow_vtrace(rewards[steps], discounts[steps], values[start:], ratios[steps])
        entropy = -example.ENTROPY_BONUS * policy[steps] * np.log(policy[steps])
        np.testing.assert_allclose(batch.target['value'][drawn][:, 0], targets, atol=1e-5)
        np.testing.assert_allclose(
            batch.target['policy'][drawn],
            np.diag(advantages) @ np.eye(2)[actions[steps]] + entropy,
            atol=1e-5,
        )
