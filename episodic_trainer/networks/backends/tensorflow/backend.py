"""A network's model and objective as TensorFlow functions."""

import functools
import gc
import re
import warnings
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError
from episodic_trainer.inference.runtimes import operations_in
from episodic_trainer.networks.backend_protocol import Backend, Chunk, Devices, Ending, Steps
from episodic_trainer.networks.backends.steps import (
    applied,
    flatten,
    padded_batches,
    schedule_of,
    warn_of_untrained,
)
from episodic_trainer.networks.backends.tensorflow.calls import HOST, OnArrays, on_arrays, trace, trace_feed
from episodic_trainer.networks.keras_private import logits_behind
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.objective.forward_pass import ScanStep
from episodic_trainer.networks.objective.objective import Objective, model_arguments
from episodic_trainer.networks.precision import in_float32
from episodic_trainer.support.lazy_tensorflow import tf

_RESHAPES = ('Reshape', 'Squeeze', 'ExpandDims', 'Transpose', 'Identity', 'Cast')
_UNDOABLE = ('Softmax', 'Sigmoid')
_ACTIVATIONS = ('LogSoftmax', 'Tanh', 'Relu', 'Relu6', 'LeakyRelu', 'Elu', 'Selu', 'Softplus', 'Exp')


class TensorFlowBackend(Backend):
    """The `Backend` that traces each function once for each shape of row, and trains under XLA."""

    def __init__(self, objective: Objective, optimizer: Any, jit_compile: bool | None) -> None:
        self._objective, self._graph = objective, objective.graph
        self._optimizer, self._jit_compile = optimizer, jit_compile
        self._loops: dict[Any, OnArrays] = {}
        self._measures: dict[Any, OnArrays] = {}
        self._needs_known_size = False
        self.n_compilations = 0

    def place(self, rows: Rows, batch_size: int, capacity: int) -> Chunk:
        arrays, nesting = flatten(rows)
        arrays = [padded_batches(array, capacity, batch_size) for array in arrays]
        return Chunk(rows.size // batch_size, arrays, nesting)

    def take_steps(self, chunk: Chunk, with_row_losses: bool) -> Steps:
        nesting = chunk.nesting
        key = (nesting, with_row_losses, schedule_of(self._optimizer), *(x.shape for x in chunk.arrays))
        arguments = [np.array(chunk.n_steps, np.int32), *chunk.arrays]  # A number would be compiled in.
        if key in self._loops:
            return Steps(*self._loops[key](arguments))

        def loop(n_steps: Tensor, *arrays: Tensor) -> Steps:
            return self._loop(n_steps, nesting.unflatten(arrays), with_row_losses)

        def compile_and_run(jit_compile: bool) -> Steps:
            self.n_compilations += 1
            specs = [tf.TensorSpec(array.shape, array.dtype) for array in arguments]
            run = on_arrays(trace(loop, *specs, jit_compile=jit_compile), self._graph.device)
            steps = Steps(*run(arguments))
            self._loops[key] = run
            return steps

        if self._jit_compile is None and not self._objective.drops_rows(chunk.batches) and self._suits_xla():
            try:
                return compile_and_run(True)
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):  # Raised before any step.
                warnings.warn(
                    'XLA cannot compile this model or loss, so it trains without it, more slowly.',
                    stacklevel=1,
                )
                self._jit_compile = False
        return compile_and_run(bool(self._jit_compile))

    def _suits_xla(self) -> bool:
        """On a CPU, a convolution inside an XLA loop is many times slower than outside XLA."""
        if 'device:CPU' not in self._graph.device:
            return True
        model = self._graph.logits_model
        graph = trace(model, _input_specs(model)).graph.as_graph_def()
        return not any(re.search(r'Conv([23][Dd]|$)', operation) for operation in operations_in(graph))

    def _loop(self, n_steps: Tensor, chunk: Rows, with_row_losses: bool) -> Steps:
        def body(done: Steps) -> list[Steps]:
            batch = pytree.tree_map(lambda x: tf.gather(x, done.n_steps), chunk)
            loss, summary, row_losses = self._step(batch)
            table = done.row_losses
            if with_row_losses:
                table = tf.tensor_scatter_nd_update(table, [[done.n_steps]], [row_losses])
            return [Steps(done.n_steps + 1, done.sums + summary, summary, tf.math.is_finite(loss), table)]

        zeros = tf.zeros(2 * len(self._objective.terms(chunk)) + 2)
        row_losses = tf.zeros(chunk.inputs[0].shape[:2] if with_row_losses else ())
        start = Steps(tf.constant(0), zeros, zeros, tf.constant(True), row_losses)
        [steps] = tf.while_loop(
            lambda done: (done.n_steps < n_steps) & done.is_finite, body, [start], parallel_iterations=1
        )
        weights = [each.value for each in self._graph.model.weights if 'float' in each.dtype]
        are_finite = [tf.reduce_all(tf.math.is_finite(each)) for each in weights]
        return steps._replace(is_finite=tf.reduce_all([steps.is_finite, *are_finite]))

    def _step(self, batch: Rows) -> tuple[Tensor, Tensor, Tensor]:
        variables = self._graph.model.trainable_variables
        with tf.GradientTape() as tape:
            loss, summary, row_losses = self._objective.training_loss(batch, _scan)
            scaled = self._optimizer.scale_loss(loss)
        own = {id(each.value) for each in self._graph.model.variables}
        outside = [each for each in tape.watched_variables() if id(each) not in own]
        gradients, outside_gradients = tape.gradient(scaled, [variables, outside])
        _warn_of_untrained([v for g, v in zip(outside_gradients, outside, strict=True) if g is not None])
        pairs = [(tf.convert_to_tensor(g), v) for g, v in applied(self._optimizer, gradients, variables)]
        norm = tf.linalg.global_norm([tf.cast(g, tf.float32) for g, _ in pairs])
        norm /= self._optimizer.scale_loss(tf.constant(1.0))
        self._optimizer.apply_gradients(pairs)
        norm = tf.where(tf.math.is_finite(norm), norm, 0.0)  # Loss scaling overflows on purpose, and skips.
        return loss, tf.concat([summary, [norm]], 0), row_losses

    def measure(self, rows: Rows) -> list[np.ndarray]:
        def measure(batch: Rows) -> tuple[Tensor, ...]:
            sums, counts, penalty, _ = self._objective.measure(batch, _scan, training=False)
            return tf.stack(sums), tf.stack(counts), penalty

        arrays, nesting = flatten(rows)
        size = rows.size if self._needs_known_size else None
        specs = [tf.TensorSpec((size, *array.shape[1:]), array.dtype) for array in arrays]
        key = (nesting, *specs)
        if key not in self._measures:
            try:
                traced = trace(lambda *tensors: measure(nesting.unflatten(tensors)), *specs)
            except Exception:  # The user's code may read the batch size from a shape.
                if size is not None:
                    raise
                self._needs_known_size = True
                return self.measure(rows)
            self._measures[key] = on_arrays(traced, self._graph.device)
        return self._measures[key](arrays)

    def forward(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        return self._forward(feed)

    @functools.cached_property
    def _forward(self) -> OnArrays:
        signature, model = self._objective.signature, self._graph.model

        def forward(*feed: Tensor) -> list[Tensor]:
            return pytree.leaves(model(model_arguments(signature, feed), training=False))

        with in_float32(model):
            return on_arrays(trace_feed(signature, forward), self._graph.device)

    def read(self, variables: list[Any]) -> list[np.ndarray]:
        return [np.array(each.numpy()) for each in variables]

    def write(self, variables: list[Any], values: list[np.ndarray]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.value.assign(np.array(value, variable.dtype))

    @staticmethod
    def find_devices(wanted: Devices) -> list[str]:
        if (wanted if isinstance(wanted, int) else len(wanted)) > 1:
            raise UsageError("Training on several devices needs KERAS_BACKEND=jax, and the extra 'jax'.")
        if isinstance(wanted, int):
            return []
        devices = {each.name.removeprefix('/device:'): each.name for each in tf.config.list_logical_devices()}
        short = str(wanted[0]).upper().rpartition('/')[2].removeprefix('DEVICE:')
        if found := devices.get(short) or devices.get(f'{short}:0'):
            return [found]
        raise UsageError(
            f'device is {wanted[0]!r}, but TensorFlow sees only {", ".join(devices)}. Choose one of them.'
        )

    @staticmethod
    def device_of(variables: list[Any]) -> str:
        return variables[0].value.device if variables else HOST

    @staticmethod
    def endings(model: Any) -> list[Ending]:
        found = []

        def look(inputs: list[Tensor]) -> None:
            for output in pytree.leaves(model(inputs)):
                is_undoable = output.op.type in _UNDOABLE and logits_behind(output) is not None
                undoable = output.op.type.lower() if is_undoable else None
                operation = output.op
                while operation.type in _RESHAPES:
                    operation = operation.inputs[0].op
                found.append(Ending(undoable, operation.type in _UNDOABLE + _ACTIVATIONS))

        trace(look, _input_specs(model))
        return found


def _warn_of_untrained(variables: list[Any]) -> None:
    """Names the variables outside the model that the loss would train, unless the user has frozen them."""
    if not variables:
        return
    # Only the Keras variable knows that it is frozen, and nothing leads to it from TensorFlow's.
    wrappers = [each for each in gc.get_objects() if issubclass(type(each), keras.Variable)]
    frozen = {id(each.value) for each in wrappers if not getattr(each, 'trainable', True)}
    warn_of_untrained([each.name.removesuffix(':0') for each in variables if id(each) not in frozen])


def _input_specs(model: Any) -> list[Any]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in model.inputs]


def _scan(step: ScanStep, state: Tensor, sequences: list[Tensor], n_outputs: int) -> list[Tensor]:
    """The objective's `Scan`. On TensorFlow, `keras.ops.scan` can only output what is like the state."""
    length = sequences[0].shape[1]

    def body(t: Tensor, state: Tensor, history: list[Any]) -> tuple[Tensor, Tensor, list[Any]]:
        following, outputs = step(state, [tf.gather(each, t, axis=1) for each in sequences])
        history = [past.write(t, output) for past, output in zip(history, outputs, strict=True)]
        return t + 1, tf.ensure_shape(following, state.shape), history

    start = (0, state, [tf.TensorArray(tf.float32, length) for _ in range(n_outputs)])
    *_, history = tf.while_loop(
        lambda t, *_: t < length, body, start, parallel_iterations=1, maximum_iterations=length
    )
    return [tf.experimental.numpy.swapaxes(past.stack(), 0, 1) for past in history]
