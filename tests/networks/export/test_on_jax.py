"""Predictors and exports of a network on JAX."""

import concurrent.futures
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import episodic_trainer as et
from episodic_trainer.support.lazy_jax import jax

pytestmark = pytest.mark.jax_only

S = et.TensorSignature
ROWS = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
LINEAR = et.NetworkSignature(S((4,)), S((2,)))


class Unregistered(keras.Model):
    """Nothing but this process could build it again. Each part ends in a head of its own."""

    def __init__(self):
        super().__init__()
        zeros = {'kernel_initializer': 'zeros'}  # JAX would compile a random one for each shape.
        self.parts = [
            layers.Conv2D(2, 3, 2, 'same', **zeros),
            layers.Conv2D(2, (2, 3), dilation_rate=2, **zeros),
            layers.DepthwiseConv2D(2, depth_multiplier=2, depthwise_initializer='zeros'),
            layers.Conv2DTranspose(1, 3, 2, **zeros),
            layers.MaxPooling2D(3, 2, 'same'),
            layers.AveragePooling2D(2, padding='same'),
            layers.UpSampling2D(),
            layers.UpSampling2D(interpolation='bilinear'),
            layers.Lambda(lambda x: jax.lax.broadcast_in_dim(x, (x.shape[0], 5, 6, 3), (0, 2, 1, 3))),
            layers.Lambda(lambda x: x[:, ::2, 1:-1, ::-1] * x[:, :1, 2:3] + x[:, -1, -2, None, None]),
            layers.Lambda(lambda x: ops.take_along_axis(x, ops.argmax(x[..., :1], 2, True), 2)),
            layers.Lambda(lambda x: jax.numpy.einsum('bhwc,bvwc->bvh', x, jax.nn.gelu(x))),
            layers.Lambda(lambda x: ops.concatenate([ops.zeros_like(x), ops.cumsum(x, 1)], 2)),
        ]
        self.embedding, self.attention = (
            layers.Embedding(9, 4, 'zeros'),
            layers.MultiHeadAttention(2, 3, **zeros),
        )
        self.sequence = layers.LSTM(2, go_backwards=True, recurrent_initializer='zeros', **zeros)

    def call(self, inputs):
        words = self.embedding(inputs['words'])
        parts = [
            *(part(inputs['grid']) for part in self.parts),
            self.attention(words, words),
            self.sequence(words),
        ]
        return [ops.reshape(each, (-1, int(np.prod(each.shape[1:])))) for each in parts]


def test_any_code_that_jax_traces_is_converted(tmp_path):
    rng, model = np.random.default_rng(0), Unregistered()
    rows = {
        'grid': rng.normal(size=(5, 6, 5, 3)).astype(np.float32),
        'words': rng.integers(9, size=(5, 3), dtype='i4'),
    }
    shapes = [
        each.shape[1:]
        for each in model({key: keras.Input(x.shape[1:], dtype=x.dtype.name) for key, x in rows.items()})
    ]
    signature = et.NetworkSignature({'grid': S((6, 5, 3)), 'words': S((3,), np.int32)}, [*map(S, shapes)])
    network = et.KerasNetwork(signature, model_fn=model)
    network.params = [rng.normal(0, 0.5, each.shape) for each in network.params]
    expected = network.predict(rows)
    network.export(tmp_path / 'net.onnx')
    for predictor, runtime in [
        (network.predictor(), 'litert'),
        (et.load_predictor(tmp_path / 'net.onnx'), 'onnx'),
    ]:
        assert predictor.runtime == runtime
        for ours, theirs in zip(predictor.predict(rows), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_an_operation_without_a_conversion_is_named(tmp_path):
    model = keras.Sequential([layers.Dense(2), layers.Lambda(lambda x: jax.lax.lgamma(x * x + 1))])
    network = et.KerasNetwork(LINEAR, model_fn=model)
    with pytest.warns(UserWarning, match='lgamma has no conversion.*jitted JAX function'):
        predictor = network.predictor()
    np.testing.assert_allclose(predictor.predict(ROWS), network.predict(ROWS), atol=1e-5)
    with pytest.raises(et.UsageError, match='lgamma has no conversion'):
        network.export(tmp_path / 'net.tflite')
    with pytest.raises(et.UsageError, match="int8 needs LiteRT, but this predictor runs on 'jax'"):
        network.predictor(precision='int8', inputs=ROWS)


def test_a_jitted_predictor_is_a_snapshot_on_the_networks_device_and_compiles_few_sizes(caplog):
    network = et.KerasNetwork(LINEAR, model_fn=lambda _: keras.Sequential([layers.Dense(2)]), device='CPU:1')
    old, (kernel, _) = network.predictor(runtime='jax'), network.params
    network.params = [2 * kernel, np.ones(2)]
    new = pickle.loads(pickle.dumps(network.predictor(runtime='jax')))

    def check(size):
        np.testing.assert_allclose(old.predict(ROWS[:size]), ROWS[:size] @ kernel, atol=1e-5)
        np.testing.assert_allclose(new.predict(ROWS[:size]), 2 * ROWS[:size] @ kernel + 1, atol=1e-5)

    with jax.log_compiles():
        for size in range(9, 33):
            check(size)
    assert sum(each.message.startswith('Compiling') for each in caplog.records) == 2
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(check, [*range(9, 33)] * 10))
    assert new._program._placed[0].devices() == {jax.devices('cpu')[1]}


def test_without_tensorflow_the_predictor_is_jitted_and_what_cannot_work_says_why(tmp_path):
    program = """
import sys
import numpy as np, pytest
import episodic_trainer as et
network = et.KerasNetwork(et.NetworkSignature(et.TensorSignature((4,)), et.TensorSignature((2,))))
rows = np.eye(4, dtype='float32')
network.save('saved')
assert network.clone().predictor(runtime='jax') and 'tensorflow' not in sys.modules
sys.modules['tensorflow'] = None
with pytest.warns(UserWarning, match='Without TensorFlow'):
    predictor = network.predictor()
network.export('net.keras')
for each in (predictor, et.load_predictor('net.keras')):
    assert each.runtime == 'jax' and np.allclose(each.predict(rows), network.predict(rows), atol=1e-5)
for format in ('litert', 'onnx', 'saved_model'):
    with pytest.raises(et.UsageError, match='pip install tensorflow'):
        network.export('net', format)
with pytest.raises(et.UsageError, match='int8 needs.*pip install tensorflow'):
    network.predictor(precision='int8', inputs=rows)
"""
    loading = """
import sys
import episodic_trainer as et
assert et.load_network('saved') and 'tensorflow' not in sys.modules
"""
    for each in (program, loading):
        done = subprocess.run([sys.executable, '-c', each], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
