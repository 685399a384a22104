import concurrent.futures
import functools
import pickle
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest

import episodic_trainer as et

S = et.TensorSignature
INPUTS = np.random.default_rng(0).normal(3, 5, size=(64, 4)).astype(np.float32)


@pytest.fixture(scope='module')
def network():
    signature = et.NetworkSignature(S((4,)), {'value': S((1,)), 'policy': S((3,))}, {'policy': 'legal'})
    model_fn = functools.partial(et.mlp, output_activation={'policy': 'softmax'})
    network = et.KerasNetwork(signature, model_fn=model_fn, normalize_inputs=True, seed=0)
    network.observe_inputs(INPUTS)
    return network


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for head in expected:
        np.testing.assert_allclose(actual[head], expected[head], atol=1e-5)


def test_it_answers_like_the_network_for_any_batch_size_and_kind_of_argument(network):
    predictor = network.predictor()
    legal = np.random.default_rng(0).random((64, 3)) < 0.6
    for size in (1, 1, 7, 7, 0, 2, 64, 1):
        for inputs in (
            INPUTS[:size],
            INPUTS[:size].astype(float),
            INPUTS[::-1][:size],
            INPUTS[:size].astype('>f4'),
        ):
            for masks in (
                None,
                {'policy': legal[:size]},
                {'value': legal[:size, :1], 'policy': 2 * legal[:size]},
            ):
                assert_close(predictor.predict(inputs, masks), network.predict(inputs, masks))


def test_a_snapshot_is_frozen_and_the_next_one_is_new(network):
    old, before = network.predictor(), network.predict(INPUTS)
    first = old.predict(INPUTS)
    network.params = [each + 0.01 if each.dtype.kind == 'f' else each for each in network.params]
    assert network._freezer._template is not None  # So this one is made without converting again.
    assert_close(network.predictor().predict(INPUTS), network.predict(INPUTS))
    old.predict(INPUTS + 1)
    assert_close(first, before)
    assert_close(old.predict(INPUTS), before)


@pytest.mark.parametrize(
    ('inputs', 'masks', 'message'),
    [
        (INPUTS[0], None, 'needs a batch axis'),
        (INPUTS[:1, :3], None, r'needs \(1, 4\)'),
        ({'x': INPUTS[:1]}, None, 'array of numbers'),
        (INPUTS[:1], {'polcy': np.ones((1, 3), bool)}, "Did you mean 'policy'"),
        (INPUTS[:1], {'policy': np.ones((2, 3), bool)}, r"masks\['policy'\]"),
    ],
)
def test_wrong_arguments_are_named(network, inputs, masks, message):
    with pytest.raises(et.UsageError, match=message):
        network.predictor().predict(inputs, masks)


def test_a_discrete_input_out_of_range_is_refused():
    predictor = et.KerasNetwork(et.NetworkSignature(S((), np.int32, 3), S((1,)))).predictor()
    with pytest.raises(et.UsageError, match='only 0 to 2'):
        predictor.predict(np.array([3], np.int32))


def test_threads_sharing_one_predictor_each_get_their_own_answers(network):
    predictor, expected = network.predictor(), network.predict(INPUTS)['value']

    def largest_error(row):
        rows = slice(row, 2 * row + 1)
        return max(
            np.abs(predictor.predict(INPUTS[rows])['value'] - expected[rows]).max() for _ in range(1500)
        )

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert max(threads.map(largest_error, range(4))) < 1e-5


def test_it_runs_quietly_in_a_process_without_tensorflow(network):
    program = (
        'import pickle, sys; sys.modules["tensorflow"] = sys.modules["keras"] = None;'
        'predictor, inputs = pickle.load(sys.stdin.buffer); pickle.dump(predictor.predict(inputs), '
        'sys.stdout.buffer)'
    )
    result = subprocess.run(
        [sys.executable, '-c', program],
        input=pickle.dumps((network.predictor(), INPUTS)),
        capture_output=True,
    )
    assert result.stderr == b''
    assert_close(pickle.loads(result.stdout), network.predict(INPUTS))


def test_many_inputs_and_heads_keep_their_places():
    signature = et.NetworkSignature([S((1,))] * 12, [S((1,))] * 12)

    def model_fn(_):
        inputs = et.make_inputs(signature.input)
        return keras.Model(
            inputs, [keras.layers.Dense(1, kernel_initializer='ones')(each) for each in inputs]
        )

    predictor = et.KerasNetwork(signature, model_fn=model_fn).predictor()
    assert [each.item() for each in predictor.predict([[[n]] for n in range(12)])] == list(range(12))


@pytest.mark.parametrize('cause', [pytest.param('model', marks=pytest.mark.tensorflow_only), 'platform'])
def test_the_fallback_says_so_once_and_is_frozen_and_picklable(cause, monkeypatch):
    if cause == 'platform':
        monkeypatch.setitem(sys.modules, 'ai_edge_litert.interpreter', None)
    first = keras.layers.GRU(3) if cause == 'model' else keras.layers.Flatten()
    model = keras.Sequential([first, keras.layers.Dense(2)])
    network = et.KerasNetwork(et.NetworkSignature(S((2, 2)), S((2,))), model_fn=lambda _: model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        predictors = [network.predictor(), network.predictor()]
    assert sum('LiteRT' in str(each.message) for each in caught) == 1
    inputs = INPUTS.reshape(-1, 2, 2)
    expected = network.predict(inputs)
    network.params = [0 * each for each in network.params]
    for predictor in (predictors[0], pickle.loads(pickle.dumps(predictors[1]))):
        assert predictor.runtime == keras.backend.backend()
        np.testing.assert_allclose(predictor.predict(inputs), expected, atol=1e-5)


def dense_with_batch_norm(_):
    layers = keras.layers
    return keras.Sequential(
        [layers.Flatten(), layers.Dense(4), layers.BatchNormalization(), layers.ReLU(), layers.Dense(2)]
    )


def normalized_inputs(_):
    return keras.Sequential(
        [keras.layers.Flatten(), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    )


@pytest.mark.parametrize(
    ('model_fn', 'is_converted_once'),
    [
        (functools.partial(et.resnet, n_blocks=1, n_filters=4), True),
        (dense_with_batch_norm, True),
        (normalized_inputs, keras.backend.backend() == 'jax'),
    ],
)
def test_batch_normalisation_is_folded_into_each_snapshot(model_fn, is_converted_once):
    network = et.KerasNetwork(et.NetworkSignature(S((2, 2)), S((2,))), model_fn=model_fn, seed=0)
    network.predictor()
    assert (network._freezer._template is not None) == is_converted_once
    rng, inputs = np.random.default_rng(0), INPUTS.reshape(-1, 2, 2)
    network.params = [each + 0.3 * rng.random(each.shape) for each in network.params]
    np.testing.assert_allclose(network.predictor().predict(inputs), network.predict(inputs), 1e-4, 1e-4)
