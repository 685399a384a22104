"""Changing `trainable` at any time takes effect, and survives saving."""

import keras
import numpy as np
import pytest

import episodic_trainer as et

SIGNATURE = et.NetworkSignature(et.TensorSignature((4,)), et.TensorSignature((2,)))
X, Y = (np.random.default_rng(0).normal(size=(8, size)).astype('f') for size in (4, 2))


def model_fn(_):
    layers = [keras.layers.Dense(3, name='torso'), keras.layers.BatchNormalization(name='norm')]
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2, name='head')], name='net')


def build(**options):
    return et.KerasNetwork(SIGNATURE, model_fn=model_fn, seed=0, jit_compile=False, **options)


def layer(network, name):
    return network.model.get_layer('net').get_layer(name)


def moved(network):
    """Trains a step, and returns the names of the layers that it changed."""
    before = {name: layer(network, name).get_weights() for name in ('torso', 'norm', 'head')}
    network.train(lambda: [(X, Y)], 1)
    return {
        name
        for name, old in before.items()
        if not all(map(np.array_equal, old, layer(network, name).get_weights()))
    }


def test_freezing_and_thawing_take_effect_and_are_saved(tmp_path):
    network = build(optimizer=keras.optimizers.Adam(0.1, use_ema=True), weight_decay=0.1)
    assert moved(network) == {'torso', 'norm', 'head'}
    layer(network, 'torso').trainable = layer(network, 'norm').trainable = False
    network.save(tmp_path / 'frozen.ckpt')
    resumed = build(optimizer=keras.optimizers.Adam(0.1, use_ema=True), weight_decay=0.1)
    resumed.set_state(network.get_state())
    copies = [network.clone(), et.load_network(tmp_path / 'frozen.ckpt'), resumed]
    for each in [network, *copies]:
        assert moved(each) == {'head'}
        for theirs, ours in zip(each.params, network.params, strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-6)  # On some processors the last bit differs.
    layer(network, 'torso').trainable = True
    kernel = layer(network, 'torso').kernel
    before, name = kernel.numpy(), kernel.path.replace('/', '_') + '_average'
    assert moved(network) == {'torso', 'head'}
    [average] = [each for each in network.optimizer.variables if each.name == name]
    np.testing.assert_allclose(average.numpy(), 0.99 * before + 0.01 * kernel.numpy(), 1e-5)


@pytest.mark.parametrize('name', ['Adam', 'Nadam', 'Adafactor'])
def test_the_optimizer_keeps_its_state_for_the_weights_that_stay(name):
    optimizer, by_hand = (getattr(keras.optimizers, name)(0.1) for _ in range(2))
    network, plain = build(optimizer=optimizer), build(optimizer=by_hand)
    for each in (network, plain):
        each.train(lambda: [(X, Y)] * 3, 3)
    layer(network, 'torso').trainable = False
    for each in (network, plain):
        each.train(lambda: [(X, Y)], 1)
    assert network.optimizer is optimizer
    np.testing.assert_allclose(
        layer(network, 'head').kernel.numpy(), layer(plain, 'head').kernel.numpy(), 1e-5
    )
    assert len(optimizer.variables) < len(by_hand.variables)


def test_a_part_of_a_multi_optimizer_may_lose_all_its_weights(tmp_path):
    mapping = keras.optimizers.OptimizerMap(keras.optimizers.Adam())
    mapping['.*torso/.*'] = keras.optimizers.Nadam()
    network = build(optimizer=keras.optimizers.MultiOptimizer(mapping))
    assert 'torso' in moved(network)
    layer(network, 'torso').trainable = False
    network.save(tmp_path / 'frozen.ckpt')
    assert moved(et.load_network(tmp_path / 'frozen.ckpt')) == {'norm', 'head'}


def test_a_change_made_since_the_checkpoint_holds_on_resume():
    network = build()
    moved(network)
    state, later = network.get_state(), build()
    for each in (network, later):
        layer(each, 'head').trainable = False
        each.set_state(state)
        assert moved(each) == {'torso', 'norm'}


def test_a_wholly_frozen_network_loads_and_says_why_it_cannot_train(tmp_path):
    network = build()
    network.model.trainable = False
    network.save(tmp_path / 'frozen.ckpt')
    loaded = et.load_network(tmp_path / 'frozen.ckpt')
    with pytest.raises(et.UsageError, match='Every layer is frozen'):
        moved(loaded)
    layer(loaded, 'head').trainable = True
    assert moved(loaded) == {'head'}
