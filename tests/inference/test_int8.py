import functools
import pickle
import shutil

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core.head_kinds import BernoulliKind, CategoricalKind, LinearKind
from episodic_trainer.inference.int8 import disagreement
from episodic_trainer.inference.litert_files import schema, unpack
from episodic_trainer.runs import int8_play

S = et.TensorSignature
RNG = np.random.default_rng(0)
SIGNATURE = et.NetworkSignature(
    {'board': S((5, 5, 2), np.uint8), 'mixed': S((2,))},
    {'policy': S((4,)), 'value': S((1,)), 'copy': S((1,))},
    mask_mode={'policy': 'legal'},
)
INPUTS = {
    'board': RNG.integers(2, size=(32, 5, 5, 2), dtype=np.uint8),
    'mixed': (RNG.normal(size=(32, 2)) * [1e4, 1e-2]).astype(np.float32),
}
MASKS = {'policy': (RNG.random((32, 4)) < 0.5) | np.eye(4, dtype=bool)[0]}


def model_fn(signature):
    layers, inputs = keras.layers, et.make_inputs(signature.input)
    planes = keras.ops.cast(inputs['board'], 'float32')
    for _ in range(2):
        planes = layers.Conv2D(20, 3, padding='same', activation='relu')(planes)
    hidden = layers.Dense(140, 'relu')(layers.Flatten()(planes))
    # A large layer in which a small feature stands beside a huge one, and is all that matters.
    only_small = keras.initializers.Constant(np.outer([0, 1], np.ones(1 << 15)))
    copy = layers.Dense(1 << 15, kernel_initializer=only_small)(inputs['mixed'])
    activations = {'policy': 'softmax', 'value': et.Standardized(1e4, 1e3)}
    heads, masks = et.make_output_heads(
        {'policy': hidden, 'value': hidden, 'copy': copy}, signature, activations
    )
    return keras.Model((inputs, masks), heads)


@pytest.fixture(scope='module')
def network():
    return et.KerasNetwork(SIGNATURE, model_fn=model_fn, seed=0)


def test_hidden_layers_are_in_8_bits_and_inputs_masks_and_heads_are_not(network):
    predictor = pickle.loads(pickle.dumps(network.predictor(precision='int8', inputs=INPUTS, masks=MASKS)))
    assert (predictor.precision, network.predictor().precision) == ('int8', 'float32')
    tensors = unpack(predictor._program.content).subgraphs[0].tensors
    shapes = {tuple(each.shape) for each in tensors if each.type == schema.TensorType.INT8}
    assert shapes == {(20, 3, 3, 20), (140, 500)}

    exact, rough = network.predict(INPUTS, MASKS), predictor.predict(INPUTS, MASKS)
    np.testing.assert_array_equal(rough['policy'] > 0, MASKS['policy'])
    np.testing.assert_allclose(rough['policy'], exact['policy'], atol=0.01)
    np.testing.assert_allclose(rough['copy'], exact['copy'], atol=1e-5)
    assert 0.01 < np.abs(rough['value'] - exact['value']).max() < 0.1 * exact['value'].std()
    alone = predictor.predict({key: rows[7:8] for key, rows in INPUTS.items()})
    np.testing.assert_allclose(alone['value'], rough['value'][7:8], atol=0.002)


def test_an_export_is_what_the_predictor_is(network, tmp_path):
    options = {'precision': 'int8', 'inputs': INPUTS}
    network.export(tmp_path / 'net.tflite', **options)
    loaded = et.load_predictor(tmp_path / 'net.tflite')
    assert loaded.precision == 'int8'
    np.testing.assert_allclose(
        *(x.predict(INPUTS)['value'] for x in (loaded, network.predictor(**options))), 1e-4
    )
    with pytest.raises(et.UsageError, match="Only the format 'litert'"):
        network.export(tmp_path / 'net.onnx', **options)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'precision': 'int4'}, "'int8'"),
        ({'precision': 'int8'}, 'has seen none'),
        ({'precision': 'int8', 'inputs': {key: rows[:1] for key, rows in INPUTS.items()}}, 'at least 4'),
        ({'precision': 'int8', 'runtime': 'jax'}, 'one of them'),
        ({'runtime': 'gpu'}, "'jax', or None"),
    ],
)
def test_what_cannot_be_done_is_explained(network, options, message):
    with pytest.raises(et.UsageError, match=message):
        network.predictor(**options)


@pytest.mark.parametrize(
    ('kind', 'exact', 'error', 'message'),
    [
        (CategoricalKind(), [[0.5, 0.5]] * 2, [0.01, -0.01], ''),
        (CategoricalKind(), [[0.5, 0.5]] * 2, [0.03, -0.03], '3.0% of the probability moves'),
        (BernoulliKind(), [[0.5] * 40], [0.3] + [0] * 39, 'up to 30.0%'),
        (LinearKind(), [[999], [1001]], [0.04], ''),
        (LinearKind(), [[999], [1001]], [0.1], '10.0% of its spread over the rows'),
        (LinearKind(), [[0, 0], [1000, 0.002]], [0, 0.001], '100.0% of its spread over the rows'),
        (LinearKind(), [[0, 1], [100, 101]], [0.5, -0.5], '100.0% of its spread within a row'),
        (LinearKind(), [[0, -1e9], [1, -1e9]], [0, 64], ''),
        (LinearKind(), [[0, -1e9], [1, -1e9]], [0, 1e9], 'not masked'),
        (LinearKind(), [[0], [1]], [np.nan], 'not finite'),
    ],
)
def test_each_kind_of_head_has_its_measure(kind, exact, error, message):
    exact = np.array(exact, float)
    [head] = et.NetworkSignature(S((1,)), S(exact.shape[1:]), 'legal', kinds=kind).heads
    found = disagreement(head, exact, exact + error)
    assert message in found and bool(found) == bool(message)


def make_run(folder, seen, n_epochs, **options):
    signature = et.NetworkSignature(S((4,)), S((1,)))
    rows = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)

    def collect(predictor, seed):
        seen.append(predictor.precision)
        return [et.Episode.from_arrays(rows, np.zeros(32, int), rows[:, 0] + predictor.predict(rows)[:, 0])]

    def evaluate(predictor, seed):
        return {'is_exact': predictor.precision == 'float32'}

    trainer = et.SupervisedTrainer(signature, target=et.target_reward, n_steps_per_epoch=2, seed=0)
    model_fn = functools.partial(et.mlp, hidden_sizes=(256, 256))
    network = et.KerasNetwork(signature, model_fn=model_fn, optimizer='sgd', jit_compile=False, seed=0)
    options |= {'evaluate_fn': evaluate, 'progress': False, 'tensorboard': False, 'collect_precision': 'int8'}
    return et.Run(trainer, network, collect, folder, n_epochs=n_epochs, **options)


def test_a_run_collects_in_int8_resumes_exactly_and_exports(tmp_path, command):
    seen = []
    whole = make_run(tmp_path / 'whole', seen, 1)
    whole.run()
    shutil.copytree(tmp_path / 'whole', tmp_path / 'resumed')
    whole.n_epochs = 3
    assert whole.run()['eval/is_exact']
    resumed = make_run(tmp_path / 'resumed', seen, 3)
    resumed.run()
    assert seen == ['float32', *['int8'] * 4]
    for ours, theirs in zip(resumed.network.params, whole.network.params, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    command('export', tmp_path / 'whole', '--format', 'litert', '--precision', 'int8')
    assert et.load_predictor(tmp_path / 'whole/exports/network_int8.tflite').precision == 'int8'


def test_a_run_falls_back_with_one_warning_and_a_direct_call_is_refused(tmp_path):
    def add_outlier(run, metrics):
        """One unit that nothing reads grows so large that 8 bits leave nothing of the others."""
        params = run.network.params
        params[1][0], params[2][0] = 1e4, 0
        run.network.params = params

    seen = []
    run = make_run(tmp_path, seen, 3, callbacks=[add_outlier])
    run.network.optimizer.learning_rate = 0.0
    with pytest.warns(UserWarning, match=r'disagrees .* is off by .*% of its spread') as caught:
        run.run()
    assert seen == ['float32'] * 3
    assert sum('int8' in str(each.message) for each in caught) == 1
    with pytest.raises(et.UsageError, match='On 8 real rows, int8 disagrees'):
        run.network.predictor(precision='int8')


@pytest.mark.parametrize(
    ('instructions', 'runtime', 'is_int8'),
    [({'avx2'}, None, False), ({'avx2', 'avxvnni'}, None, True), ({'dotprod'}, 'jax', False)],
)
def test_auto_takes_int8_only_where_it_pays(instructions, runtime, is_int8, monkeypatch):
    monkeypatch.setattr(int8_play, 'has_instructions', lambda *names: bool(instructions & set(names)))
    assert (int8_play.int8_play('auto', runtime, {}) is not None) == is_int8


def test_a_small_model_stays_as_it_is():
    network = et.KerasNetwork(et.NetworkSignature(S((2,)), S((1,))))
    with pytest.warns(UserWarning, match='would not be faster'):
        assert network.predictor(precision='int8', inputs=INPUTS['mixed']).precision == 'float32'
