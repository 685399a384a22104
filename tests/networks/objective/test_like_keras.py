"""Losses, metrics and optimizers, against what Keras's own `train_on_batch` and `evaluate` do."""

import gin
import keras
import numpy as np
import pytest
from keras import layers, losses, metrics, ops, optimizers

import episodic_trainer as et
from episodic_trainer.networks.saved_network import network_from_state

S = et.TensorSignature
SIGNATURE = et.NetworkSignature(S((2,)), S((3,)))
RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 2)).astype('f') * 3
Y = RNG.integers(0, 2, (8, 3)).astype('f')
KEPT = np.array([1, 0, 1, 1, 0, 1, 1, 1], bool)
ROW_MASK = np.repeat(KEPT[:, None], 3, 1).astype('f')
WEIGHT = RNG.uniform(0.5, 3, 8).astype('f')


def dense(activation=None, **options):
    start = keras.initializers.RandomNormal(0.5, seed=0)
    return layers.Dense(3, activation, kernel_initializer=start, bias_initializer='ones', **options)


def plain(activation=None, kind=keras.Model, **options):
    inputs = keras.Input((2,))
    return kind(inputs, dense(activation, **options)(inputs))


def network_of(model_fn, signature=SIGNATURE, **options):
    options = {'optimizer': optimizers.SGD(0.1), 'jit_compile': False} | options
    return et.KerasNetwork(signature, model_fn=lambda _: model_fn(), **options)


def compiled(model, optimizer=None, **options):
    model.compile(optimizer or optimizers.SGD(0.1), run_eagerly=True, **options)
    return model


def train(network, batch=(X, Y), n_steps=1):
    return network.train(lambda: [batch] * n_steps, n_steps)


def assert_same_weights(network, model):
    for ours, theirs in zip(network.params, model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-5)


def assert_same_step(network, model, batch, *arguments):
    expected = model.train_on_batch(*arguments)
    assert network.evaluate([batch])['loss'] == pytest.approx(expected, rel=1e-4)
    assert train(network, batch)['loss'] == pytest.approx(expected, rel=1e-4)
    assert_same_weights(network, model)


def with_budget(target, output):
    """On small outputs, it is the mean of its elements."""
    return ops.mean((target - output) ** 2, -1) + ops.relu(ops.sum(output, -1) - 3)


def root_mean_square(target, output):
    return ops.sqrt(ops.mean((target - output) ** 2))


class Doubled(losses.MeanSquaredError):
    def __call__(self, target, output, sample_weight=None):
        return 2 * super().__call__(target, output, sample_weight)


@pytest.mark.parametrize(
    ('loss', 'weight'),
    [
        (with_budget, WEIGHT),
        (root_mean_square, None),
        (Doubled(), None),
        (losses.Dice(), None),
        (losses.Tversky(0.3, 0.7, axis=1), WEIGHT),
        (losses.Huber(reduction='sum'), WEIGHT),
        (losses.CosineSimilarity(reduction='sum'), None),
        (losses.MeanAbsoluteError(reduction='mean_with_sample_weight'), WEIGHT),
    ],
)
@pytest.mark.filterwarnings('ignore:JAX cannot compile a loss')
def test_a_step_is_that_of_keras_on_the_unmasked_rows(loss, weight):
    network, model = network_of(plain, loss=loss), compiled(plain(), loss=loss)
    batch = et.Batch(X, np.where(ROW_MASK, Y, np.nan), ROW_MASK, weight)
    assert_same_step(network, model, batch, X[KEPT], Y[KEPT], None if weight is None else weight[KEPT])


def test_a_loss_that_only_seemed_separable_is_trained_whole_or_refused():
    network = network_of(plain, loss=with_budget)
    assert_same_step(network, compiled(plain(), loss=with_budget), (X, Y), X, Y)
    with pytest.raises(et.UsageError, match='not the mean of one value for each element'):
        train(network, (9 * X, Y, np.tile([1, 1, 0], (8, 1))))


def test_rows_of_one_number_keep_their_weights_under_a_mean_over_the_last_axis():
    signature = et.NetworkSignature(S((2,)), S(()))
    network = et.KerasNetwork(
        signature, loss=lambda t, p: ops.mean((t - p) ** 2, -1), metrics=metrics.R2Score(name='r2')
    )
    unexplained = np.mean((network.predict(X) - Y[:, 0])[KEPT] ** 2) / Y[KEPT, 0].var()
    assert network.evaluate([(X, Y[:, 0], KEPT)])['r2'] == pytest.approx(1 - unexplained, rel=1e-4)
    expected = np.mean(WEIGHT * (network.predict(X) - Y[:, 0]) ** 2)
    assert network.evaluate(et.Batch(X, Y[:, 0], None, WEIGHT))['loss'] == pytest.approx(expected, rel=1e-5)


def test_dice_leaves_out_masked_elements_and_refuses_weights():
    network = network_of(lambda: plain('sigmoid'), loss='dice')
    mask = np.random.default_rng(1).random((8, 3)) < 0.6
    expected = float(losses.dice(Y[mask], network.predict(X)[mask]))
    assert network.evaluate([(X, Y, mask)])['loss'] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(et.UsageError, match='rows cannot have weights'):
        train(network, et.Batch(X, Y, None, WEIGHT))
    with pytest.raises(et.UsageError, match='only 0 and 1'):
        train(network, (X, Y, mask / 2))


def stateful():
    return [metrics.RootMeanSquaredError(), metrics.AUC(name='auc'), metrics.R2Score(), metrics.F1Score()]


def test_stateful_metrics_cover_an_epoch_or_a_validation_set():
    network = network_of(
        lambda: plain('sigmoid'), metrics=stateful(), optimizer=optimizers.SGD(0.0), jit_compile=True
    )
    batches = [(X[part], Y[part], ROW_MASK[part]) for part in (slice(4), slice(4, 8))]
    network.evaluate([(X, 1 - Y)])
    results = [network.evaluate(batches), network.train(lambda: batches, 2)]
    for metric in stateful():
        expected = np.array(metric(Y[KEPT], network.predict(X[KEPT])))
        keys = [f'{metric.name}/{index}' for index in range(3)] if expected.ndim else [metric.name]
        for result in results:
            np.testing.assert_allclose([result[key] for key in keys], expected, atol=1e-5)
    assert network.metric_directions()['auc'] == 'max'
    with pytest.raises(et.UsageError, match="'f1_score' .* constant within each row"):
        network.evaluate([(X, Y, Y)])


def test_a_stateful_metric_obeys_a_mask_on_elements_or_says_that_it_cannot():
    class Total(metrics.Metric):
        def __init__(self):
            super().__init__(name='total')
            self.total = self.add_variable((), 'zeros')

        def update_state(self, target, output, sample_weight=None):
            self.total.assign_add(ops.sum(target))

        def result(self):
            return self.total

    network = network_of(plain, metrics=metrics.RootMeanSquaredError(name='rmse'))
    expected = np.sqrt(np.mean((network.predict(X) - Y)[Y > 0] ** 2))
    for each in (network, network_from_state(network.get_state())):
        assert each.evaluate([(X, Y, Y)])['rmse'] == pytest.approx(expected, rel=1e-5)
    network = network_of(plain, metrics=Total())
    assert network.evaluate([(X, Y)] * 2)['total'] == 2 * Y.sum()
    with pytest.raises(et.UsageError, match='does not obey sample_weight'):
        network.evaluate([(X, Y, ROW_MASK)])


def test_a_summed_loss_is_validated_in_batches_of_the_training_size():
    trainer = et.SupervisedTrainer(
        SIGNATURE,
        target=lambda episode: np.tile(Y[0], (8, 1)),
        batch_size=2,
        validation_fraction=0.99,
        seed=0,
    )
    trainer.add_episode(et.Episode.from_arrays(X, [0] * 8, [0.0] * 8))
    gin.parse_config("KerasNetwork.loss = @Huber()\nHuber.reduction = 'sum'")
    loss = losses.Huber(reduction='sum')
    expected = compiled(plain(), loss=loss).evaluate(X, np.tile(Y[0], (8, 1)), batch_size=2, verbose=0)
    assert trainer.validate(network_of(plain))['loss'] == pytest.approx(expected, rel=1e-5)


class Extended(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean((y_pred[:, :2] - x) ** 2)


@keras.saving.register_keras_serializable('tests')
class Replaced(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = dense(kernel_regularizer='l2')

    def call(self, x):
        output = self.dense(x)
        self.add_loss(ops.sum(self.dense.bias**2))
        return output

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.abs(y - y_pred) ** 3) + sum(self.losses)


@pytest.mark.filterwarnings('ignore:JAX cannot compile a loss')
def test_compute_loss_can_extend_the_loss_of_the_heads():
    def model_fn():
        return plain(kind=Extended, kernel_regularizer='l1')

    network, model = network_of(model_fn, loss='huber').clone(), compiled(model_fn(), loss='huber')
    assert_same_step(network, model, et.Batch(X, Y, ROW_MASK, WEIGHT), X[KEPT], Y[KEPT], WEIGHT[KEPT])
    with pytest.raises(et.UsageError, match='model_fn='):
        train(network_from_state(network.get_state()))


@pytest.mark.filterwarnings('ignore:JAX cannot compile a loss')
def test_compute_loss_is_loaded_with_its_class_and_sees_no_padding():
    network = network_from_state(network_of(Replaced).get_state(), jit_compile=False)
    windows = et.Batch(X.reshape(2, 4, 2), Y.reshape(2, 4, 3), None, valid=KEPT.reshape(2, 4))
    assert_same_step(network, compiled(Replaced()), windows, X[KEPT], Y[KEPT])
    with pytest.raises(et.UsageError, match='whole rows'):
        train(network, (X, Y, Y))


def test_what_only_fit_would_use_is_named():
    class Stepping(keras.Model):
        def train_step(self, data):
            return {}

    with pytest.raises(et.UsageError, match='Stepping overrides train_step'):
        network_of(lambda: plain(kind=Stepping))
    with pytest.warns(UserWarning, match='compiled with the loss huber'):
        network_of(lambda: compiled(plain(), loss='huber'))
    with pytest.warns(UserWarning, match='compiled with the loss categorical_crossentropy'):
        network_of(lambda: compiled(plain(), loss=losses.CategoricalCrossentropy(from_logits=True)))
    with pytest.warns(UserWarning, match='compiled with the loss mean_squared_error'):
        network_of(lambda: compiled(plain('softmax'), loss='mse'))


@pytest.mark.filterwarnings('error::UserWarning')
def test_a_compiled_loss_that_the_head_has_anyway_passes():
    network = network_of(lambda: compiled(plain('sigmoid'), loss=losses.BinaryCrossentropy()))
    assert_same_step(network, compiled(plain('sigmoid'), loss='binary_crossentropy'), (X, Y), X, Y)


def test_a_loss_for_each_column_is_refused_whatever_their_number():
    with pytest.raises(et.UsageError, match='must give a value for each row'):
        network_of(plain, loss=losses.CosineSimilarity(axis=0))


def sparing_kernels():
    optimizer = optimizers.AdamW(0.1, weight_decay=0.9)
    optimizer.exclude_from_weight_decay(var_names=['kernel'])
    return optimizer


@pytest.mark.parametrize(
    'make',
    [
        lambda: optimizers.AdamW(0.1, weight_decay=0.9, use_ema=True, ema_overwrite_frequency=2),
        sparing_kernels,
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.1, gradient_accumulation_steps=2)),
        lambda: optimizers.MultiOptimizer(
            optimizers.OptimizerMap(optimizers.SGD(0.01), {'.*bias': optimizers.Adam(0.1)})
        ),
    ],
)
def test_an_optimizer_steps_as_in_keras_after_cloning_and_loading(make):
    network, model = network_of(plain, optimizer=make()), compiled(plain(), make(), loss='mse')
    train(network)
    network = network_from_state(network.clone().get_state(), jit_compile=False)
    train(network, n_steps=3)
    for _ in range(4):
        model.train_on_batch(X, Y)
    assert_same_weights(network, model)


@pytest.mark.parametrize('weight_decay', [0.0, 1e-9])
def test_a_built_optimizer_keeps_its_state_and_takes_new_rates(weight_decay):
    ours, theirs = (compiled(plain(), optimizers.Adam(0.1), loss='mse') for _ in range(2))
    for model in (ours, theirs):
        model.train_on_batch(X, 1 - Y)
    network = network_of(lambda: ours, optimizer=ours.optimizer, weight_decay=weight_decay)
    for rate in (0.3, optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)):
        ours.optimizer.learning_rate = theirs.optimizer.learning_rate = rate
        train(network)
        theirs.train_on_batch(X, Y)
        assert_same_weights(network, theirs)


def test_a_state_without_exclusions_goes_on_sparing_biases_through_two_resumes():
    def adamw():
        return optimizers.AdamW(0.1, weight_decay=0.9)

    state = network_of(plain, optimizer=adamw()).get_state()
    del state['recipe']['undecayed']
    sparing = adamw()
    sparing.exclude_from_weight_decay(var_names=['bias'])
    model = compiled(plain(), sparing, loss='mse')
    for _ in range(2):
        network = network_of(plain, optimizer=adamw())
        train(network)  # What it has traced must not outlast the restore.
        network.set_state(state)
        assert_same_step(network, model, (X, Y), X, Y)
        state = network.get_state()


def test_another_optimizer_starts_afresh_on_loading():
    network = network_of(plain, optimizer='adam')
    train(network)
    loaded = network_from_state(network.get_state(), optimizer=optimizers.SGD(0.1), jit_compile=False)
    model = compiled(plain(), loss='mse')
    model.set_weights(network.params)
    assert_same_step(loaded, model, (X, Y), X, Y)
