"""Each exported format: how a snapshot becomes its bytes, and how those become a program again."""

import pathlib
import tempfile
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.inference import runtimes
from episodic_trainer.networks.backend_protocol import backend_class
from episodic_trainer.networks.backends.tensorflow.calls import HOST, trace_feed
from episodic_trainer.networks.export.converters import to_graph, to_litert, to_onnx
from episodic_trainer.networks.export.label import Label
from episodic_trainer.networks.export.plain_model import plain_model
from episodic_trainer.networks.export.portable_ops import FOR_LITERT, FOR_ONNX, constant_lookups
from episodic_trainer.networks.export.snapshot import Snapshot
from episodic_trainer.networks.lazy_keras import keras, own_layers
from episodic_trainer.networks.precision import default_dtype_policy, overriding
from episodic_trainer.support.lazy_tensorflow import tf
from episodic_trainer.support.tensorflow_private import litert_files, litert_schema, saved_model_proto

_LABEL_KEY = 'episodic_trainer'
_SERVING = 'serving_default'


def _write_keras(snapshot: Snapshot, label: Label) -> bytes:
    with tempfile.TemporaryDirectory() as folder, tf.device(HOST), default_dtype_policy('float32'):
        path = pathlib.Path(folder, 'model.keras')
        plain_model(snapshot, label).save(path)
        with zipfile.ZipFile(path, 'a') as archive:
            archive.writestr(zipfile.ZipInfo(f'{_LABEL_KEY}.json'), label.to_text())
        return path.read_bytes()


def _read_keras(content: bytes, label: Label) -> runtimes.Program:
    backend_class()  # It refuses a Keras that runs on another framework.
    own_layers.AddMask  # noqa: B018  (Importing them registers them.)
    with tempfile.TemporaryDirectory() as folder, tf.device(HOST), default_dtype_policy('float32'):
        path = pathlib.Path(folder, 'model.keras')
        path.write_bytes(content)
        model = keras.saving.load_model(path, compile=False, safe_mode=True)

    def forward(*feed: Any) -> list[Any]:
        outputs = model(dict(zip(label.inputs, feed, strict=True)), training=False)
        return [outputs[name] for name in label.outputs]

    with overriding(model, 'use_cudnn', False), constant_lookups(model):
        return to_graph(trace_feed(label.signature, forward, label.wide)).checked()


def _write_saved_model(snapshot: Snapshot, label: Label) -> bytes:
    """Builds it by hand, because `tf.saved_model.save` changes names that are not Python identifiers."""
    program, saved = to_graph(snapshot.trace()), saved_model_proto.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add()
    meta.meta_info_def.tags.append(tf.saved_model.SERVING)
    meta.meta_info_def.tensorflow_version = tf.version.VERSION
    meta.graph_def.ParseFromString(program.content)
    meta.collection_def[_LABEL_KEY].bytes_list.value.append(label.to_text().encode())
    serving = meta.signature_def[_SERVING]
    serving.method_name = tf.saved_model.PREDICT_METHOD_NAME
    heads = [(head.output.shape, np.float32) for head in label.signature.heads]
    feed = [(leaf.shape, leaf.dtype) for leaf in runtimes.feed_signatures(label.signature, label.wide)]
    for infos, *columns in (
        (serving.inputs, label.inputs, program.inputs, feed),
        (serving.outputs, label.outputs, program.outputs, heads),
    ):
        for name, tensor, (shape, dtype) in zip(*columns, strict=True):
            infos[name].name, infos[name].dtype = tensor, tf.as_dtype(dtype).as_datatype_enum
            infos[name].tensor_shape.CopyFrom(tf.TensorShape((None, *shape)).as_proto())
    return saved.SerializeToString(deterministic=True)


def _read_saved_model(content: bytes, label: Label) -> runtimes.Program:
    [meta] = saved_model_proto.SavedModel.FromString(content).meta_graphs
    serving = meta.signature_def[_SERVING]
    return runtimes.GraphProgram(
        meta.graph_def.SerializeToString(),
        [serving.inputs[name].name for name in label.inputs],
        [serving.outputs[name].name for name in label.outputs],
    ).checked()


def _write_litert(snapshot: Snapshot, label: Label) -> bytes:
    with overriding(snapshot.model, 'unroll', True):  # LiteRT has no loop for a batch of any size.
        model = litert_files.read_model_from_bytearray(to_litert(snapshot.trace(FOR_LITERT)).content)
    graph = model.subgraphs[0]

    def named(names: list[str], indices: Any) -> list[Any]:
        pairs = list(zip(names, map(int, indices), strict=True))
        for name, index in pairs:
            graph.tensors[index].name = name
        return [_table('TensorMapT', name=name, tensorIndex=index) for name, index in pairs]

    inputs, outputs = named(label.inputs, graph.inputs), named(label.outputs, graph.outputs)
    model.signatureDefs = [_table('SignatureDefT', signatureKey=_SERVING, inputs=inputs, outputs=outputs)]
    model.metadata.append(_table('MetadataT', name=_LABEL_KEY, buffer=len(model.buffers)))
    model.buffers.append(_table('BufferT', data=np.frombuffer(label.to_text().encode(), np.uint8)))
    return bytes(litert_files.convert_object_to_bytearray(model))


def _table(kind: str, **fields: Any) -> Any:
    table = getattr(litert_schema, kind)()
    vars(table).update(fields)
    return table


def _read_litert(content: bytes, label: Label) -> runtimes.Program:
    return runtimes.LiteRTProgram(content)


def _write_onnx(snapshot: Snapshot, label: Label) -> bytes:
    model = to_onnx(snapshot.trace(FOR_ONNX), label.inputs, label.outputs)
    model.metadata_props.add(key=_LABEL_KEY, value=label.to_text())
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
    'saved_model': ExportFormat('', rb'\x08', _write_saved_model, _read_saved_model),
    'litert': ExportFormat('.tflite', rb'....TFL3', _write_litert, _read_litert),
    'onnx': ExportFormat('.onnx', rb'\x08', _write_onnx, _read_onnx),
}
