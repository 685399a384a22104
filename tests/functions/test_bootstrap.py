import functools

import keras
import numpy as np
import pytest

import episodic_trainer as et

S = et.TensorSignature
SIGNATURE = et.NetworkSignature(S((1,)), S((3,)))
LINEAR = functools.partial(et.mlp, hidden_sizes=(), output_zero_init=True)


def linear(slopes):
    network = et.KerasNetwork(SIGNATURE, model_fn=LINEAR)
    network.params = [np.array([slopes]), np.zeros(3)]
    return network


def batch(**extras):
    """Three rows that lead to the observation 2: one goes on, one terminates, and one is unrecorded."""
    extras |= {
        'return': np.array([10.0, 20, 0]),
        'discount': np.array([0.5, 0, 1]),
        'next_observation': np.full((3, 1), 2.0),
        'known': np.array([True, True, False]),
    }
    return et.Batch(np.zeros((3, 1)), np.zeros((3, 3)), np.eye(3), extras=extras)


@pytest.mark.parametrize(
    ('kind', 'legal', 'worth'),
    [
        ('max', [1, 1, 1], 6),
        ('max', [1, 0, 1], 4),
        ('double', [1, 1, 1], 2),
        ('double', [0, 1, 1], 4),
        ('soft', [1, 0, 1], 2 * np.log(np.exp(1) + np.exp(2))),
        ('sarsa', [1, 1, 1], 4),
    ],
)
def test_q_targets_by_hand(kind, legal, worth):
    hook, network = et.BootstrapTargets(kind, temperature=2), linear([1, 3, 2])
    rows = batch(next_legal_actions=np.tile(legal, (3, 1)), next_action=np.full(3, 2))
    hook(rows, network)
    network.params = linear([9, 0, 5]).params  # The target network must not follow yet.
    result = hook(rows, network)
    np.testing.assert_allclose(np.diag(result.target)[:2], [10 + 0.5 * worth, 20], rtol=1e-6)
    np.testing.assert_array_equal(result.mask, np.diag([1, 1, 0]))


@pytest.mark.parametrize(
    ('options', 'slopes'), [({'period': 10}, [0, 1, 1]), ({'polyak': 0.1}, [1 - 0.9**n for n in (9, 10, 19)])]
)
def test_the_target_network_follows_by_steps_not_by_calls(options, slopes):
    hook, network = et.BootstrapTargets('value', **options), linear([0, 0, 0])
    rows = batch().replace(mask=np.ones((3, 3)))
    hook(rows, network)
    network.params = linear([1, 1, 1]).params
    for network.n_steps, slope in zip((9, 10, 19), slopes, strict=True):
        assert [hook(rows, network).target[0, 0] for _ in range(2)] == pytest.approx([10 + slope] * 2)


def test_values_spread_backwards_along_a_chain_with_one_call_a_chunk():
    calls = []
    hook = et.BootstrapTargets(
        period=20, next_input=lambda extras: calls.append(1) or extras['next_observation']
    )
    signature = et.NetworkSignature(S((), int, 5), S((1,)))
    extras = functools.partial(et.bootstrap_extras, discount=0.5)
    trainer = et.SupervisedTrainer(
        signature, target=et.target_reward, extras=extras, batch_transform=hook, n_steps_per_epoch=400, seed=0
    )
    trainer.add_episode(et.Episode.from_arrays(np.arange(5), np.zeros(4), [0, 0, 0, 8]))
    network = et.KerasNetwork(signature, model_fn=LINEAR, optimizer=keras.optimizers.SGD(0.3))
    trainer.train_epoch(network)
    np.testing.assert_allclose(network.predict(np.arange(4))[:, 0], [1, 2, 4, 8], atol=0.01)
    assert len(calls) == 20


def test_wrong_set_ups_are_refused():
    network = linear([0, 0, 0])
    with pytest.raises(et.UsageError, match='bootstrap_extras'):
        et.BootstrapTargets()(batch().replace(extras=None), network)
    with pytest.raises(et.UsageError, match='mask_action_taken'):
        et.BootstrapTargets('max')(batch().replace(mask=np.ones((3, 3))), network)
    with pytest.raises(et.UsageError, match="choose 'max'"):
        et.BootstrapTargets()(batch(), network)
    with pytest.raises(et.UsageError, match='not both'):
        et.BootstrapTargets(period=5, polyak=0.1)


def test_the_target_network_has_the_adapted_statistics_and_takes_params_without_origins():
    def model_fn(_):
        ones = keras.layers.Dense(3, kernel_initializer='ones')
        return keras.Sequential([keras.Input((1,)), statistics, ones])

    statistics = keras.layers.Normalization()
    statistics.adapt(np.array([[-5.0], [-1]]))
    signature = et.NetworkSignature(S((1,), 'float64'), S((3,)))
    network = et.KerasNetwork(signature, model_fn=model_fn, normalize_inputs=True)
    hook = et.BootstrapTargets('value', polyak=1.0)
    hook.set_state({'params': [x for x in network.params if x.dtype != float], 'updated_at': 0})
    rows = batch().replace(mask=np.ones((3, 3)))
    assert hook(rows, network).target[0, 0] == pytest.approx(10 + 0.5 * (2 + 3) / 2)
    statistics.adapt(np.array([[0.0], [2]]))
    network.n_steps = 1
    assert hook(rows, network).target[0, 0] == pytest.approx(10 + 0.5 * (2 - 1) / 1)
