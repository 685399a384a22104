"""Each exported format: how a snapshot becomes its bytes, and how those become a program again."""

import pathlib
import tempfile
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.inference import runtimes
from episodic_trainer.inference.litert_files import add_buffer, pack, table, unpack
from episodic_trainer.networks.backend_protocol import backend_class
from episodic_trainer.networks.backends.tensorflow.calls import trace_feed
from episodic_trainer.networks.export import converter_process
from episodic_trainer.networks.export.converters import Source, to_graph, to_litert, to_onnx
from episodic_trainer.networks.export.jax_forward import JaxForward
from episodic_trainer.networks.export.label import Label
from episodic_trainer.networks.export.plain_model import plain_model
from episodic_trainer.networks.export.portable_ops import constant_lookups
from episodic_trainer.networks.export.snapshot import Snapshot
from episodic_trainer.networks.lazy_keras import is_jax, keras, own_layers
from episodic_trainer.networks.precision import default_dtype_policy, keeping_64_bits, overriding
from episodic_trainer.support.lazy_tensorflow import tf
from episodic_trainer.support.tensorflow_private import saved_model_proto

_LABEL_KEY = 'episodic_trainer'
_SERVING = 'serving_default'


def _write_keras(snapshot: Snapshot, label: Label) -> bytes:
    with tempfile.TemporaryDirectory() as folder, keras.device('cpu:0'), default_dtype_policy('float32'):
        path = pathlib.Path(folder, 'model.keras')
        with keeping_64_bits(snapshot.graph.needs_64_bits(snapshot.signature)):
            plain_model(snapshot, label).save(path)
        with zipfile.ZipFile(path, 'a') as archive:
            archive.writestr(zipfile.ZipInfo(f'{_LABEL_KEY}.json'), label.to_text())
        return path.read_bytes()


def _read_keras(content: bytes, label: Label) -> runtimes.Program:
    backend_class()  # It refuses a Keras that runs on another framework.
    own_layers.AddMask  # noqa: B018  (Importing them registers them.)
    leaves = runtimes.feed_signatures(label.signature, label.wide)
    is_64_bit = any(leaf.dtype.itemsize == 8 for leaf in leaves)
    with tempfile.TemporaryDirectory() as folder, keras.device('cpu:0'), default_dtype_policy('float32'):
        path = pathlib.Path(folder, 'model.keras')
        path.write_bytes(content)
        with keeping_64_bits(is_64_bit):
            model = keras.saving.load_model(path, compile=False, safe_mode=True)

    def forward(*feed: Any) -> list[Any]:
        outputs = model(dict(zip(label.inputs, feed, strict=True)), training=False)
        return [outputs[name] for name in label.outputs]

    with overriding(model, 'use_cudnn', False), constant_lookups(model):
        if is_jax():
            return JaxForward(lambda _, feed: forward(*feed), [], leaves, is_64_bit).jitted()
        return to_graph(trace_feed(label.signature, forward, label.wide)).checked()


class _Names(NamedTuple):
    """What converters need of a label. Its signature may hold users' classes, which their process lacks."""

    inputs: list[str]
    outputs: list[str]
    text: str
    feed: list[tuple[tuple[int, ...], Any]]
    heads: list[tuple[tuple[int, ...], Any]]

    @classmethod
    def of(cls, label: Label) -> '_Names':
        feed = [(leaf.shape, leaf.dtype) for leaf in runtimes.feed_signatures(label.signature, label.wide)]
        heads = [(head.output.shape, np.float32) for head in label.signature.heads]
        return cls(label.inputs, label.outputs, label.to_text(), feed, heads)


def _converting(converter: Callable[[Source, _Names], bytes]) -> Callable[[Snapshot, Label], bytes]:
    return lambda snapshot, label: snapshot.convert(converter, _Names.of(label))


def _to_saved_model(source: Source, names: _Names) -> bytes:
    """Builds it by hand, because `tf.saved_model.save` changes names that are not Python identifiers."""
    program, saved = to_graph(source.trace()), saved_model_proto.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add()
    meta.meta_info_def.tags.append(tf.saved_model.SERVING)
    meta.meta_info_def.tensorflow_version = tf.version.VERSION
    meta.graph_def.ParseFromString(program.content)
    meta.collection_def[_LABEL_KEY].bytes_list.value.append(names.text.encode())
    serving = meta.signature_def[_SERVING]
    serving.method_name = tf.saved_model.PREDICT_METHOD_NAME
    for infos, *columns in (
        (serving.inputs, names.inputs, program.inputs, names.feed),
        (serving.outputs, names.outputs, program.outputs, names.heads),
    ):
        for name, tensor, (shape, dtype) in zip(*columns, strict=True):
            infos[name].name, infos[name].dtype = tensor, tf.as_dtype(dtype).as_datatype_enum
            infos[name].tensor_shape.CopyFrom(tf.TensorShape((None, *shape)).as_proto())
    return saved.SerializeToString(deterministic=True)


def _read_saved_model(content: bytes, label: Label | _Names) -> runtimes.Program:
    [meta] = saved_model_proto.SavedModel.FromString(content).meta_graphs
    serving = meta.signature_def[_SERVING]
    return runtimes.GraphProgram(
        meta.graph_def.SerializeToString(),
        [serving.inputs[name].name for name in label.inputs],
        [serving.outputs[name].name for name in label.outputs],
    ).checked()


def _run_saved_model(content: bytes, names: _Names, feed: list[np.ndarray]) -> list[np.ndarray]:
    return _read_saved_model(content, names).start().run(feed)


def run_export(content: bytes, label: Label, feed: list[np.ndarray]) -> list[np.ndarray]:
    """Returns the outputs of a file that is about to be written."""
    if label.format == 'saved_model':
        return converter_process.call(_run_saved_model, content, _Names.of(label), feed)
    return FORMATS[label.format].read(content, label).start().run(feed)


def _write_litert(snapshot: Snapshot, label: Label) -> bytes:
    with overriding(snapshot.model, 'unroll', True):  # LiteRT has no loop for a batch of any size.
        return labelled_litert(snapshot.convert(to_litert).content, label)


def labelled_litert(content: bytes, label: Label) -> bytes:
    """Returns a LiteRT file with the label and its names, in place of any that it has."""
    model = unpack(content)
    graph = model.subgraphs[0]

    def named(names: list[str], indices: Any) -> list[Any]:
        pairs = list(zip(names, map(int, indices), strict=True))
        for name, index in pairs:
            graph.tensors[index].name = name
        return [table('TensorMap', name=name, tensorIndex=index) for name, index in pairs]

    inputs, outputs = named(label.inputs, graph.inputs), named(label.outputs, graph.outputs)
    model.signatureDefs = [table('SignatureDef', signatureKey=_SERVING, inputs=inputs, outputs=outputs)]
    if model.metadata[-1].name != _LABEL_KEY.encode():
        model.metadata.append(table('Metadata', name=_LABEL_KEY, buffer=add_buffer(model, np.zeros(0))))
    model.buffers[model.metadata[-1].buffer].data = np.frombuffer(label.to_text().encode(), np.uint8)
    return pack(model)


def _read_litert(content: bytes, label: Label) -> runtimes.Program:
    return runtimes.LiteRTProgram(content)


def _to_onnx(source: Source, names: _Names) -> bytes:
    model = to_onnx(source, names.inputs, names.outputs)
    model.metadata_props.add(key=_LABEL_KEY, value=names.text)
    return model.SerializeToString()


def _read_onnx(content: bytes, label: Label) -> runtimes.Program:
    return runtimes.OnnxProgram(content, label.inputs, label.outputs)


class ExportFormat(NamedTuple):
    suffix: str
    beginning: bytes  # A pattern. It tells an export from an archive that holds one.
    write: Callable[[Snapshot, Label], bytes]
    read: Callable[[bytes, Label], runtimes.Program]


FORMATS = {
    'keras': ExportFormat('.keras', rb'PK', _write_keras, _read_keras),
    'saved_model': ExportFormat('', rb'\x08', _converting(_to_saved_model), _read_saved_model),
    'litert': ExportFormat('.tflite', rb'....TFL3', _write_litert, _read_litert),
    'onnx': ExportFormat('.onnx', rb'\x08', _converting(_to_onnx), _read_onnx),
}
