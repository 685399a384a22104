"""`loss_fn`, against Keras on the same losses, and through the trainer."""

import functools

import gin
import keras
import numpy as np
import pytest
from keras import layers, ops

import episodic_trainer as et
from episodic_trainer.networks.saved_network import network_from_state
from tests.networks.objective.test_like_keras import (
    KEPT,
    ROW_MASK,
    SIGNATURE,
    WEIGHT,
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


def symmetric(model, batch):
    output, mirrored = model(batch.input), model(batch.extras['mirrored'])
    return {'fit': (output - batch.target) ** 2, 'symmetry': ops.mean(ops.abs(output - mirrored))}


def test_a_step_is_that_of_keras_on_the_same_losses():
    class Reference(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            first = super().compute_loss(x, y, y_pred, sample_weight)
            mirrored = self(-x)
            return (
                first
                + 0.5 * ops.mean(ops.abs(y_pred - mirrored))
                + 0.01 * ops.sum(ops.abs(mirrored)) / len(X)
            )

    model_fn = functools.partial(plain, activity_regularizer='l1', kernel_regularizer='l2')
    network = network_of(model_fn, loss_fn=symmetric, loss_weights={'symmetry': 0.5}, metrics='mae')
    state = network.clone().get_state()
    with pytest.raises(et.UsageError, match='Pass loss_fn= to load_network'):
        train(network_from_state(state))
    network = network_from_state(state, loss_fn=symmetric)
    batch = et.Batch(X, Y, None, WEIGHT, {'mirrored': -X.astype(float), 'note': np.array(['text'] * 8)})
    error, evaluated = network.predict(X) - Y, network.evaluate(batch)
    assert evaluated['fit'] == pytest.approx(np.mean(WEIGHT[:, None] * error**2), rel=1e-5)
    assert evaluated['mae'] == pytest.approx(np.abs(error).mean(), rel=1e-5)
    model = compiled(model_fn(kind=Reference), loss='mse')
    assert evaluated['loss'] == pytest.approx(model.train_on_batch(X, Y, WEIGHT), rel=1e-5)
    assert train(network, batch) == pytest.approx(evaluated, rel=1e-5)
    assert_same_weights(network, model)


class World(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = dense(name='encoder')
        self.dynamics = keras.Sequential(
            [keras.Input((3,)), layers.BatchNormalization(), dense()], name='dynamics'
        )

    def call(self, x):
        return self.encoder(x)


def unrolled(model, batch):
    hidden, errors = model(batch.input[:, 0]), []
    for step in range(batch.input.shape[1]):
        with model.without_padding(batch.valid[:, step]):
            hidden = model.dynamics(hidden)
        errors.append(ops.mean((hidden - batch.target[:, step]) ** 2, -1))
    assert model.get_layer('dynamics') is model.dynamics
    return {'next': ops.stack(errors, 1), 'size': ops.full((), batch.input.shape[0] + 0.0)}


def test_parts_of_a_model_unroll_along_windows_and_train_only_in_training():
    network = network_of(World, loss_fn=unrolled, loss_weights={'size': 0})
    windows = et.Batch(X.reshape(4, 2, 2), Y.reshape(4, 2, 3), None, valid=KEPT.reshape(4, 2))
    before = network.params
    assert network.evaluate(windows)['size'] == 4
    assert all(map(np.array_equal, before, network.params))
    hidden = network.predict(X[::2])
    train(network, windows.replace(valid=np.outer(KEPT[::2], [True, False])))
    moving_mean = next(each for each in network.model.weights if each.name == 'moving_mean')
    np.testing.assert_allclose(moving_mean.numpy(), 0.01 * hidden[KEPT[::2]].mean(0), rtol=1e-4)


def test_a_recurrent_model_is_unrolled_as_the_heads_own_losses_have_it():
    signature = et.NetworkSignature({'seen': S((2,)), 'state': S((4,))}, {'state': S((4,)), 'y': S((3,))})
    inputs = {'seen': X.reshape(2, 4, 2), 'state': np.ones((2, 4))}
    windows = et.Batch(inputs, {'state': None, 'y': Y.reshape(2, 4, 3)}, None, valid=KEPT.reshape(2, 4))
    options = {'model_fn': et.recurrent, 'seed': 0, 'optimizer': 'sgd', 'jit_compile': False}
    own = et.KerasNetwork(
        signature, loss_fn=lambda model, b: {'y': (model(b.input)['y'] - b.target['y']) ** 2}, **options
    )
    usual = et.KerasNetwork(signature, **options)
    assert train(own, windows)['y'] == pytest.approx(train(usual, windows)['y/loss'], rel=1e-5)
    assert all(map(functools.partial(np.allclose, atol=1e-6), own.params, usual.params))


@gin.configurable
def scaled_error(model, batch, scale=1.0):
    return {'error': scale * (model(batch.input)[:, 0] - batch.extras[:, 0]) ** 2}


def test_through_the_trainer_with_gin_priorities_and_validation():
    gin.parse_config('KerasNetwork.loss_fn = @scaled_error\nscaled_error.scale = 2.0')
    network, seen = network_of(plain, optimizer=keras.optimizers.SGD(0.0)), []
    trainer = et.SupervisedTrainer(
        SIGNATURE,
        target=lambda episode: Y,
        extras=et.target_reward,
        batch_size=4,
        n_steps_per_epoch=3,
        priority_exponent=1.0,
        priority_fn=lambda losses: seen.extend(losses) or losses,
        validation_fraction=0.5,
        seed=0,
    )
    for shift in range(8):
        trainer.add_episode(et.Episode.from_arrays(np.roll(X, shift, 0), [0] * 8, np.roll(WEIGHT, shift)))
    errors = 2 * (network.predict(X)[:, 0] - WEIGHT) ** 2
    assert set(trainer.train_epoch(network)) == {'loss', 'error'}
    assert len(seen) == 12
    assert all(np.isclose(each, errors, rtol=1e-4).any() for each in seen)
    assert trainer.validate(network) == pytest.approx(
        {'loss': errors.mean(), 'error': errors.mean()}, rel=1e-5
    )


def mean_error(model, batch):
    return {'error': ops.mean((model(batch.input) - batch.target) ** 2)}


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'loss_fn': lambda model, batch: ops.sum(model(batch.input))}, 'must return a dict'),
        ({'loss_fn': lambda model, batch: {'a': ops.sum(model(batch.input), 0)}}, r"'a' has shape \(3,\)"),
        ({'loss_fn': lambda model, batch: {'a': batch.input.numpy()}}, 'keras.ops'),
        ({'loss_fn': lambda model, batch: {'a': batch.input}}, 'does not depend on any trainable'),
        ({'loss_fn': mean_error, 'loss_weights': {'eror': 2}}, "Did you mean 'error'"),
        ({'loss_fn': mean_error, 'loss': 'mae'}, 'not both'),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(et.UsageError, match=message):
        train(network_of(plain, **options))


def test_what_a_single_number_cannot_obey_is_named():
    network = network_of(plain, loss_fn=mean_error)
    with pytest.raises(et.UsageError, match='Priorities need a loss for each row'):
        network.train_chunks([et.Batch(X, Y, None)], 8, 1, print)
    with pytest.warns(UserWarning, match='never reads') as caught:
        network.evaluate(et.Batch(X, Y, ROW_MASK, WEIGHT, valid=KEPT))
    assert len(caught) == 3


@pytest.mark.filterwarnings('error::UserWarning')
def test_weights_outside_the_model_are_named_unless_they_are_meant_to_stay():
    other = plain(name='critic')

    def trained(wrap):
        def loss_fn(model, batch):
            return {'error': (model(batch.input) - wrap(other(batch.input))) ** 2}

        train(network_of(plain, loss_fn=loss_fn))

    with pytest.warns(UserWarning, match='outside the model.*critic/kernel'):
        trained(lambda x: x)
    trained(ops.stop_gradient)
    other.trainable = False
    trained(lambda x: x)


@pytest.mark.parametrize('transform', [None, functools.partial(et.windows, length=4)])
def test_the_trainer_needs_no_target_for_a_loss_fn(transform):
    def loss_fn(model, batch):
        return {'size': model(batch.input) ** 2}

    options = {'target': None, 'transform': transform, 'n_steps_per_epoch': 1, 'priority_exponent': 0.5}
    trainer = et.SupervisedTrainer(SIGNATURE, **options)
    trainer.add_episode(et.Episode.from_arrays(np.tile(X[0], (6, 1)), [0] * 6, [0.0] * 6))
    network = network_of(plain, loss_fn=loss_fn)
    expected = np.mean(network.predict(X[:1]) ** 2)
    assert trainer.train_epoch(network)['size'] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(et.UsageError, match='Every target is None, so there is no loss'):
        trainer.train_epoch(network_of(plain))


def test_a_mask_that_lacks_its_target_is_named():
    trainer = et.SupervisedTrainer(SIGNATURE, target=None, mask=et.mask_one, n_steps_per_epoch=1)
    trainer.add_episode(et.Episode.from_arrays(X, [0] * 8, WEIGHT))
    network = network_of(plain, loss_fn=lambda model, batch: {'size': model(batch.input) ** 2})
    with pytest.warns(UserWarning, match=r'mask \(mask_one\) never reaches the loss_fn'):
        trainer.train_epoch(network)
