"""Mixed precision, and placement on a device that is not the default one."""

import functools
import subprocess
import sys

import gin
import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.networks.saved_network import network_from_state

S = et.TensorSignature
POLICIES = ['mixed_float16', 'mixed_bfloat16']
LEGAL = et.NetworkSignature(S((1,)), S((3,)), 'legal')


@pytest.fixture
def global_policy():
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy('float32')


def built_in(signature):
    return et.mlp(signature, (2,), output_activation='softmax')


def own_softmax(_):
    return keras.Sequential([keras.layers.Dense(2), keras.layers.Dense(3, 'softmax')])


def masked_by_hand(_):
    inputs, mask = keras.Input((1,)), keras.Input((3,))
    logits = keras.layers.Dense(3)(keras.layers.Dense(2)(inputs))
    return keras.Model((inputs, mask), keras.layers.Softmax()(et.AddMask('legal')([logits, mask])))


@pytest.mark.parametrize('model_fn', [built_in, own_softmax, masked_by_hand])
@pytest.mark.parametrize('policy', POLICIES)
def test_legal_masks_and_losses_stay_in_float32(policy, model_fn, global_policy):
    global_policy(policy)
    network = et.KerasNetwork(
        LEGAL, model_fn=model_fn, optimizer=keras.optimizers.SGD(1.0), jit_compile=False
    )
    zeros = [0 * each for each in network.params[:-1]]
    network.params = [*zeros, [-200, -200, 0]]
    for model in (network, network.predictor()):
        outputs = model.predict([[0], [0]], [[1, 1, 0], [0, 0, 0]])
        np.testing.assert_allclose(outputs[0], [0.5, 0.5, 0], atol=1e-6)
        assert np.isfinite(outputs).all()
    network.params = [*zeros, [0, 0, 5]]
    halved = network.evaluate([([[0]], [[0.5, 0, 0.5]], [[1, 1, 0]])])
    assert halved['loss'] == pytest.approx(np.log(2) / 2)
    batch = ([[0], [0]], [[1, 0, 0]] * 2, [[1, 1, 0], [0, 0, 0]])
    assert network.train(lambda: [batch], 1)['loss'] == pytest.approx(np.log(2))
    np.testing.assert_allclose(network.params[-1], [0.5, -0.5, 5])


@pytest.mark.parametrize('policy', POLICIES)
def test_an_added_mask_and_a_squared_error_keep_their_range_and_digits(policy):
    model_fn = functools.partial(et.mlp, output_zero_init=True)
    network = et.KerasNetwork(
        et.NetworkSignature(S((1,)), S((2,)), 'add'), model_fn=model_fn, dtype_policy=policy
    )
    mask = [[-1e9, 100_001]]
    assert network.predict([[1]], mask).tolist() == mask
    assert network.evaluate([([[1]], [[-1e9, 101_001]], mask)])['loss'] == 1000**2 / 2


def test_loss_scaling_saves_small_gradients_and_skips_those_that_overflow():
    model = functools.partial(et.mlp, hidden_sizes=(1,))
    network = et.KerasNetwork(
        et.NetworkSignature(S((1,)), S((1,))),
        model_fn=model,
        optimizer=keras.optimizers.SGD(1e6),
        loss_weights=1e-8,  # The gradient is below the smallest float16.
        dtype_policy='mixed_float16',
    )
    network.params = before = [[[1]], [0], [[1]], [0]]
    network.train(lambda: [([[1]], [[1e9]], None)], 1)
    assert [each.tolist() for each in network.params] == before
    network.train(lambda: [([[1]], [[2]], None)], 1)
    assert network.params[0].item() == pytest.approx(1.02, abs=1e-4)


@pytest.mark.parametrize('policy', POLICIES)
def test_a_mixed_network_from_gin_learns_resumes_exactly_and_predicts_in_float32(policy, tmp_path):
    signature, model_fn = et.NetworkSignature(S((2,)), S((1,))), functools.partial(et.mlp, hidden_sizes=(16,))
    options = {'model_fn': functools.partial(model_fn, dropout=0.1), 'optimizer': keras.optimizers.Adam(0.03)}
    gin.parse_config(f'KerasNetwork.dtype_policy = {policy!r}')
    network = et.KerasNetwork(signature, jit_compile=False, seed=0, **options)
    gin.clear_config()
    assert keras.config.dtype_policy().name == 'float32'
    inputs = np.random.default_rng(0).normal(size=(32, 2)).astype(np.float32)
    batch = (inputs, 3 * inputs[:, :1], None)
    network.train(lambda: [batch] * 60, 60)
    assert network.evaluate([batch])['loss'] < 0.3

    kernel, bias, head_kernel, head_bias = network.params
    expected = np.maximum(inputs @ kernel + bias, 0) @ head_kernel + head_bias
    predictor = network.predictor()
    assert predictor.runtime == 'litert'
    for model in (network, predictor):
        np.testing.assert_allclose(model.predict(inputs), expected, atol=1e-5)
    assert network.evaluate([(inputs, expected, None)])['loss'] > 1e-9  # Training does round.

    network.save(tmp_path)
    copies = [
        et.load_network(tmp_path, jit_compile=False),
        network_from_state(network.get_state(), model_fn=options['model_fn'], jit_compile=False),
        network.clone(),
    ]
    metrics = network.train(lambda: [batch] * 3, 3)
    for other in copies:
        assert other.train(lambda: [batch] * 3, 3) == metrics
        for part in ('variables', 'optimizer'):
            np.testing.assert_equal(other.get_state()[part], network.get_state()[part])


def test_windows_of_a_recurrent_network_train_in_mixed_precision():
    signature = et.NetworkSignature({'seen': S((2,)), 'state': S((4,))}, {'value': S((1,)), 'state': S((4,))})
    rng = np.random.default_rng(0)
    inputs = {'seen': rng.normal(size=(3, 4, 2)), 'state': rng.normal(size=(3, 4))}
    batch = et.Batch(inputs, {'value': np.ones((3, 4, 1)), 'state': None}, None, valid=np.ones((3, 4), bool))
    full, mixed = (
        et.KerasNetwork(signature, model_fn=et.recurrent, dtype_policy=policy, jit_compile=False, seed=0)
        for policy in ('float32', 'mixed_float16')
    )
    assert mixed.train(lambda: [batch], 1) == pytest.approx(full.evaluate([batch]), rel=0.01)


def test_options_that_cannot_apply_say_so():
    with pytest.raises(et.UsageError, match="Did you mean 'mixed_float16'"):
        et.KerasNetwork(LEGAL, dtype_policy='mixed_flaot16')
    with pytest.raises(et.UsageError, match='sees only CPU:0'):
        et.KerasNetwork(LEGAL, device='GPU:99')
    with pytest.warns(UserWarning, match='dtype_policy has no effect'):
        et.KerasNetwork(LEGAL, model_fn=own_softmax(LEGAL), dtype_policy='mixed_float16')


ON_A_SECOND_DEVICE = """
import functools, gc, sys, warnings
gc.disable()
import numpy as np, tensorflow as tf
import episodic_trainer as et

cpu = tf.config.list_physical_devices('CPU')[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
warnings.simplefilter('error', UserWarning)  # XLA refuses a step that is not where its weights are.
signature = et.NetworkSignature(et.TensorSignature((2,)), et.TensorSignature((1,)))
model_fn = functools.partial(et.mlp, hidden_sizes=(4,), dropout=0.1)
optimizer = tf.keras.optimizers.Adam()  # Its counter and its rate are made on the default device.
options = {'normalize_inputs': True, 'device': 'cpu:1'}
network = et.KerasNetwork(signature, model_fn=model_fn, optimizer=optimizer, **options)
with tf.device('CPU:1'):
    scoped = et.KerasNetwork(signature)
inputs = np.random.default_rng(0).normal(size=(8, 2))
network.observe_inputs(inputs)
network.train(lambda: [(inputs, inputs[:, :1], None)], 1)
network.evaluate([(inputs, inputs[:, :1], None)])
for each in (network, network.clone(), scoped):
    assert {v.value.device[-5:] for v in each.model.variables + each.optimizer.variables} == {'CPU:1'}
network.save(sys.argv[1])
network.export(sys.argv[1] + '/exported', 'saved_model')
np.testing.assert_allclose(network.predictor().predict(inputs), network.predict(inputs), atol=1e-5)
print(network.predict([[1, 2]]).item())
gc.freeze()
"""


@pytest.mark.tensorflow_only
def test_a_network_works_where_its_weights_are_and_its_files_work_anywhere(tmp_path):
    done = subprocess.run(
        [sys.executable, '-c', ON_A_SECOND_DEVICE, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for model in (et.load_network(tmp_path), et.load_predictor(tmp_path / 'exported')):
        assert model.predict([[1, 2]]).item() == pytest.approx(float(done.stdout), abs=1e-6)
