import functools
import math

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.networks.saved_network import network_from_state


def fit(activation, targets, n_steps=600, zero_init=True):
    """Fits a head without inputs to `targets`, and returns the network and its output."""
    target = et.TensorSignature(np.shape(targets)[1:])
    signature = et.NetworkSignature(
        et.TensorSignature((1,)), activation.output_signature(target), target=target
    )
    model_fn = functools.partial(
        et.mlp, hidden_sizes=(), output_activation=activation, output_zero_init=zero_init
    )
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 600))
    network = et.KerasNetwork(signature, model_fn=model_fn, optimizer=optimizer, seed=0, jit_compile=False)
    network.train(lambda: [(np.ones((len(targets), 1)), targets, None)] * n_steps, n_steps)
    output = network.predict([[1]])
    for other in (network.predictor(), network_from_state(network.get_state())):
        np.testing.assert_allclose(other.predict([[1]]), output, rtol=1e-4, atol=1e-5)
    return network, output[0]


def loss(network, target):
    return network.evaluate([([[1]], [target], None)])['loss']


def test_standardized_predicts_in_real_units_and_measures_in_deviations():
    network, output = fit(et.Standardized([1000, 0], [100, 0.01]), [[1200, 0.01], [1400, 0.03]])
    np.testing.assert_allclose(output, [1300, 0.02], rtol=1e-3)
    assert network._freezer._template is not None  # Later predictors need no conversion.
    assert loss(network, [1500, 0.02]) == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize('sigma', [0, 0.75])
def test_a_categorical_value_predicts_the_mean(sigma):
    assert fit(et.CategoricalValue(-10, 30, 21, sigma), [[1.3], [14.5]])[1] == pytest.approx([7.9], abs=0.05)


def test_categorical_targets_by_hand():
    log_probabilities = np.log([0.2, 0.3, 0.5])
    normal = np.diff([math.erf((edge - 1.25) / (0.75 * math.sqrt(2))) for edge in (-0.5, 0.5, 1.5, 2.5)])
    for sigma, target, mass in [
        (0, 12.5, [0, 0.75, 0.25]),
        (0, 99, [0, 0, 1]),
        (0.75, 12.5, normal / normal.sum()),
    ]:
        network, _ = fit(et.CategoricalValue(0, 20, 3, sigma), [[0]], n_steps=0)
        network.params = [np.zeros((1, 3)), log_probabilities]
        assert network.predict([[1]]).item() == pytest.approx(13)
        assert loss(network, [target]) == pytest.approx(-np.dot(mass, log_probabilities), rel=1e-5)


def test_a_gaussian_head_finds_mean_and_deviation():
    network, output = fit(et.Gaussian(), [[1, -3.5], [5, -2.5]])
    np.testing.assert_allclose(output, [[3, -3], [2, 0.5]], atol=0.01)
    assert loss(network, [3, -3]) == pytest.approx(0.5 * math.log(2 * math.pi), abs=0.01)
    network.params = [np.zeros((1, 4)), [0, 0, 200, -200]]
    np.testing.assert_allclose(network.predictor().predict([[1]])[0, 1], [200.001, 0.001], rtol=1e-3)


def test_candidates_find_both_modes_where_a_mean_would_find_neither():
    _, output = fit(et.ActionCandidates(4, temperature=0.01), [[-1, 2], [1, -2]], zero_init=False)
    for mode in ([-1, 2], [1, -2]):
        assert np.abs(output - mode).sum(1).min() < 0.02


def test_a_head_that_does_not_fit_its_activation_says_what_it_needs():
    signature = et.NetworkSignature(et.TensorSignature((1,)), et.TensorSignature((3,)))
    with pytest.raises(et.UsageError, match=r'needs the output \(2, 3\)'):
        et.KerasNetwork(signature, model_fn=functools.partial(et.mlp, output_activation=et.Gaussian()))
