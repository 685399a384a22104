"""A model with several entry points, against the same arithmetic in NumPy."""

import pickle

import keras
import numpy as np
import pytest
from keras import ops

import episodic_trainer as et
from episodic_trainer.networks.models.entry_points import with_entry_points

SIGNATURE = et.NetworkSignature(et.TensorSignature((3,)), et.TensorSignature((1,)))
ROWS = np.random.default_rng(0).normal([50, -7, 0], [10, 1, 0.1], (16, 3)).astype(np.float32)
CODES = np.float32([[1, 0], [-2, 3]])


def autoencoder(signature):
    """The encoder is an inner model of the whole, and nothing in the whole calls the decoder."""
    encoder = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name='encoder')])
    row, code = keras.Input((3,)), keras.Input((2,), name='code')
    whole = keras.Model(row, keras.layers.Dense(1, name='score')(encoder(row)))
    decoder = keras.Model({'code': code}, {'row': keras.layers.Dense(3, name='decoder')(code)})
    return with_entry_points(signature, whole, {'encode': encoder, 'decode': decoder})


def reconstruction(model, batch):
    code = model.entry_point('encode')(batch.input)
    return {'error': ops.square(model.entry_point('decode')({'code': code})['row'] - batch.input)}


def build(seed):
    optimizer = keras.optimizers.SGD(0.01, use_ema=True, ema_momentum=0.5)
    options = {'normalize_inputs': True, 'jit_compile': False, 'seed': seed}
    return et.KerasNetwork(
        SIGNATURE, model_fn=autoencoder, loss_fn=reconstruction, optimizer=optimizer, **options
    )


def weights(network):
    layers = {layer.name: layer for layer in network._graph.entry_points['decode'].graph.model.layers}
    layers |= {layer.name: layer for layer in network.model.layers}
    return [x for name in ('encoder', 'score', 'decoder') for x in layers[name].get_weights()]


def check(predictor, weights):
    code = (ROWS - ROWS.mean(0)) / ROWS.std(0) @ weights[0] + weights[1]
    encode, decode = (predictor.entry_points[name].predict for name in ('encode', 'decode'))
    np.testing.assert_allclose(encode(ROWS), code, atol=1e-4)
    np.testing.assert_allclose(predictor.predict(ROWS), code @ weights[2] + weights[3], atol=1e-4)
    np.testing.assert_allclose(decode({'code': CODES})['row'], CODES @ weights[4] + weights[5], atol=1e-4)


@pytest.fixture(scope='module')
def trained():
    """The network after two steps, with its weights and their averages."""
    network, steps = build(0), []
    network.observe_inputs(ROWS)
    for _ in range(2):
        network.train(lambda: [(ROWS, None)], 1)
        steps.append(weights(network))
    assert np.abs(steps[0][4] - steps[1][4]).max() > 0.01
    return network, steps[1], [(first + second) / 2 for first, second in zip(*steps, strict=True)]


def test_entry_points_share_the_weights_and_the_normalisation_in_every_copy(trained, tmp_path):
    network, latest, averages = trained
    check(network, latest)
    predictor = pickle.loads(pickle.dumps(network.predictor()))
    check(predictor, averages)
    assert predictor.signature.entry_points['decode'].input == {'code': et.TensorSignature((2,))}
    network.save(tmp_path / 'network.ckpt')
    for copy in (network.clone(), et.load_network(tmp_path / 'network.ckpt')):
        assert len(copy.params) == len(network.params)
        check(copy, latest)


def test_a_warm_start_takes_the_layers_that_only_an_entry_point_uses(trained):
    et.warm_start(network := build(1), trained[0])
    for ours, theirs in zip(weights(network), trained[2], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_an_export_says_that_it_has_no_entry_points_and_each_can_have_its_own(trained, tmp_path):
    network, _, averages = trained
    with pytest.warns(UserWarning, match=r"without its entry points \['encode', 'decode'\]"):
        network.export(tmp_path / 'whole.tflite')
    whole, entries = et.load_predictor(tmp_path / 'whole.tflite'), {}
    assert not whole.signature.entry_points
    for name, entry in network.entry_points.items():
        entry.export(tmp_path / f'{name}.tflite')
        entries[name] = et.load_predictor(tmp_path / f'{name}.tflite')
    check(whole.with_entry_points(entries), averages)


def test_an_entry_point_must_state_its_shapes():
    with pytest.raises(et.UsageError, match="'decode' is .* does not state its shapes"):
        with_entry_points(SIGNATURE, et.mlp(SIGNATURE), {'decode': keras.layers.Dense(3)})
