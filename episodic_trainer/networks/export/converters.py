"""From a forward pass to the programs of LiteRT, TensorFlow and ONNX Runtime."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

from episodic_trainer.inference.runtimes import GraphProgram, LiteRTProgram, import_onnx
from episodic_trainer.networks.export.portable_ops import FOR_LITERT, FOR_ONNX, StandIns
from episodic_trainer.support.imports import without_greetings
from episodic_trainer.support.lazy_tensorflow import tf
from episodic_trainer.support.tensorflow_private import constants

_ONNX_OPSET = 17


class Source(Protocol):
    """A `Snapshot` on TensorFlow, or the `Recording` of one on JAX."""

    def trace(self, stand_ins: StandIns | None = None) -> Any:
        """Returns a concrete function that holds the weights as constants."""


def to_litert(source: Source) -> LiteRTProgram:
    """Converts with LiteRT's own operations only, so that running needs no TensorFlow."""
    function = source.trace(FOR_LITERT)
    with _quiet():  # Without a trackable object, the converter keeps the order of inputs and outputs.
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        return LiteRTProgram(converter.convert())


def to_graph(function: Any) -> GraphProgram:
    """Returns the function's graph, with any variables that it reads as constants."""
    with _quiet():
        frozen = constants.convert_variables_to_constants_v2(
            function, lower_control_flow=False, aggressive_inlining=True
        )
    definition = frozen.graph.as_graph_def(add_shapes=True)
    for node in definition.node:
        node.device = ''  # Whoever runs it may have other devices.
    inputs, outputs = ([tensor.name for tensor in tensors] for tensors in (frozen.inputs, frozen.outputs))
    return GraphProgram(definition.SerializeToString(), inputs, outputs)


def to_onnx(source: Source, input_names: list[str], output_names: list[str]) -> Any:
    """Returns an `onnx.ModelProto` whose tensors have these names."""
    function = source.trace(FOR_ONNX)
    with _quiet():
        tf2onnx = import_onnx('tf2onnx', 'Exporting to ONNX')
        graph = to_graph(function)
        model, _ = tf2onnx.convert.from_graph_def(
            tf.compat.v1.GraphDef.FromString(graph.content),
            input_names=graph.inputs,
            output_names=graph.outputs,
            opset=_ONNX_OPSET,
            tensors_to_rename=dict(
                zip([*graph.inputs, *graph.outputs], [*input_names, *output_names], strict=True)
            ),
        )
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = 'batch'
    return model


def reason_for(error: Exception) -> str:
    """Shortens a converter's pages to the line that most likely names the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if line.startswith(('TF Select ops', 'Custom ops'))), lines[0])[:300]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converters print, log and warn of their own insides. What fails is raised, or fails to run."""
    previous = logging.root.manager.disable
    logging.disable()
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action='ignore'),
            without_greetings(),
            open(os.devnull, 'wb') as nowhere,
        ):
            if sys.__stderr__ is not None:  # For their C++ parts. `without_greetings` puts it back.
                os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        logging.disable(previous)
