import collections
import functools
import pickle
import subprocess
import sys
import tarfile
import zipfile

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.support.lazy_tensorflow import tf
from episodic_trainer.support.tensorflow_private import saved_model_proto

S = et.TensorSignature
Pair = collections.namedtuple('Pair', 'vector choice')
FILES = {'keras': 'net.keras', 'saved_model': 'net', 'litert': 'net.tflite', 'onnx': 'net.onnx'}
NOT_FOR_SERVING = ('tensorflow', 'keras', 'tf2onnx', 'onnx', 'gymnasium', 'h5py', 'google_crc32c', 'tqdm')
SIGNATURE = et.NetworkSignature(
    {'rest': Pair(S((2,), np.float64), S((), np.int64, 3)), 'Board': S((4, 3, 2), np.uint8)},
    {'value': S(()), 'policy': S((3,)), 'more': (S((2, 2)), S((1,)))},
    mask_mode={'policy': 'legal', 'value': 'add'},
    target={'more': (S((2,)), None)},
)


def make_rows(signature, size):
    rng = np.random.default_rng(size)
    inputs = [(rng.random((size, *x.shape)) * (x.n_values or 9)).astype(x.dtype) for x in signature.inputs]
    noise = [rng.normal(size=(size, *head.output.shape)).astype(np.float32) for head in signature.heads]
    masks = [
        {'loss': None, 'add': each, 'legal': each > -0.3}[head.mask_mode]
        for head, each in zip(signature.heads, noise, strict=True)
    ]
    return signature.input_structure.unflatten(inputs), signature.output_structure.unflatten(masks)


def assert_close(actual, expected):
    assert pytree.Structure(actual).keys == pytree.Structure(expected).keys
    pytree.tree_map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), actual, expected)


def in_fresh_process(program, folder, argument):
    """Runs `program`, which turns `argument` into `result`, and requires it to print nothing."""
    wrapped = (  # Collecting garbage would take seconds, while TensorFlow is imported and at the exit.
        f'import gc, pickle, sys\ngc.disable()\nargument = pickle.load(sys.stdin.buffer)\n{program}\n'
        'pickle.dump(result, open("result.pickle", "wb"))\ngc.freeze()'
    )
    done = subprocess.run(
        [sys.executable, '-c', wrapped], input=pickle.dumps(argument), cwd=folder, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads((folder / 'result.pickle').read_bytes()), done.stdout + done.stderr


@pytest.fixture(scope='module')
def network():
    """Trained, so that its averages, batch statistics and normalisation all differ from their start."""
    activations = {
        'policy': 'softmax',
        'value': et.Standardized(3, 5),
        'more': (et.Gaussian(), et.CategoricalValue(-1, 2, 5)),
    }
    network = et.KerasNetwork(
        SIGNATURE,
        model_fn=functools.partial(
            et.resnet, n_blocks=1, n_filters=4, hidden_sizes=(8,), output_activation=activations
        ),
        optimizer=keras.optimizers.SGD(0.02, use_ema=True, ema_momentum=0.8),
        normalize_inputs={'rest': True},
        seed=0,
    )
    inputs, masks = make_rows(SIGNATURE, 16)
    network.observe_inputs(inputs)
    vector = inputs['rest'].vector / 9
    target = {'value': vector[:, 0], 'policy': masks['policy'] / 3, 'more': (vector, vector[:, 1:])}
    network.train(lambda: [(inputs, target, masks)] * 5, 5)
    return network


@pytest.fixture(scope='module')
def folder(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp('exports')
    for format, name in FILES.items():
        network.export(folder / name, format)
    return folder


@pytest.fixture(scope='module')
def small():
    return et.KerasNetwork(et.NetworkSignature(S((2,)), S((3,))), seed=0)


def plain_calls():
    calls = [make_rows(SIGNATURE, size) for size in (1, 7, 0, 2)]
    calls = [(inputs | {'rest': tuple(inputs['rest'])}, masks) for inputs, masks in calls]
    return [*calls, (calls[0][0], None)]


@pytest.mark.parametrize(
    ('names', 'blocked'),
    [(('net.tflite', 'net.onnx'), NOT_FOR_SERVING), (('net', 'net.keras'), ())],
    ids=['without_tensorflow', 'with_tensorflow'],
)
def test_each_format_loads_quietly_in_a_fresh_process(network, folder, names, blocked):
    program = f"""
sys.modules.update(dict.fromkeys({blocked}))
import episodic_trainer as et
predictors = [pickle.loads(pickle.dumps(et.load_predictor(name))) for name in {names}]
result = [(each.signature, [each.predict(*call) for call in argument]) for each in predictors]
"""
    calls, predictor = plain_calls(), network.predictor()
    results, printed = in_fresh_process(program, folder, calls)
    assert printed == b''
    for signature, outputs in results:
        assert signature == SIGNATURE
        assert_close(outputs, [predictor.predict(*call) for call in calls])


@pytest.mark.tensorflow_only
def test_each_formats_own_runtime_takes_and_gives_tensors_by_path(network, folder):
    program = """
sys.modules['episodic_trainer'] = None
import os
os.environ['ORT_DISABLE_TELEMETRY'] = '1'
import keras, onnxruntime, tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
session = onnxruntime.InferenceSession('net.onnx', providers=['CPUExecutionProvider'])
serving = tf.saved_model.load('net').signatures['serving_default']
dotted = {name.replace('/', '.'): value for name, value in argument.items()}
result = [
    Interpreter('net.tflite').get_signature_runner()(**argument),
    dict(zip([each.name for each in session.get_outputs()], session.run(None, argument))),
    {k: v.numpy() for k, v in serving(**{k: tf.constant(v) for k, v in argument.items()}).items()},
    keras.saving.load_model('net.keras').predict_on_batch(dotted),
]
"""
    inputs, masks = make_rows(SIGNATURE, 5)
    feed = {  # LiteRT and ONNX Runtime refuse any other names or dtypes.
        'Board': inputs['Board'],
        'rest/vector': inputs['rest'].vector.astype(np.float32),
        'rest/choice': inputs['rest'].choice,
        'mask/policy': masks['policy'],
        'mask/value': masks['value'],
    }
    expected = pytree.named_leaves(network.predictor().predict(inputs, masks))
    assert set(expected) == {'value', 'policy', 'more/0', 'more/1'}
    for outputs in in_fresh_process(program, folder, feed)[0]:
        assert_close(outputs, expected)


def test_averaged_weights_are_exported_unless_declined(network, folder, tmp_path):
    inputs, _ = make_rows(SIGNATURE, 3)
    network.export(tmp_path / 'live.tflite', averaged=False)
    live = network.predict(inputs)
    assert_close(et.load_predictor(tmp_path / 'live.tflite').predict(inputs), live)
    averaged = et.load_predictor(folder / 'net.tflite').predict(inputs)
    assert not np.allclose(averaged['value'], live['value'], atol=1e-3)


def twelve_heads(signature):
    inputs = et.make_inputs(signature.input)
    return keras.Model(inputs, [keras.layers.Dense(1)(each) for each in inputs])


def sequence_model(_):
    layers = keras.layers
    return keras.Sequential(
        [layers.GRU(3), layers.Dense(4, 'gelu'), layers.Dropout(0.5), layers.Dense(3, 'softmax')]
    )


MODELS = {
    'twelve_heads': (et.NetworkSignature([S((1,))] * 12, [S((1,))] * 12), twelve_heads),
    'recurrent': (
        et.NetworkSignature({'state': S((4,)), 'seen': S((2,))}, {'value': S((1,)), 'state': S((4,))}),
        functools.partial(et.recurrent, cell='lstm', output_activation={'value': 'leaky_relu'}),
    ),
    'users_own_softmax': (et.NetworkSignature(S((3, 2)), S((3,)), 'legal'), sequence_model),
}


@pytest.mark.parametrize('model', MODELS)
def test_other_models_go_through_every_format_quietly(model, tmp_path, capfd, recwarn):
    signature, model_fn = MODELS[model]
    network = et.KerasNetwork(signature, model_fn=model_fn, dtype_policy='mixed_float16', seed=0)
    rows = make_rows(signature, 6)
    for format, name in FILES.items():
        network.export(tmp_path / name, format)
        assert_close(et.load_predictor(tmp_path / name).predict(*rows), network.predict(*rows))
    assert capfd.readouterr() == ('', '')
    assert not [str(each.message) for each in recwarn if each.category is UserWarning]


@pytest.mark.parametrize('format', ['saved_model', 'litert'])
def test_only_an_earlier_export_is_replaced(small, format, tmp_path):
    path, other = tmp_path / 'out', small.clone()
    other.params = [each + 1 for each in other.params]
    small.export(path, format)
    other.export(path, format)
    assert_close(et.load_predictor(path).predict([[1, 2]]), other.predict([[1, 2]]))

    (tmp_path / 'notes').write_text('mine')
    with tarfile.open(tmp_path / 'backup', 'w') as archive:
        archive.add(path)
    before = {each: each.read_bytes() for each in tmp_path.rglob('*') if each.is_file()}
    for taken in (tmp_path, tmp_path / 'notes', tmp_path / 'backup'):
        with pytest.raises(et.UsageError, match='is not replaced'):
            small.export(taken, format)
    assert {each: each.read_bytes() for each in tmp_path.rglob('*') if each.is_file()} == before


@pytest.mark.parametrize(
    ('name', 'format', 'message'),
    [('a', None, 'Give a format'), ('a', 'litret', "mean 'litert'"), ('a.onnx', 'keras', 'named like')],
)
def test_a_wrong_format_is_explained(small, name, format, message, tmp_path):
    with pytest.raises(et.UsageError, match=message):
        small.export(tmp_path / name, format)


@pytest.mark.tensorflow_only
def test_a_model_with_python_inside_is_refused_and_the_earlier_export_stays(small, tmp_path):
    def negate(x):
        return tf.ensure_shape(tf.numpy_function(np.negative, [x], tf.float32), x.shape)

    model = keras.Sequential([keras.layers.Dense(3), keras.layers.Lambda(lambda x: negate(x), (3,))])
    network = et.KerasNetwork(small.signature, model_fn=model)
    small.export(tmp_path / 'net.onnx')
    messages = ['holds no code', 'PyFunc', 'cannot be exported', 'cannot be exported']
    for (format, name), message in zip(FILES.items(), messages, strict=True):
        with pytest.raises(et.UsageError, match=message):
            network.export(tmp_path / name, format)
    assert [each.name for each in tmp_path.iterdir()] == ['net.onnx']
    assert_close(et.load_predictor(tmp_path / 'net.onnx').predict([[1, 2]]), small.predict([[1, 2]]))


@pytest.mark.parametrize('name', ['net.keras', 'net/saved_model.pb', 'net.tflite', 'net.onnx'])
def test_a_damaged_or_newer_file_is_refused(folder, name, tmp_path):
    content, path = (folder / name).read_bytes(), tmp_path / 'copy'
    half = len(content) // 2
    for changed, message in [
        (content[:half], 'damaged'),
        (content[:40] + content[half:], 'damaged'),
        (content.replace(b'_export": 2', b'_export": 7'), 'format version 7'),
    ]:
        path.write_bytes(changed)
        with pytest.raises(et.DataError, match=message):
            et.load_predictor(path)


def test_what_is_no_export_says_how_to_make_one(small, tmp_path):
    small.save(tmp_path / 'checkpoint')
    for path in (tmp_path, tmp_path / 'missing', tmp_path / 'checkpoint'):
        with pytest.raises(et.DataError, match='episodic-trainer export RUN'):
            et.load_predictor(path)


def test_a_saved_model_that_does_more_than_compute_is_not_run(folder, tmp_path):
    saved = saved_model_proto.SavedModel.FromString((folder / 'net/saved_model.pb').read_bytes())
    saved.meta_graphs[0].graph_def.node.add(name='extra', op='ReadFile')
    (tmp_path / 'saved_model.pb').write_bytes(saved.SerializeToString())
    with pytest.raises(et.DataError, match='operation ReadFile'):
        et.load_predictor(tmp_path)


def test_a_keras_file_with_a_lambda_is_not_run(small, tmp_path):
    small.export(tmp_path / 'plain.keras')
    inputs = keras.Input((2,), name='input')
    outputs = keras.layers.Lambda(lambda x: x * 2)(keras.layers.Dense(3)(inputs))
    keras.Model({'input': inputs}, {'output': outputs}).save(tmp_path / 'lambda.keras')
    with (
        zipfile.ZipFile(tmp_path / 'plain.keras') as plain,
        zipfile.ZipFile(tmp_path / 'lambda.keras', 'a') as other,
    ):
        other.writestr('episodic_trainer.json', plain.read('episodic_trainer.json'))
    with pytest.raises(et.DataError, match='(?i)lambda` layer'):
        et.load_predictor(tmp_path / 'lambda.keras')


@pytest.mark.parametrize(
    ('name', 'module', 'fix'),
    [('net.onnx', 'onnxruntime', 'onnx'), ('net.tflite', 'ai_edge_litert.interpreter', 'ai-edge-litert')],
)
def test_a_missing_runtime_is_named(folder, name, module, fix, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(et.UsageError, match=f'pip install.*{fix}'):
        et.load_predictor(folder / name)
