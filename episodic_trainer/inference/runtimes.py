"""Frozen models as bytes, and the sessions that run them. A session belongs to one thread."""

import contextlib
import dataclasses
import functools
import importlib
from typing import Any, ClassVar, Protocol

import numpy as np

from episodic_trainer.data.imports import tf, without_greetings
from episodic_trainer.data.signatures import NetworkSignature, TensorSignature


def feed_signatures(signature: NetworkSignature) -> list[TensorSignature]:
    """Returns what a forward pass is fed: the input leaves, then the masks that change outputs."""
    inputs = [TensorSignature(leaf.shape) if leaf.dtype.kind == 'f' else leaf for leaf in signature.inputs]
    return inputs + [head.mask for head in signature.heads if head.mask_mode != 'loss']


class Session(Protocol):
    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        """Runs on arrays that are known to be right."""

    def try_run(self, feed: list[Any]) -> list[np.ndarray] | None:
        """Runs if `feed` has exactly the dtypes and shapes of the last run, and otherwise returns `None`."""


@dataclasses.dataclass(frozen=True)
class LiteRTProgram:
    content: bytes
    name = 'litert'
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


class _LiteRTSession:
    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        interpreter.allocate_tensors()
        self._inputs = [int(each['index']) for each in interpreter.get_input_details()]
        self._outputs = [int(each['index']) for each in interpreter.get_output_details()]
        self._size = 1

    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        interpreter = self._interpreter
        if len(feed[0]) != self._size:
            for index, array in zip(self._inputs, feed, strict=True):
                interpreter.resize_tensor_input(index, array.shape)
            interpreter.allocate_tensors()
            self._size = len(feed[0])
        for index, array in zip(self._inputs, feed, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [*map(interpreter.get_tensor, self._outputs)]

    def try_run(self, feed: list[Any]) -> list[np.ndarray] | None:
        # The Python wrappers cost as much as a small model. They guard against views of the interpreter's
        # memory, and this class takes none.
        native = self._interpreter._interpreter
        try:
            for place, index in enumerate(self._inputs):
                if not feed[place].dtype.isnative:  # The one thing that it would misread, and not refuse.
                    return None
                native.SetTensor(index, feed[place])
        except (ValueError, TypeError, AttributeError):
            return None
        native.Invoke()
        return [*map(native.GetTensor, self._outputs)]


@dataclasses.dataclass(frozen=True)
class GraphProgram:
    """A TensorFlow graph with its weights as constants. It is its own session, for any thread."""

    content: bytes
    inputs: list[str]
    outputs: list[str]
    name = 'tensorflow'

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphProgram, (self.content, self.inputs, self.outputs)

    @functools.cached_property
    def _function(self) -> Any:
        definition = tf.compat.v1.GraphDef.FromString(self.content)
        imported = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(definition, name=''), [])
        return imported.prune(self.inputs, self.outputs)

    def start(self) -> Session:
        return self

    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self._function(*map(tf.constant, feed))]

    def try_run(self, feed: list[Any]) -> None:
        return None
