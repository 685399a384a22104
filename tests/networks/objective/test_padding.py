"""Steps on padded windows, against the same steps without the padding."""

import keras
import numpy as np
import pytest
from keras import layers

import episodic_trainer as et
from tests.networks.objective.test_like_keras import (
    KEPT,
    S,
    X,
    Y,
    assert_same_weights,
    compiled,
    dense,
    network_of,
    plain,
    train,
)


def body():
    """Its batch normalisation is nested, on another axis than the last, and sees each row twice."""
    return keras.Sequential(
        [
            keras.Input((2,)),
            dense(activity_regularizer='l2'),
            layers.Lambda(lambda x: keras.ops.reshape(keras.ops.stack([x, x * x], 1), (-1, 3, 1)), (3, 1)),
            layers.BatchNormalization(axis=1, momentum=0.5),
            layers.Lambda(lambda x: keras.ops.sum(keras.ops.reshape(x, (-1, 2, 3)), 1), (3,)),
        ]
    )


def test_steps_of_windows_are_like_rows():
    network, model = network_of(body, jit_compile=True), compiled(body(), loss='mse')
    windows = et.Batch(X.reshape(2, 4, 2), Y.reshape(2, 4, 3), None, valid=KEPT.reshape(2, 4))
    assert train(network, windows)['loss'] == pytest.approx(model.train_on_batch(X[KEPT], Y[KEPT]), rel=1e-4)
    assert_same_weights(network, model)
    assert network.evaluate(windows) == pytest.approx(network.evaluate([(X[KEPT], Y[KEPT])]), rel=1e-4)


def test_a_model_with_a_time_axis_of_its_own():
    def model_fn(length=4):
        return keras.Sequential([keras.Input((length, 2)), layers.BatchNormalization(momentum=0.5), dense()])

    network = network_of(model_fn, et.NetworkSignature(S((4, 2)), S((4, 3))))
    valid = np.arange(4) < [[3], [2]]
    inputs, targets = X.reshape(2, 4, 2), Y.reshape(2, 4, 3)
    train(network, et.Batch(inputs, targets, None, valid=valid))
    model = compiled(model_fn(5), loss='mse')
    model.train_on_batch(inputs[valid][None], targets[valid][None])
    assert_same_weights(network, model)


@pytest.mark.filterwarnings('ignore:When providing `inputs` as a dict')
def test_a_recurrent_model_counts_burn_in_and_leaves_out_padding():
    signature = et.NetworkSignature({'seen': S((2,)), 'state': S((3,))}, {'state': S((3,)), 'y': S((3,))})

    def model_fn():
        inputs = et.make_inputs(signature.input)
        seen = layers.BatchNormalization(momentum=0.5)(inputs['seen'])
        hidden = dense(activity_regularizer='l2', kernel_regularizer='l1')(seen) + inputs['state']
        return keras.Model(inputs, {'state': hidden, 'y': 2 * hidden})

    def step(seen, targets, valid):
        network = network_of(model_fn, signature)
        inputs = {'seen': seen, 'state': np.zeros((len(seen), 3))}
        metrics = train(network, et.Batch(inputs, {'state': None, 'y': targets}, None, valid=valid))
        return network, metrics

    seen, targets = X.reshape(2, 4, 2), Y.reshape(2, 4, 3)
    valid = np.tile([False, True, True, True], (2, 1))
    expected, expected_metrics = step(seen, targets, valid)
    network, metrics = step(*(np.pad(x, [(0, 1), (0, 2), (0, 0)][: x.ndim]) for x in (seen, targets, valid)))
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)
    kernel = plain().get_weights()[0]
    activity = (seen - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-3) @ kernel + 1
    penalty = 0.01 * (np.abs(kernel).sum() + (activity**2).sum(-1).mean())
    assert metrics['loss'] - metrics['y/loss'] == pytest.approx(penalty, abs=1e-4)
    assert_same_weights(network, expected.model)
    moving_mean = next(each for each in network.model.weights if each.name == 'moving_mean')
    np.testing.assert_allclose(moving_mean.numpy(), 0.5 ** np.arange(4, 0, -1) @ seen.mean(0), rtol=1e-5)


WINDOWS = et.Batch(X.reshape(2, 4, 2), Y.reshape(2, 4, 3), None, valid=np.arange(4) < [[4], [2]])


def test_a_loss_fn_keeps_padding_out_of_a_slice_of_windows_or_is_warned():
    def later_steps(model, batch):
        error = (model(batch.input[:, 1:]) - batch.target[:, 1:]) ** 2
        return {'error': keras.ops.pad(error, [(0, 0), (1, 0), (0, 0)]) * 6 / 4}  # The first steps count too.

    def guarded(model, batch):
        with model.without_padding(batch.valid[:, 1:]):
            return later_steps(model, batch)

    network, model = network_of(body, loss_fn=guarded), compiled(body(), loss='mse')
    train(network, WINDOWS)
    model.train_on_batch(X[[1, 2, 3, 5]], Y[[1, 2, 3, 5]])
    assert_same_weights(network, model)
    with pytest.warns(UserWarning, match='padding may enter batch normalisation'):
        network_of(body, loss_fn=later_steps).evaluate(WINDOWS)


@pytest.mark.filterwarnings('error::UserWarning')
def test_an_added_loss_that_counts_padding_is_named():
    class Adding(layers.Layer):
        def __init__(self, penalty):
            super().__init__()
            self.penalty = penalty

        def call(self, x):
            self.add_loss(self.penalty(x))
            return x

    def evaluate(penalty):
        return network_of(lambda: keras.Sequential([body(), Adding(penalty)])).evaluate(WINDOWS)

    evaluate(lambda x: keras.ops.ones(()))
    with pytest.warns(UserWarning, match='add_loss .* padding counts'):
        evaluate(lambda x: keras.ops.mean(x**2))
