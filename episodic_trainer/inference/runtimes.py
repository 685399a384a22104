"""Frozen models as bytes, and the sessions that run them. A session belongs to one thread."""

import contextlib
import dataclasses
import functools
import importlib
import os
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from episodic_trainer.support.imports import import_extra, without_greetings
from episodic_trainer.support.lazy_tensorflow import tf
from episodic_trainer.support.tensorflow_private import operations

# TensorFlow marks as stateful all the operations that reach outside a graph, but for a few.
_HARMLESS_STATE = re.compile(r'Assert|Case|If|While|StatefulPartitionedCall|Random[A-Z]\w*|Multinomial')
_HARMFUL = re.compile(r'File|PyFunc|Dataset|Queue|Debug|ImmutableConst|^_?Xla')


Wide = Sequence[int] | None
"""The indices of the float64 input leaves that are fed as float64; `None` for all of them."""


def is_narrowed(dtype: np.dtype, index: int, wide: Wide) -> bool:
    """Says whether an input leaf is fed as float32."""
    return dtype.kind == 'f' and not (dtype.itemsize == 8 and (wide is None or index in wide))


def feed_signatures(signature: NetworkSignature, wide: Wide = None) -> list[TensorSignature]:
    """Returns what a forward pass is fed: the input leaves, then the masks that change outputs."""
    inputs = [
        TensorSignature(leaf.shape) if is_narrowed(leaf.dtype, index, wide) else leaf
        for index, leaf in enumerate(signature.inputs)
    ]
    return inputs + [head.mask for head in signature.heads if head.mask_mode != 'loss']


class Session(Protocol):
    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        """Runs on arrays that are known to be right."""

    def try_run(self, feed: list[Any]) -> list[np.ndarray] | None:
        """Runs if `feed` has exactly the right dtypes and shapes, and otherwise may return `None`."""
        return None


class Program(Protocol):
    """A frozen model. It can be pickled."""

    name: ClassVar[str]

    def start(self) -> Session:
        """Returns a session for the calling thread."""


@dataclasses.dataclass(frozen=True)
class LiteRTProgram:
    content: bytes
    name: ClassVar[str] = 'litert'
    _has_greeted: ClassVar[bool] = False  # A process's first interpreter announces itself.

    @staticmethod
    def check_installed() -> Any:
        return importlib.import_module('ai_edge_litert.interpreter')

    def start(self) -> Session:
        with contextlib.nullcontext() if self._has_greeted else without_greetings():
            LiteRTProgram._has_greeted = True
            return _LiteRTSession(
                self.check_installed().Interpreter(model_content=self.content, num_threads=1)
            )


class _LiteRTSession(Session):
    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        interpreter.allocate_tensors()
        inputs = interpreter.get_input_details()
        self._inputs = [int(each['index']) for each in inputs]
        self._shapes = [each['shape'].tolist()[1:] for each in inputs]
        self._outputs = [int(each['index']) for each in interpreter.get_output_details()]
        self._size = self._largest = 1

    def _resize(self, size: int) -> None:
        self._size = 0
        for index, shape in zip(self._inputs, self._shapes, strict=True):
            self._interpreter.resize_tensor_input(index, [size, *shape])
        self._interpreter.allocate_tensors()
        self._size, self._largest = size, max(size, self._largest)

    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        interpreter = self._interpreter
        if len(feed[0]) != self._size:
            self._resize(len(feed[0]))
        for index, array in zip(self._inputs, feed, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [*map(interpreter.get_tensor, self._outputs)]

    def try_run(self, feed: list[Any]) -> list[np.ndarray] | None:
        try:
            size = len(feed[0])
            if size != len(feed[-1]) or not 0 < size <= self._largest:  # A refusal below is far slower.
                return None
            if size != self._size:
                self._resize(size)
            # The Python wrappers cost as much as a small model. They guard against views of the interpreter's
            # memory, and this class takes none. This is the only private part of LiteRT that we use.
            native = self._interpreter._interpreter
            for place, index in enumerate(self._inputs):
                if not feed[place].dtype.isnative:  # The one thing that it would misread, and not refuse.
                    return None
                native.SetTensor(index, feed[place])
        except (ValueError, TypeError, AttributeError):
            return None
        native.Invoke()
        return [*map(native.GetTensor, self._outputs)]


@dataclasses.dataclass(frozen=True)
class _SharedProgram(Session):
    """A model whose tensors go by these names. It is its own session, for any thread."""

    content: bytes
    inputs: list[str]
    outputs: list[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content, self.inputs, self.outputs)

    def start(self) -> Session:
        return self


class GraphProgram(_SharedProgram):
    """A TensorFlow graph with its weights as constants."""

    name: ClassVar[str] = 'tensorflow'

    def checked(self) -> 'GraphProgram':
        """Refuses a graph that does more than compute, as one from a file might."""
        for operation in sorted(operations_in(tf.compat.v1.GraphDef.FromString(self.content))):
            is_stateful = getattr(operations.get(operation), 'is_stateful', False)
            if _HARMFUL.search(operation) or (is_stateful and not _HARMLESS_STATE.fullmatch(operation)):
                raise DataError(
                    f'The model uses the operation {operation}, which may reach outside it, to files or to '
                    'Python. An exported network can only compute.'
                )
        return self

    @functools.cached_property
    def _function(self) -> Any:
        definition = tf.compat.v1.GraphDef.FromString(self.content)
        imported = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(definition, name=''), [])
        return imported.prune(self.inputs, self.outputs)

    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        with tf.device('CPU:0'):  # As on the other runtimes, so that workers leave a GPU to the learner.
            return [tensor.numpy() for tensor in self._function(*map(tf.constant, feed))]


def operations_in(graph: Any) -> set[str]:
    """Returns the kinds of operation in a `GraphDef` and in its functions."""
    inner = (node for function in graph.library.function for node in function.node_def)
    return {node.op for node in (*graph.node, *inner)}


class OnnxProgram(_SharedProgram):
    name: ClassVar[str] = 'onnx'

    @functools.cached_property
    def _session(self) -> Any:
        runtime = import_onnx('onnxruntime', 'Running an ONNX file')
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4  # Errors are raised too.
        return runtime.InferenceSession(self.content, options, ['CPUExecutionProvider'])

    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(self.outputs, dict(zip(self.inputs, feed, strict=True)))


def import_onnx(module: str, purpose: str) -> Any:
    """Imports a package of the 'onnx' extra. ONNX Runtime would otherwise report its use to its makers."""
    os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')
    return import_extra(module, 'onnx', purpose)
