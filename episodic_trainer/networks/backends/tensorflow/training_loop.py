"""The compiled loop that takes many training steps in one call."""

import re
import warnings
from typing import Any

import numpy as np
import optree

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.inference.runtimes import operations_in
from episodic_trainer.networks.backend_protocol import Steps
from episodic_trainer.networks.backends.tensorflow.calls import OnArrays, on_arrays, scan, trace
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.objective.objective import Objective
from episodic_trainer.support.lazy_tensorflow import tf


class TrainingLoop:
    """Runs chunks of batches through the optimizer, compiling once for each shape of chunk.

    Attributes:
        n_compilations: How many times it has compiled.
    """

    def __init__(self, objective: Objective, optimizer: Any, jit_compile: bool | None, device: str) -> None:
        self._objective, self._optimizer, self._jit_compile = objective, optimizer, jit_compile
        self._device = device
        self._compiled: dict[Any, OnArrays] = {}
        self.n_compilations = 0

    def run(self, rows: Any, batch_size: int, capacity: int, with_row_losses: bool) -> tuple[Steps, bool]:
        """Takes a step on each `batch_size` rows, and also returns whether the weights are still finite.

        Every chunk is padded to `capacity` batches and its length is a tensor, because XLA would
        otherwise compile again for each length.
        """
        arrays, nesting = optree.tree_flatten(rows)
        arrays = [
            _pad(array, capacity * batch_size).reshape(capacity, batch_size, *array.shape[1:])
            for array in arrays
        ]
        key = (nesting, with_row_losses, *(array.shape for array in arrays))
        arguments = [np.array(rows.size // batch_size, np.int32), *arrays]
        if key in self._compiled:
            result = self._compiled[key](arguments)
        else:
            self._compiled[key], result = self._compile_and_run(nesting, with_row_losses, arguments)
        *steps, are_weights_finite = result
        return Steps(*steps), bool(are_weights_finite)

    def _compile_and_run(
        self, nesting: Any, with_row_losses: bool, arguments: list[np.ndarray]
    ) -> tuple[OnArrays, list[np.ndarray]]:
        def loop(n_steps: Tensor, *chunk: Tensor) -> tuple[Tensor, ...]:
            return self._loop(n_steps, nesting.unflatten(chunk), with_row_losses)

        def compile_and_run(jit_compile: bool) -> tuple[OnArrays, list[np.ndarray]]:
            self.n_compilations += 1
            specs = [tf.TensorSpec(array.shape, array.dtype) for array in arguments]
            run = on_arrays(trace(loop, *specs, jit_compile=jit_compile), self._device)
            return run, run(arguments)

        if self._jit_compile is not None:
            return compile_and_run(self._jit_compile)
        if not self._suits_xla():
            return compile_and_run(False)
        try:
            return compile_and_run(True)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):  # Raised before any step.
            warnings.warn(
                'XLA cannot compile this model or loss, so it trains without it, more slowly.', stacklevel=1
            )
            self._jit_compile = False
            return compile_and_run(False)

    def _suits_xla(self) -> bool:
        """On a CPU, a convolution inside an XLA loop is many times slower than outside XLA."""
        if 'device:CPU' not in self._device:
            return True
        model = self._objective.graph.logits_model
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in model.inputs]
        graph = trace(model, specs).graph.as_graph_def()
        return not any(re.search(r'Conv([23][Dd]|$)', operation) for operation in operations_in(graph))

    def _loop(self, n_steps: Tensor, chunk: Rows, with_row_losses: bool) -> tuple[Tensor, ...]:
        def body(done: Steps) -> list[Steps]:
            batch = pytree.tree_map(lambda x: tf.gather(x, done.n_steps), chunk)
            loss, summary, row_losses = self._step(batch)
            table = done.row_losses
            if with_row_losses:
                table = tf.tensor_scatter_nd_update(table, [[done.n_steps]], [row_losses])
            return [Steps(done.n_steps + 1, done.sums + summary, summary, loss, table)]

        zeros = tf.zeros(2 * len(self._objective.terms(chunk)) + 1)
        row_losses = tf.zeros(chunk.inputs[0].shape[:2] if with_row_losses else ())
        [steps] = tf.while_loop(
            lambda done: (done.n_steps < n_steps) & tf.math.is_finite(done.last_loss),
            body,
            [Steps(tf.constant(0), zeros, zeros, tf.constant(0.0), row_losses)],
            parallel_iterations=1,
        )
        weights = [each.value for each in self._objective.graph.model.weights if 'float' in each.dtype]
        return *steps, tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in weights])

    def _step(self, batch: Rows) -> tuple[Tensor, Tensor, Tensor]:
        variables = self._objective.graph.model.trainable_variables
        with tf.GradientTape() as tape:
            loss, summary, row_losses = self._objective.training_loss(batch, scan)
            scaled = self._optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, variables)
        # Weights that only untrained heads use have no gradient, and weight decay leaves them alone too.
        trained = [index for index, gradient in enumerate(gradients) if gradient is not None]
        self._optimizer.apply(
            [tf.convert_to_tensor(gradients[index]) for index in trained],
            [variables[index] for index in trained],
        )
        return loss, summary, row_losses


def _pad(array: np.ndarray, n_rows: int) -> np.ndarray:
    if len(array) == n_rows:
        return array
    padded = np.zeros((n_rows, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
