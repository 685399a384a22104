import functools

import keras
import numpy as np
import pytest

import episodic_trainer as et

INPUTS = np.random.default_rng(0).standard_normal((6, 3)).astype(np.float32)


def build(head, **options):
    target = et.TensorSignature((1 + np.size(head.sizes),))
    signature = et.NetworkSignature(
        et.TensorSignature((3,)), head.output_signature(target), target=target, kinds=head
    )
    return et.KerasNetwork(
        signature, model_fn=functools.partial(et.mlp, hidden_sizes=(4,)), seed=0, **options
    )


def test_the_loss_is_that_of_the_mean_over_the_elements_taken():
    network = build(et.ActionValues([2, 4], low=[5, -1], std=3.0))
    outputs = network.predict(INPUTS)
    np.testing.assert_allclose(outputs[:, 0, 1:], outputs[:, 0, [1, 1, 1]], rtol=1e-6)
    first, second, returns = np.array([0, 1, 1, 0, 1, 0]), np.array([3, 0, 2, 1, 1, 3]), np.arange(6.0)
    values = (outputs[range(6), 0, first] + outputs[range(6), 1, second]) / 2
    target = np.column_stack([returns, first + 5, second - 1])
    assert network.evaluate([(INPUTS, target)])['loss'] == pytest.approx(np.mean((values - returns) ** 2) / 9)
    np.testing.assert_allclose(network.signature.heads[0].kind.value_of(outputs, target[:, 1:]), values)


def test_the_values_of_a_quantity_lie_on_a_polynomial():
    [values] = build(et.ActionValues([9], 100, 300, degree=2)).predict(INPUTS)[0]
    assert np.abs(np.diff(values, 2)).min() > 1e-3
    np.testing.assert_allclose(np.diff(values, 3), 0, atol=1e-5)


def test_rescaling_keeps_the_outputs_and_their_average_and_is_saved(tmp_path):
    network = build(et.ActionValues(3), optimizer=keras.optimizers.Adam(0.1, use_ema=True), jit_compile=False)
    batch = INPUTS, np.column_stack([np.arange(6.0), np.arange(6) % 3])
    network.train(lambda: [batch] * 3, 3)
    live, averaged = network.predict(INPUTS), network.predictor().predict(INPUTS)
    loss = network.evaluate([batch])['loss']
    network.rescale_output('', 100.0)
    network.save(tmp_path / 'network')
    for each in (network, et.load_network(tmp_path / 'network')):
        np.testing.assert_allclose(each.predict(INPUTS), live, atol=1e-5)
        assert each.evaluate([batch])['loss'] == pytest.approx(loss / 100**2, rel=1e-4)
    np.testing.assert_allclose(network.predictor().predict(INPUTS), averaged, atol=1e-5)


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [((0,), 'sizes'), (([3, 3], [0, 0, 0]), 'shaped like sizes'), ((3, 1, 0), 'low ≤ high')],
)
def test_bad_choices_are_refused(arguments, message):
    with pytest.raises(et.UsageError, match=message):
        et.ActionValues(*arguments)


def test_the_mean_gives_no_choice_an_advantage():
    head = et.ActionValues(5, degree=3, mean=1000.0)
    np.testing.assert_allclose(head.activate(np.full((1, 4), 1000, np.float32)), 1000)
