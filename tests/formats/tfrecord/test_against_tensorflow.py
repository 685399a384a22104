"""TensorFlow as an independent reader and writer. No other TFRecord test imports it."""

import collections
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from episodic_trainer.core import pytree
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.formats.read import read_episodes
from episodic_trainer.formats.tfrecord import protos
from episodic_trainer.formats.tfrecord_observer import TFRecordObserver, records_dataset
from episodic_trainer.support.lazy_tensorflow import tf

Pair = collections.namedtuple('Pair', 'right left')
ROWS = {
    'pair': Pair(np.float32([[1.5, -2], [3, 4]]), np.int64([-(2**63), 300])),
    'list': [np.float64([0.1, 0.2]), np.array([[True], [False]])],
    'move': np.int32([4, 0]),
}


@pytest.fixture
def recorded(tmp_path):
    signature = pytree.tree_map(TensorSignature.of_rows, ROWS) | {'move': TensorSignature((), np.int32, 5)}
    with TFRecordObserver(tmp_path / 'a.tfrecord', signature) as observer:
        observer(ROWS)
    return str(observer.path)


def test_tensorflow_parses_our_records(recorded):
    features = {
        'pair/right': tf.io.FixedLenFeature((2,), tf.float32),
        'pair/left': tf.io.FixedLenFeature((), tf.int64),
        'list/0': tf.io.FixedLenFeature((), tf.string),
    }
    parsed = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(recorded).batch(9))), features)
    np.testing.assert_array_equal(parsed['pair/right'], ROWS['pair'].right)
    np.testing.assert_array_equal(parsed['pair/left'], ROWS['pair'].left)
    np.testing.assert_array_equal(tf.io.decode_raw(parsed['list/0'], tf.float64)[:, 0], ROWS['list'][0])


def test_tensorflow_decodes_our_spec(recorded):
    from tensorflow.core.protobuf import struct_pb2
    from tensorflow.python.saved_model import nested_structure_coder

    record = next(iter(tf.data.TFRecordDataset(f'{recorded}.spec'))).numpy()
    spec = nested_structure_coder.decode_proto(struct_pb2.StructuredValue.FromString(record))
    assert spec['pair']._asdict() == {'right': tf.TensorSpec((2,)), 'left': tf.TensorSpec((), tf.int64)}
    assert spec['list'] == (tf.TensorSpec((), tf.float64), tf.TensorSpec((1,), tf.uint8))
    assert (spec['move'].minimum, spec['move'].maximum) == (0, 4)


def test_records_dataset_has_static_shapes_and_can_be_repeated(recorded):
    dataset = records_dataset(recorded)
    assert dataset.element_spec['pair'].right == tf.TensorSpec((2,))
    batches = list(dataset.repeat(2).batch(2).as_numpy_iterator())
    assert len(batches) == 2
    for name, rows in pytree.named_leaves(ROWS).items():
        np.testing.assert_array_equal(pytree.named_leaves(batches[1])[name], rows, strict=True)


@pytest.mark.parametrize('compression', ['', 'GZIP', 'ZLIB'])
def test_we_read_episodes_that_tensorflow_wrote(tmp_path, compression):
    def tensors(arrays):
        return {'bytes_list': {'value': [tf.io.serialize_tensor(array).numpy() for array in arrays]}}

    board = np.arange(12, dtype=np.int8).reshape(3, 2, 2)
    features = {
        'observation/whole': tensors([board]),
        'observation/by_step': tensors(board),
        'action': {'int64_list': {'value': [-1, 2**40]}},
        'reward': {'float_list': {'value': [0.5, 2]}},
    }
    with tf.io.TFRecordWriter(str(tmp_path / 'a'), compression) as writer:
        writer.write(tf.train.Example(features={'feature': features}).SerializeToString())
    (episode,) = read_episodes(tmp_path / 'a')
    for observations in episode.observations().values():
        np.testing.assert_array_equal(observations, board, strict=True)
    assert (episode.transition_batch.action.tolist(), episode.return_) == ([-1, 2**40], 2.5)


@pytest.mark.parametrize('dtype', sorted(protos.DTYPE_NUMBERS))
@pytest.mark.parametrize('values', [1, [1, 0, 1]])
def test_we_read_tensorflows_tensors(dtype, values):
    array = np.array(values, dtype)
    tensor = protos.parse('Tensor', tf.make_tensor_proto(array).SerializeToString())
    np.testing.assert_array_equal(protos.read_tensor(tensor, 'it'), array, strict=True)


def test_reading_episodes_does_not_import_tensorflow():
    samples = pathlib.Path(__file__).parents[1] / 'tfrecord_samples'
    script = (
        'import sys; from episodic_trainer.formats.read import read_episodes; '
        'print(len(list(read_episodes(sys.argv[1:]))), "tensorflow" in sys.modules)'
    )
    command = [sys.executable, '-c', script, samples / 'named.tfrecord', samples / 'rlds']
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == '7 False\n'
