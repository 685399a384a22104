"""Live, cloned, loaded and exported networks compute the same."""

import os

import keras
import numpy as np
import pytest
from keras import layers, ops

import episodic_trainer as et
from episodic_trainer.networks.export.portable_ops import FOR_LITERT

pytestmark = pytest.mark.filterwarnings('error::UserWarning:episodic_trainer', 'error:This network|LiteRT')

S = et.TensorSignature
FILES = {'keras': 'net.keras', 'saved_model': 'net', 'litert': 'net.tflite', 'onnx': 'net.onnx'}
ACTIVATIONS = ('relu', 'tanh', 'gelu', 'softplus', 'elu', 'selu', 'silu', 'mish', 'celu', 'log_sigmoid')
VECTOR = et.NetworkSignature(S((3,)), S((3,)))


def copies(network, folder, formats=FILES):
    network.save(folder / 'saved')
    yield 'clone', network.clone()
    yield 'loaded', et.load_network(folder / 'saved')
    yield 'predictor', network.predictor()
    for format in formats:
        network.export(folder / FILES[format], format)
        yield format, et.load_predictor(folder / FILES[format])


def adapted(layer, data):
    layer.adapt(data)
    return layer


def random_model(rng, rows):
    inputs = {'x': keras.Input((3,), name='x'), 'id': keras.Input((), dtype='int64', name='id')}
    if keras.backend.backend() == 'jax':  # Keras looks integers up with TensorFlow alone.
        index, n_ids = ops.cast(inputs['id'], 'int32') // 1000 + 5, 25
    else:
        lookup = adapted(layers.IntegerLookup(), rows['id'][:20])
        index, n_ids = lookup(inputs['id']), lookup.vocabulary_size()
    bins = adapted(layers.Discretization(num_bins=4), rows['x'])
    parts = [
        adapted(layers.Normalization(axis=[-1, None][rng.integers(2)]), rows['x'])(inputs['x']),
        layers.Embedding(n_ids, 2)(index),
        layers.Flatten()(layers.Embedding(4, 2)(bins(inputs['x']))),
    ]
    hidden = layers.Concatenate()([parts[index] for index in rng.permutation(3)])
    makers = [
        lambda: layers.Dense(4, str(rng.choice(ACTIVATIONS))),
        lambda: keras.Sequential([layers.Dense(4), layers.BatchNormalization(momentum=0.5)]),
        lambda: keras.Sequential([layers.Reshape((-1, 1)), layers.Conv1D(2, 1), layers.Flatten()]),
        lambda: layers.Dropout(0.3),
        layers.LayerNormalization,
        layers.PReLU,
    ]
    for index in rng.integers(len(makers), size=3):
        layer = makers[index]()
        hidden = layer(hidden)
        layer.trainable = bool(rng.random() < 0.6)
    return keras.Model(inputs, layers.Dense(2, [None, 'softmax', 'softplus'][rng.integers(3)])(hidden))


@pytest.mark.parametrize(
    'seed',
    [
        pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed > 0))
        for seed in range(int(os.environ.get('N_RANDOM_MODELS', '3')))
    ],
)
@pytest.mark.filterwarnings('ignore:Explicitly requested dtype int64')
def test_random_models(seed, tmp_path):
    rng = np.random.default_rng(seed)
    rows = {'x': rng.normal(50, 10, (40, 3)).astype(np.float32), 'id': 1000 * rng.integers(-5, 20, 40)}
    network = et.KerasNetwork(
        et.NetworkSignature({'x': S((3,)), 'id': S((), np.int64)}, S((2,))),
        model_fn=lambda _: random_model(rng, rows),
        jit_compile=False,
        seed=seed,
    )
    network.train(lambda: [(rows, np.eye(2)[rng.integers(2, size=40)])] * 3, 3)
    for name, twin in copies(network, tmp_path):
        np.testing.assert_allclose(twin.predict(rows), network.predict(rows), 1e-4, 1e-4, err_msg=name)


def network_of(*first, **options):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, kernel_initializer='identity'), *first])
    return et.KerasNetwork(VECTOR, model_fn=model, jit_compile=False, **options)


def test_new_weights_and_adapting_again_reach_traced_functions():
    x = np.random.default_rng(0).normal(50, 10, (20, 3)).astype(np.float32)
    layer = adapted(layers.Normalization(), 0 * x)
    network = network_of(layer)
    network.predict(x), network.predictor()
    network.params = network_of(adapted(layers.Normalization(), x)).params
    for each in (network, network.predictor()):
        np.testing.assert_allclose(each.predict(x), (x - x.mean(0)) / x.std(0), atol=1e-4)
    layer.adapt(2 * x)
    np.testing.assert_allclose(network.predict(x), (x / 2 - x.mean(0)) / x.std(0), atol=1e-4)


@keras.saving.register_keras_serializable('tests')
class Shift(layers.Layer):
    factor = 1

    def build(self, _):
        self.shift = np.random.default_rng().random(3, np.float32)

    def call(self, x):
        return self.factor * (x + self.shift)


def test_a_layers_own_arrays_are_kept_and_a_changed_layer_is_noticed(tmp_path, monkeypatch):
    layer = Shift()
    network = network_of(layer)
    for name, twin in copies(network, tmp_path, ()):
        np.testing.assert_allclose(twin.predict(np.zeros((1, 3)))[0], layer.shift, 1e-6, err_msg=name)
    monkeypatch.setattr(Shift, 'factor', 1.1)
    with pytest.raises(et.UsageError, match='does not compute what it did'):
        et.load_network(tmp_path / 'saved')
    with pytest.warns(UserWarning, match='does not compute what the saved one did'):
        network.restore(tmp_path / 'saved')


@pytest.mark.parametrize(
    ('function', 'exact', 'values'),
    [
        (ops.softplus, lambda x: np.logaddexp(0, x), [-30, 1, 500]),
        (ops.log1p, np.log1p, [1e-9, -0.02, 1e6]),
        (ops.expm1, np.expm1, [1e-9, -0.04, 20]),
    ],
)
def test_functions_keep_their_range(function, exact, values, tmp_path):
    network = network_of(layers.Lambda(lambda x: function(x)))
    network.export(tmp_path / 'net.onnx')
    for each in (network.predictor(), et.load_predictor(tmp_path / 'net.onnx')):
        np.testing.assert_allclose(each.predict([values])[0], exact(np.array(values)), 1e-5)


@pytest.mark.parametrize('offset', [np.array([1.7e9, -(2.0**40), 0]), np.array([17 * 10**17, -(2**60), 0])])
def test_a_large_offset_survives_normalisation(offset, tmp_path):
    change = np.random.default_rng(0).uniform(-30, 30, (40, 3)).astype(offset.dtype)
    rows = offset + change
    episode = et.Episode.from_arrays(rows, np.zeros(40, int), np.zeros(40))
    assert et.infer_signature(episode, target=et.target_reward).input.dtype == offset.dtype
    network = et.KerasNetwork(
        et.NetworkSignature(S((3,), offset.dtype), S((3,))),
        model_fn=keras.Sequential([layers.Dense(3, kernel_initializer='identity')]),
        normalize_inputs=True,
    )
    network.predictor()
    network.observe_inputs(rows[:1])
    network.observe_inputs(rows[1:])
    expected = (change - change.mean(0)) / change.std(0)
    for name, twin in [('live', network), *copies(network, tmp_path)]:
        np.testing.assert_allclose(twin.predict(rows), expected, atol=1e-4, err_msg=name)

    older = network.get_state()
    older = older | {'variables': [x for x in older['variables'] if x.dtype.itemsize < 8 or not x.ndim]}
    network.set_state(older | {'examples': None})
    assert network.n_observed_inputs == 40


def test_a_constant_feature_is_quiet_and_a_huge_one_is_named():
    network = network_of(normalize_inputs=True)
    network.observe_inputs(np.float32([[0.1, 1e6, 0]] * 7))
    np.testing.assert_allclose(network.predict([[0.101, 1.001e6, 0.001]]), [[0.001] * 3], atol=1e-6)
    with pytest.raises(et.UsageError, match=r'feature 2 of input reaches 3e\+38'):
        network.observe_inputs(np.float32([[0, 0, 3e38]]))
    with pytest.warns(UserWarning, match=r'feature 1 of input reaches 1e\+09'):
        network_of().train(lambda: [([[0, 1e9, 0]], [[0, 0, 0]])], 1)


@pytest.mark.tensorflow_only
def test_a_runtime_that_is_wrong_on_real_rows_is_not_used(tmp_path, monkeypatch):
    monkeypatch.delitem(FOR_LITERT, 'Softplus')
    network = network_of(layers.Activation('softplus'), optimizer=keras.optimizers.SGD(0.0))
    rows = np.float32([[1, 2, 500]])
    network.train(lambda: [(rows, rows)], 1)
    with pytest.warns(UserWarning, match='LiteRT computes this model wrongly'):
        assert network.predictor().predict(rows)[0, 2] == 500
    with pytest.raises(et.UsageError, match='in place of 500'):
        network.export(tmp_path / 'net.tflite')


def test_adapted_statistics_survive_mixed_precision(tmp_path):
    x = np.random.default_rng(0).normal(500, 300, (20, 3)).astype(np.float32)

    def model_fn(_):
        dense = layers.Dense(3, kernel_initializer='identity')
        return keras.Sequential([keras.Input((3,)), adapted(layers.Normalization(), x), dense])

    options = {'optimizer': keras.optimizers.SGD(0.0), 'dtype_policy': 'mixed_float16', 'jit_compile': False}
    network = et.KerasNetwork(VECTOR, model_fn=model_fn, **options)
    network.train(lambda: [(x, 0 * x)], 1)
    for name, twin in copies(network, tmp_path, ['keras']):
        np.testing.assert_allclose(twin.predict(x), (x - x.mean(0)) / x.std(0), atol=1e-4, err_msg=name)


@keras.saving.register_keras_serializable('tests')
class Sampling(layers.Layer):
    def __init__(self, deviation, **kwargs):
        super().__init__(**kwargs)
        self.deviation = deviation

    def call(self, x):
        return x + self.deviation * keras.random.normal(ops.shape(x))


@pytest.mark.tensorflow_only  # JAX refuses to sample without a seed.
def test_sound_files_load_whatever_their_layers(tmp_path):
    random, narrow = network_of(Sampling(1.0)), network_of(layers.Dense(3, dtype='bfloat16'))
    random.save(tmp_path / 'random')
    keras.random.normal(())
    assert et.load_network(tmp_path / 'random').predict(np.zeros((300, 3))).std() == pytest.approx(1, 0.2)
    narrow.save(tmp_path / 'narrow')
    np.testing.assert_array_equal(
        *(x.predict([[1, 2, 3]]) for x in (narrow, et.load_network(tmp_path / 'narrow')))
    )


@keras.saving.register_keras_serializable('tests')
class Gain(layers.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return self.factor * x

    def get_config(self):
        return super().get_config() | {'factor': self.factor}


def test_changes_made_through_keras_reach_every_copy(tmp_path):
    x = np.random.default_rng(0).normal(50, 10, (20, 3)).astype(np.float32)
    normalization, gain = adapted(layers.Normalization(), 2 * x), Gain(1.0)
    network = network_of(normalization, gain)
    network.predict(x), network.get_state()
    normalization.set_weights(adapted(layers.Normalization(), x).get_weights())
    gain.factor = 3.0
    for name, twin in [('live', network), *copies(network, tmp_path, ())]:
        np.testing.assert_allclose(twin.predict(x), 3 * (x - x.mean(0)) / x.std(0), atol=1e-4, err_msg=name)


def test_rounding_an_offset_is_named_and_what_was_saved_so_resumes():
    rows = np.stack([np.arange(20.0), 1.7e9 + 30 * np.arange(20), np.full(20, 5e5)], 1)
    episode = et.Episode.from_arrays(rows, np.zeros(20, int), np.ones(20))

    def build(dtype):
        signature = et.NetworkSignature(S((3,), dtype), S((1,)))
        options = {'target': et.target_reward, 'n_steps_per_epoch': 1, 'seed': 0}
        trainer = et.SupervisedTrainer(signature, demonstrations=et.sqil([episode]), **options)
        return trainer, et.KerasNetwork(signature, normalize_inputs=True, jit_compile=False)

    with pytest.warns(UserWarning, match='feature 1 of .* varies too little'):
        old, new = build('float32'), build('float64')
        old[0].add_episode(episode)
        old[0].train_epoch(old[1])
        for saved, resumed in zip(old, new, strict=True):
            resumed.set_state(saved.get_state())
        np.testing.assert_allclose(new[1].predict(rows), old[1].predict(rows), atol=1e-5)
        for trainer, _ in (old, new):
            trainer.add_episode(episode)
        assert new[0].train_epoch(new[1]) == pytest.approx(old[0].train_epoch(old[1]), 1e-3)
    with pytest.raises(et.UsageError, match='another signature'):
        old[1].set_state(new[1].get_state())
