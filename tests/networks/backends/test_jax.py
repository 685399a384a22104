"""What is particular to JAX: several devices, running ahead, and state that a pure function would lose."""

import keras
import numpy as np
import pytest

import episodic_trainer as et

pytestmark = pytest.mark.jax_only
S = et.TensorSignature
LINE = et.NetworkSignature(S((1,)), S((1,)))


def one_weight(_):
    return keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer='ones')]
    )


def normalized_model(signature):
    inputs = keras.Input((3,))
    hidden = keras.layers.BatchNormalization(momentum=0.5)(keras.layers.Dense(8, use_bias=False)(inputs))
    hidden = keras.layers.Dropout(0.2)(keras.ops.relu(hidden))
    return keras.Model(
        inputs, {'value': keras.layers.Dense(1)(hidden), 'other': keras.layers.Dense(1)(hidden)}
    )


def trained_on(devices, batch_size):
    signature = et.NetworkSignature(S((3,)), {'value': S((1,)), 'other': S((1,))})
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.5, use_ema=True, ema_momentum=0.7)
    network = et.KerasNetwork(
        signature, model_fn=normalized_model, optimizer=optimizer, seed=0, devices=devices
    )
    rng, size = np.random.default_rng(0), 6 * batch_size
    # The halves of each batch differ in their inputs' mean, and in how many of their rows count.
    is_first_half = (np.arange(size) % batch_size < batch_size // 2)[:, None]
    inputs = rng.normal(size=(size, 3)) + 3 * is_first_half
    masks = {'value': rng.random((size, 1)) < np.where(is_first_half, 0.9, 0.2), 'other': None}
    batch = et.Batch(inputs, {'value': 5 * inputs[:, :1], 'other': inputs[:, 1:2]}, masks, rng.random(size))
    row_losses = []
    metrics = network.train_chunks([batch] * 2, batch_size, 6, row_losses.append)
    state = network.get_state()
    numbers = [*metrics.values(), *network.evaluate([batch]).values(), *row_losses]
    return network, [
        *numbers,
        *state['variables'],
        *state['optimizer'],
        *network.predict(inputs[:3]).values(),
    ]


@pytest.mark.parametrize('batch_size', [8, 7])
def test_two_devices_give_what_one_gives(batch_size):
    (_, expected), (network, actual) = trained_on(1, batch_size), trained_on(2, batch_size)
    assert network.devices == network.clone().devices == ['CPU:0', 'CPU:1']
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_each_device_gets_its_share_of_a_batch():
    shares = []

    def loss_fn(model, batch):
        import jax

        jax.debug.inspect_array_sharding(batch.input, callback=lambda x: shares.append(x.shard_shape((6, 1))))
        return {'loss': model(batch.input) ** 2}

    et.KerasNetwork(LINE, loss_fn=loss_fn, devices=2).train(lambda: [(np.ones((6, 1)), None)], 1)
    assert set(shares) == {(3, 1)}


def test_a_network_stays_on_the_device_that_it_was_given():
    network = et.KerasNetwork(LINE, optimizer=keras.optimizers.Adam(), device='cpu:1')
    network.train(lambda: [([[1]], [[2]])], 1)
    network.params = network.params
    for each in (network, network.clone()):
        variables = each.model.variables + each.optimizer.variables
        assert {device.id for variable in variables for device in variable.value.devices()} == {1}


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'devices': 3}, 'sees only CPU:0, CPU:1. .* JAX_NUM_CPU_DEVICES'),
        ({'devices': 0}, 'devices must be'),
        ({'devices': ['CPU:1', 'cpu:1']}, 'must be different'),
        ({'devices': 2, 'device': 'CPU:0'}, 'not both'),
    ],
)
def test_impossible_devices_are_refused(options, message):
    with pytest.raises(et.UsageError, match=message):
        et.KerasNetwork(LINE, **options)


def test_a_stream_may_reuse_its_arrays_and_sees_each_chunk_s_weights():
    network = et.KerasNetwork(LINE, model_fn=one_weight, optimizer=keras.optimizers.SGD(0.001))
    inputs, seen = np.ones((4000, 1), np.float32), []

    def chunks():
        target = np.zeros_like(inputs)
        for goal in (5, -3):
            target[:] = goal
            yield et.Batch(inputs, target, None)
            target[:] = np.nan
            seen.append((network.n_steps, network.params[0].item()))

    network.train_chunks(chunks(), 8, 500)
    first = 5 - 4 * 0.998**500
    np.testing.assert_allclose(seen, [(500, first), (1000, -3 + (first + 3) * 0.998**500)], atol=1e-3)


@pytest.mark.filterwarnings('ignore:input reaches')
def test_divergence_stops_the_chunk_that_was_drawn_ahead():
    network = et.KerasNetwork(LINE, model_fn=one_weight)
    inputs = np.float32([[1], [1e30], [1]])
    with pytest.raises(et.DivergenceError, match='at step 2'):
        network.train_chunks([et.Batch(inputs, 0 * inputs, None)] * 2, 1, 3)
    assert network.n_steps == network.optimizer.iterations.numpy() == 2


@pytest.mark.parametrize('wrap', [lambda optimizer: optimizer, keras.optimizers.LossScaleOptimizer])
def test_variables_outside_the_model_are_read_anew_at_each_step(wrap):
    goal, rate = keras.Variable(2.0, trainable=False), keras.Variable(0.5, trainable=False)
    network = et.KerasNetwork(
        LINE,
        model_fn=one_weight,
        optimizer=wrap(keras.optimizers.SGD(lambda: rate * 1)),
        loss_fn=lambda model, batch: {'loss': (model(batch.input) - goal) ** 2},
    )
    network.train(lambda: [([[1]], None)], 1)
    assert network.params[0].item() == 2
    assert network.evaluate([([[1]], None)]) == {'loss': 0}
    goal.assign(6.0)
    rate.assign(0.25)
    assert network.evaluate([([[1]], None)]) == {'loss': 16}
    network.train(lambda: [([[1]], None)], 1)
    assert (network.params[0].item(), network.n_compilations) == (4, 1)


def test_a_multi_optimizer_takes_an_untrained_head_and_a_new_schedule():
    def two_weights(_):
        inputs = keras.Input((1,))
        return keras.Model(inputs, [one_weight(_)(inputs), one_weight(_)(inputs)])

    optimizer = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.25)))
    signature = et.NetworkSignature(S((1,)), [S((1,)), S((1,))])
    network = et.KerasNetwork(signature, model_fn=two_weights, optimizer=optimizer)
    network.train(lambda: [([[1]], [np.array([[3]]), None])], 1)
    network.optimizer.optimizers[0].learning_rate = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 1.0)
    network.train(lambda: [([[1]], [np.array([[3]]), None])], 1)
    assert [each.item() for each in network.params] == [3, 1]


def test_two_devices_take_an_odd_batch_that_cannot_be_compiled():
    network = et.KerasNetwork(LINE, model_fn=one_weight, loss=lambda _, x: keras.ops.max(x), devices=2)
    inputs = np.float32([[1], [5], [2]])
    with pytest.warns(UserWarning, match='cannot compile'):
        assert network.evaluate([(inputs, inputs, inputs < 5)]) == {'loss': 2}


def test_integers_that_are_cut_off_are_reported():
    network = et.KerasNetwork(LINE, model_fn=one_weight, loss_fn=lambda model, x: {'loss': model(x.input)})
    with pytest.warns(UserWarning, match='beyond 32 bits'):
        network.evaluate([et.Batch([[1]], None, None, extras={'time': np.array([1 << 40])})])


def test_64_bit_counts_and_offsets_survive_training_and_saving():
    signature = et.NetworkSignature(S((1,), np.float64), S((1,)))
    network, times = (
        et.KerasNetwork(signature, model_fn=one_weight, normalize_inputs=True),
        [[1e12], [1e12 + 2]],
    )
    network.observe_inputs(np.array(times))
    assert network.train(lambda: [(times, [[-1], [1]])], 1)['loss'] == 0
    network.params = [np.int64(1 << 40) if each.dtype == np.int64 else each for each in network.params]
    network.train(lambda: [(times, [[-1], [1]])], 1)
    twin = network.clone()
    assert twin.n_observed_inputs == 1 << 40
    assert twin.predict(times).tolist() == [[-1], [1]]


def test_a_growing_validation_set_is_measured_whole():
    network = et.KerasNetwork(LINE, model_fn=one_weight)
    for size in (70, 300, 301):
        inputs = np.linspace(0, 1, size)[:, None]
        assert network.evaluate([(inputs, 0 * inputs)])['loss'] == pytest.approx((inputs**2).mean())


def test_a_variable_that_is_made_at_each_step_is_named():
    def loss_fn(model, batch):
        return {'loss': model(batch.input) * keras.random.normal((), seed=keras.random.SeedGenerator(0))}

    with pytest.raises(et.UsageError, match='SeedGenerator'):
        et.KerasNetwork(LINE, model_fn=one_weight, loss_fn=loss_fn).train(lambda: [([[1]], None)], 1)
