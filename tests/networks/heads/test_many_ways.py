"""The heads for targets with several right answers."""

import functools

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core.signatures import NOISE

VECTOR = et.TensorSignature((2,))


def mixture_network(head):
    signature = et.NetworkSignature(VECTOR, head.output_signature(VECTOR), target=VECTOR, kinds=head)
    return et.KerasNetwork(signature, model_fn=functools.partial(et.mlp, hidden_sizes=()), seed=0)


def test_a_mixtures_loss_is_the_log_density_of_its_output_and_its_mode_is_the_likeliest_mean():
    options = {'n_components': 3, 'mean': [10, -3], 'std': [2, 50], 'min_std': 0.2}
    network, rng = mixture_network(et.GaussianMixture(**options)), np.random.default_rng(0)
    inputs, targets = 2 * rng.normal(size=(20, 2)), rng.normal([10, -3], [2, 50], (20, 2))
    predictor = network.predictor()
    chances, means, stds = np.moveaxis(outputs := predictor.predict(inputs), 2, 0)
    densities = np.exp(-0.5 * ((targets[:, None] - means) / stds) ** 2) / (stds * np.sqrt(2 * np.pi))
    greatest = 1 / (2 * np.pi * 0.2**2 * 2 * 50)
    expected = -np.log((chances[..., 0] * densities.prod(-1)).sum(1) / greatest).mean() / 2
    assert network.evaluate([(inputs, targets)])['loss'] == pytest.approx(expected, rel=1e-4)

    likeliest = chances[..., 0].argmax(1)
    assert len(set(likeliest)) == 3 and predictor.runtime == 'litert'
    modes, kind = means[np.arange(20), likeliest], predictor.signature.heads[0].kind
    np.testing.assert_array_equal([kind.mode(row) for row in outputs], modes)
    only_mode = mixture_network(et.GaussianMixture(**options, only_mode=True))
    only_mode.params = network.params
    np.testing.assert_allclose(only_mode.predict(inputs), modes, rtol=1e-5, atol=1e-4)


def test_a_mixture_samples_each_component_by_its_probability():
    output, rng = np.array([[[0.25], [-10], [1]], [[0.75], [10], [2]]]), np.random.default_rng(0)
    samples = np.ravel([et.NormalMixtureKind().sample(output, rng) for _ in range(2000)])
    assert (samples > 0).mean() == pytest.approx(0.75, abs=0.03)
    assert (samples[samples < 0].std(), samples[samples > 0].std()) == pytest.approx((1, 2), rel=0.1)


def flow_network(n_noise):
    head = et.FlowMatching(mean=500, std=100, width=32, n_blocks=1, n_draws=2)
    inputs = {'observation': et.TensorSignature((1,)), NOISE: et.TensorSignature((n_noise,))}
    return et.KerasNetwork(
        et.NetworkSignature(inputs, VECTOR, kinds=head),
        model_fn=functools.partial(et.mlp, hidden_sizes=()),
        optimizer=keras.optimizers.Adam(5e-3, use_ema=True),
        seed=0,
    )


def test_a_flow_samples_both_ways_as_often_as_they_occur_and_keeps_to_one_in_a_sample(tmp_path):
    rng = np.random.default_rng(0)

    def rows(size):
        place, way = rng.normal(size=(size, 1)), rng.choice([-20, 20], (size, 1), p=[0.3, 0.7])
        return {'observation': place, NOISE: rng.normal(size=(size, 3))}, 500 + 100 * place + way * [1, -1]

    network = flow_network(3)
    network.train(lambda: (rows(64) for _ in range(1500)), 1500)
    network.save(tmp_path / 'flow.ckpt')
    inputs, _ = rows(1000)
    ways = (
        et.load_network(tmp_path / 'flow.ckpt').predictor().predict(inputs)
        - 500
        - 100 * inputs['observation']
    )
    right, left = (np.abs(ways - way).max(1) < 8 for way in ([20, -20], [-20, 20]))
    assert (right.mean(), left.mean()) == pytest.approx((0.7, 0.3), abs=0.1)


def test_a_flow_says_how_much_noise_it_needs():
    with pytest.raises(et.UsageError, match="needs 3 numbers in the input 'noise', but it has 2"):
        flow_network(2)
