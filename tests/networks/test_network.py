import functools
import inspect
import itertools
import random

import gin
import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.networks import gin_names
from episodic_trainer.networks.saved_network import network_from_state

SIGNATURE = et.NetworkSignature(
    et.TensorSignature((5,)),
    {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((3,))},
    {'policy': 'legal'},
)
MLP = functools.partial(et.mlp, hidden_sizes=(8,), output_activation={'policy': 'softmax'})


def make_batches(n, size=6):
    rng = np.random.default_rng(0)
    batches = []
    for _ in range(n):
        inputs = rng.normal(size=(size, 5)).astype(np.float32)
        action = inputs[:, :3].argmax(1)
        target = {'value': inputs[:, 3:4] * 2, 'policy': np.eye(3, dtype=np.float32)[action]}
        mask = {
            'value': (rng.random((size, 1)) < 0.7).astype(np.float32),
            'policy': (rng.random((size, 3)) < 0.7) | (target['policy'] > 0),
        }
        batches.append(et.Batch(inputs, target, mask, rng.random(size).astype(np.float32)))
    return batches


def train(network, batches):
    return network.train(lambda: iter(batches), len(batches))


def assert_same(first, second, tolerance=0):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


def loss_and_gradients(weights, batch):
    """Backpropagation through `MLP` by hand, for weights that are keyed by their shapes."""
    target, mask, weight = batch.target, batch.mask, batch.weight[:, None]
    hidden = np.maximum(batch.input @ weights[5, 8] + weights[(8,)], 0)
    error = hidden @ weights[8, 1] + weights[(1,)] - target['value']
    share = 0.3 * weight * mask['value'] / max(mask['value'].sum(), 1)
    policy = mask['policy'] * np.exp(hidden @ weights[8, 3] + weights[(3,)])
    policy /= policy.sum(1, keepdims=True)
    loss = (share * error**2).sum() - (batch.weight * np.log((policy * target['policy']).sum(1))).mean()
    by_value, by_logits = 2 * share * error, weight * (policy - target['policy']) / len(weight)
    by_hidden = (hidden > 0) * (by_value @ weights[8, 1].T + by_logits @ weights[8, 3].T)
    layers = [(batch.input, by_hidden), (hidden, by_value), (hidden, by_logits)]
    return loss, [each for inputs, delta in layers for each in (inputs.T @ delta, delta.sum(0))]


@pytest.mark.parametrize('jit_compile', [True, False])
def test_the_compiled_loop_matches_plain_steps_and_compiles_once(jit_compile):
    network = et.KerasNetwork(
        SIGNATURE,
        model_fn=MLP,
        optimizer=keras.optimizers.Adam(
            keras.optimizers.schedules.CosineDecay(0.01, 300), global_clipnorm=0.5
        ),
        loss_weights={'value': 0.3},
        weight_decay=0.1,
        jit_compile=jit_compile,
        seed=0,
    )
    weights = {each.shape: each.astype(float) for each in network.params}
    means, squares, steps = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0), itertools.count()

    def plain_step(batch):
        loss, gradients = loss_and_gradients(weights, batch)
        step = next(steps)
        rate = 0.005 * (1 + np.cos(np.pi * step / 300))
        clip = min(1, 0.5 / np.sqrt(sum(np.square(each).sum() for each in gradients)))
        for gradient in gradients:
            key = gradient.shape
            means[key] = 0.9 * means[key] + 0.1 * clip * gradient
            squares[key] = 0.999 * squares[key] + 0.001 * (clip * gradient) ** 2
            weights[key] *= 1 - 0.1 * rate * (len(key) == 2)
            correction = np.sqrt(1 - 0.999 ** (step + 1)) / (1 - 0.9 ** (step + 1))
            weights[key] -= rate * correction * means[key] / (np.sqrt(squares[key]) + 1e-7)
        return loss

    batches = make_batches(280)
    for epoch in (batches[:3], batches[3:10], batches[10:]):
        assert train(network, epoch)['loss'] == pytest.approx(np.mean([*map(plain_step, epoch)]), rel=1e-4)
    assert_same(network.params, weights.values(), 2e-4)
    assert (network.n_compilations, network.n_steps) == (1, 280)


def test_train_takes_exactly_its_steps_from_one_stream_that_may_reuse_its_arrays():
    network, twin = (et.KerasNetwork(SIGNATURE, model_fn=MLP, seed=0, jit_compile=False) for _ in range(2))
    batches, taken = make_batches(9), []

    def stream():
        reused = batches[0].map(np.copy)
        for batch in batches:
            reused.map(np.copyto, batch)
            taken.append(batch)
            yield reused

    assert network.train(stream, 5) == train(twin, batches[:5])
    assert len(taken) == 5
    with pytest.raises(et.UsageError, match='ended after 2 batches'):
        network.train(lambda: batches[:2], 3)


def test_pairs_and_triples_are_batches_too():
    model_fn = functools.partial(et.mlp, hidden_sizes=(), output_zero_init=True)
    signature = et.NetworkSignature(*[et.TensorSignature((1,))] * 2)
    network = et.KerasNetwork(signature, model_fn=model_fn, jit_compile=False)
    inputs, targets = [[0], [0]], [[1], [3]]
    assert network.evaluate([(inputs, targets)]) == {'loss': 5}
    assert network.evaluate([(inputs, targets, [[0], [1]])]) == {'loss': 9}
    assert network.train(lambda: [(inputs, targets)], 1) == {'loss': 5}


def test_zero_initialised_heads_start_neutral_and_learn():
    network = et.KerasNetwork(
        SIGNATURE,
        model_fn=functools.partial(MLP, output_zero_init=True),
        optimizer=keras.optimizers.Adam(0.02),
        seed=0,
    )
    batches = make_batches(300)
    outputs = network.predict(batches[0].input[:1], {'policy': [[1, 0, 1]]})
    assert (outputs['value'].tolist(), outputs['policy'].tolist()) == ([[0]], [[0.5, 0, 0.5]])
    before = network.evaluate(batches[:50])
    train(network, batches[50:])
    assert all(value < 0.3 * before[name] for name, value in network.evaluate(batches[:50]).items())


def test_zero_initialisation_is_per_head():
    network = et.KerasNetwork(
        SIGNATURE, model_fn=functools.partial(MLP, output_zero_init={'value': True}), seed=0
    )
    outputs = network.predict(make_batches(1)[0].input)
    assert not outputs['value'].any()
    assert outputs['policy'].std() > 0.01


def test_averaging_leaves_the_live_weights_alone_and_serves_the_predictor():
    def build():
        optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
        return et.KerasNetwork(SIGNATURE, model_fn=MLP, optimizer=optimizer, seed=0, jit_compile=False)

    batches, stepwise, whole, average = make_batches(10), build(), build(), None
    inputs = batches[0].input
    np.testing.assert_allclose(
        whole.predictor().predict(inputs)['value'], whole.predict(inputs)['value'], atol=1e-6
    )
    for batch in batches:
        train(stepwise, [batch])
        average = [(a + b) / 2 for a, b in zip(average or stepwise.params, stepwise.params, strict=True)]
    train(whole, batches)
    assert_same(stepwise.params, whole.params)
    stepwise.params = average
    for averaged, expected in ((True, stepwise), (False, whole)):
        actual = whole.predictor(averaged=averaged).predict(inputs)
        np.testing.assert_allclose(actual['value'], expected.predict(inputs)['value'], atol=1e-5)


def test_predict_is_not_traced_for_each_batch_size():
    calls = []

    class Counting(keras.layers.Dense):
        def call(self, inputs):
            calls.append(inputs)
            return super().call(inputs)

    signature = et.NetworkSignature(et.TensorSignature((5,)), et.TensorSignature((2,)))
    network = et.KerasNetwork(signature, model_fn=lambda _: keras.Sequential([Counting(2)]))
    calls.clear()
    kernel, bias = network.params
    for size in [*range(65), 9000]:
        inputs = np.random.default_rng(size).normal(size=(size, 5))
        np.testing.assert_allclose(network.predict(inputs), inputs @ kernel + bias, atol=1e-5)
    assert len(calls) == {'tensorflow': 1, 'jax': 9}[keras.backend.backend()]  # There, each power of two.


def with_state(signature):
    inputs = et.make_inputs(signature.input)
    hidden = keras.layers.Dropout(0.5)(keras.layers.BatchNormalization()(keras.layers.Dense(8)(inputs)))
    heads, masks = et.make_output_heads(hidden, signature, {'policy': 'softmax'})
    return keras.Model((inputs, masks), heads)


def test_saved_cloned_and_loaded_networks_carry_on_exactly(tmp_path):
    options = {
        'model_fn': with_state,
        'weight_decay': 0.1,
        'loss': {'value': keras.losses.Huber(0.3)},
        'loss_weights': {'policy': 2},
        'jit_compile': False,
    }
    network, restored = (et.KerasNetwork(SIGNATURE, seed=seed, **options) for seed in (0, 1))
    batches = make_batches(10)
    train(network, batches[:5])
    before = network.params
    network.evaluate(batches)
    assert_same(network.params, before)
    network.save(tmp_path / 'network')
    restored.restore(tmp_path / 'network')
    copies = [restored, network.clone(), network_from_state(network.get_state(), jit_compile=False)]
    expected = train(network, batches[5:])
    for other in copies:
        assert_same(other.params, before)
        assert train(other, batches[5:]) == expected
        assert_same(other.params, network.params)


def test_a_checkpoint_of_another_model_is_refused_whole(tmp_path):
    et.KerasNetwork(SIGNATURE, model_fn=MLP, optimizer='sgd').save(tmp_path)
    network = et.KerasNetwork(SIGNATURE, model_fn=MLP)
    before = network.params
    with pytest.raises(et.UsageError, match='same model_fn and optimizer'):
        network.restore(tmp_path)
    assert_same(network.params, before)


def test_users_code_is_never_loaded_and_never_silently_replaced():
    def with_lambda(_):
        return keras.Sequential([keras.layers.Dense(2), keras.layers.Lambda(lambda x: x * 2)])

    signature = et.NetworkSignature(et.TensorSignature((1,)), et.TensorSignature((2,)))
    state = et.KerasNetwork(signature, model_fn=with_lambda, loss=lambda t, p: abs(t - p)).get_state()
    with pytest.raises(et.UsageError, match='holds no code'):
        network_from_state(state)
    loaded = network_from_state(state, model_fn=with_lambda)
    np.testing.assert_allclose(loaded.predict([[1]]), 2 * state['variables'][0])
    with pytest.raises(et.UsageError, match='loss='):
        loaded.evaluate([([[1]], [[0, 0]], None)])


def test_a_clone_is_independent_even_of_a_shared_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    network = et.KerasNetwork(et.NetworkSignature(*[et.TensorSignature((1,))] * 2), model_fn=lambda _: model)
    twin = network.clone()
    twin.params = [[[5]], [1]]
    assert twin.predict([[1]]) == 6 != network.predict([[1]])


def test_a_seed_repeats_the_weights_and_leaves_global_randomness_alone():
    state = random.getstate()
    first, again, other = (et.KerasNetwork(SIGNATURE, seed=seed).params for seed in (1, 1, 2))
    assert_same(first, again)
    assert not np.array_equal(first[0], other[0])
    assert random.getstate() == state


def test_a_nan_loss_names_its_head():
    batches = make_batches(6)
    batches[3].target['value'][:] = np.nan
    with pytest.raises(et.DivergenceError, match="loss of head 'value' became NaN or infinite at step 4"):
        train(et.KerasNetwork(SIGNATURE, model_fn=MLP), batches)


@pytest.mark.tensorflow_only
def test_a_loss_that_xla_cannot_compile_still_trains():
    import tensorflow as tf

    def loss(target, output):
        return (
            tf.ensure_shape(tf.numpy_function(np.negative, [target], tf.float32), target.shape) - output
        ) ** 2

    network = et.KerasNetwork(SIGNATURE, model_fn=MLP, loss={'value': loss}, seed=0)
    batches = make_batches(1)
    expected = network.evaluate(batches)
    with pytest.warns(UserWarning, match='XLA'):
        assert train(network, batches) == pytest.approx(expected)


def test_a_models_own_penalty_is_part_of_the_loss():
    def model_fn(_):
        return keras.Sequential(
            [keras.layers.Dense(1, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.25))]
        )

    network = et.KerasNetwork(
        et.NetworkSignature(*[et.TensorSignature((1,))] * 2),
        model_fn=model_fn,
        optimizer=keras.optimizers.SGD(1.0),
    )
    network.params = [[[2]]]
    assert network.train(lambda: [([[0]], [[3]], None)], 1) == {'loss': 10}
    assert network.params[0] == 1


def test_keras_objects_bind_from_gin():
    gin.parse_config("""
        KerasNetwork.optimizer = @SGD()
        SGD.clipvalue = 0.25
        SGD.learning_rate = @PiecewiseConstantDecay()
        PiecewiseConstantDecay.boundaries = [0]
        PiecewiseConstantDecay.values = [1.0, 2.0]
        KerasNetwork.loss = @Huber()
        Huber.delta = 2.0
        mlp.hidden_sizes = []
        mlp.output_zero_init = True
    """)
    network = et.KerasNetwork(et.NetworkSignature(*[et.TensorSignature((1,))] * 2))
    assert network.train(lambda: [([[0]], [[10]], None)] * 2, 2) == {'loss': (18 + 17.5) / 2}
    assert network.params[1] == 0.25 + 0.5


def test_the_parameters_listed_for_gin_are_those_of_keras():
    for module, classes in gin_names.PARAMETERS.items():
        for name, parameters in classes.items():
            actual = inspect.signature(
                functools.reduce(getattr, [*module.split('.'), name], keras)
            ).parameters
            assert set(parameters.split()) <= set(actual), name


def test_a_clone_ignores_later_bindings_and_keeps_a_users_layer_and_schedule():
    class Doubling(keras.layers.Layer):
        def call(self, inputs):
            return 2 * inputs

    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5 ** keras.ops.cast(step, 'float32')

    signature, inputs = et.NetworkSignature(*[et.TensorSignature((1,))] * 2), [[-1], [2]]
    gin.parse_config("mlp.activation = 'tanh'")
    model = keras.Sequential([keras.layers.Dense(1), Doubling()])
    networks = [
        et.KerasNetwork(signature),
        et.KerasNetwork(signature, model_fn=model, optimizer=keras.optimizers.SGD(Halving())),
    ]
    gin.clear_config()
    for network in networks:
        np.testing.assert_array_equal(network.clone().predict(inputs), network.predict(inputs))


def test_setting_params_reaches_the_averaged_predictor():
    optimizer = keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2)
    network = et.KerasNetwork(
        SIGNATURE, model_fn=MLP, optimizer=optimizer, weight_decay=0.5, jit_compile=False
    )
    train(network, make_batches(2))
    network.params = [0 * each for each in network.params]
    assert not network.predictor().predict(np.ones((1, 5)))['value'].any()
    assert optimizer.weight_decay is None  # The user's object is not changed.


def test_averaged_weights_are_loaded_even_where_the_optimizer_is_the_users_own():
    class Own(keras.optimizers.Adam):
        pass

    network = et.KerasNetwork(SIGNATURE, model_fn=MLP, optimizer=Own(0.1, use_ema=True), jit_compile=False)
    train(network, make_batches(3))
    loaded, inputs = network_from_state(network.get_state()), np.ones((1, 5))
    assert loaded.missing_code == ['optimizer']
    averaged = network.predictor().predict(inputs)['value']
    assert loaded.predictor().predict(inputs)['value'] == averaged != network.predict(inputs)['value']


def test_a_learning_rate_is_restored_unless_another_was_chosen(tmp_path):
    saved, same, lowered = (
        et.KerasNetwork(SIGNATURE, optimizer=keras.optimizers.SGD(rate)) for rate in (1.0, 1.0, 0.25)
    )
    saved.optimizer.learning_rate = 0.5
    saved.save(tmp_path)
    for network in (same, lowered):
        network.restore(tmp_path)
    rates = [
        float(each.optimizer.learning_rate)
        for each in (same, lowered, et.load_network(tmp_path), saved.clone())
    ]
    assert rates == [0.5, 0.25, 0.5, 0.5]
