"""The compiled loop that takes many training steps in one call."""

import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import optree

from episodic_trainer.core import pytree
from episodic_trainer.inference.runtimes import operations_in
from episodic_trainer.networks.backends.tensorflow.calls import OnArrays, on_arrays
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.objective.flat_batch import Rows
from episodic_trainer.networks.objective.objective import Objective
from episodic_trainer.support.imports import tf


class Progress(NamedTuple):
    """The loop's state, and its result. It stops early after a loss that is not finite."""

    n_steps: Any
    sums: Any  # Each term's values over the steps, then the penalty, then on how many steps each counted.
    last: Any  # The same for the latest step alone.
    last_loss: Any
    row_losses: Any  # `[capacity, B]`, when asked for.

    def totals(self) -> tuple[np.ndarray, float, np.ndarray, int]:
        """Returns the three parts of `sums`, and the number of steps."""
        sums, n_terms = self.sums.astype(float), len(self.sums) // 2
        return sums[:n_terms], sums[n_terms], sums[n_terms + 1 :], int(self.n_steps)


class TrainingLoop:
    """Runs chunks of batches through the optimizer, compiling once for each shape of chunk.

    Attributes:
        n_compilations: How many times it has compiled.
    """

    def __init__(self, objective: Objective, optimizer: Any, jit_compile: bool | None) -> None:
        self._objective, self._optimizer, self._jit_compile = objective, optimizer, jit_compile
        self._compiled: dict[Any, OnArrays] = {}
        self.n_compilations = 0

    def run(self, rows: Any, batch_size: int, capacity: int, with_row_losses: bool) -> tuple[Progress, bool]:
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
        *progress, finite = result
        return Progress(*progress), bool(finite)

    def _compile_and_run(
        self, nesting: Any, with_row_losses: bool, arguments: list[np.ndarray]
    ) -> tuple[OnArrays, list[np.ndarray]]:
        def loop(n_steps: Tensor, *chunk: Tensor) -> tuple[Tensor, ...]:
            return self._loop(n_steps, nesting.unflatten(chunk), with_row_losses)

        def compile_and_run(jit_compile: bool) -> tuple[OnArrays, list[np.ndarray]]:
            self.n_compilations += 1
            function = tf.function(loop, jit_compile=jit_compile, autograph=False)
            specs = [tf.TensorSpec(array.shape, array.dtype) for array in arguments]
            run = on_arrays(function.get_concrete_function(*specs), self._objective.graph.device)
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
        if 'device:CPU' not in self._objective.graph.device:
            return True
        model = self._objective.graph.logits_model
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in model.inputs]
        graph = tf.function(model, autograph=False).get_concrete_function(specs).graph.as_graph_def()
        return not any(re.search(r'Conv([23][Dd]|$)', operation) for operation in operations_in(graph))

    def _loop(self, n_steps: Tensor, chunk: Rows, with_row_losses: bool) -> tuple[Tensor, ...]:
        def body(done: Progress) -> list[Progress]:
            batch = pytree.tree_map(lambda x: tf.gather(x, done.n_steps), chunk)
            loss, values, row_losses = self._step(batch)
            if with_row_losses:
                row_losses = tf.tensor_scatter_nd_update(done.row_losses, [[done.n_steps]], [row_losses])
            return [
                Progress(
                    done.n_steps + 1,
                    done.sums + values,
                    values,
                    loss,
                    row_losses if with_row_losses else done.row_losses,
                )
            ]

        zeros = tf.zeros(2 * len(self._objective.terms(chunk)) + 1)
        row_losses = tf.zeros(chunk.inputs[0].shape[:2] if with_row_losses else ())
        [progress] = tf.while_loop(
            lambda done: (done.n_steps < n_steps) & tf.math.is_finite(done.last_loss),
            body,
            [Progress(tf.constant(0), zeros, zeros, tf.constant(0.0), row_losses)],
            parallel_iterations=1,
        )
        weights = [each.value for each in self._objective.graph.model.weights if 'float' in each.dtype]
        return *progress, tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in weights])

    def _step(self, batch: Rows) -> tuple[Tensor, Tensor, Tensor]:
        objective, optimizer = self._objective, self._optimizer
        variables = objective.graph.model.trainable_variables
        with tf.GradientTape() as tape:
            sums, counts, penalty, row_losses = objective.measure(batch, training=True)
            values = list(map(tf.math.divide_no_nan, sums, counts))
            loss = penalty + sum(
                f * value for f, value in zip(objective.factors(batch), values, strict=True) if f
            )
            scaled = optimizer.scale_loss(loss)
        # Weights that only untrained heads use have no gradient, and weight decay leaves them alone too.
        pairs = [
            pair
            for pair in zip(tape.gradient(scaled, variables), variables, strict=True)
            if pair[0] is not None
        ]
        optimizer.apply(
            [tf.convert_to_tensor(gradient) for gradient, _ in pairs], [variable for _, variable in pairs]
        )
        return loss, tf.stack([*values, penalty, *map(tf.sign, counts)]), row_losses


def _pad(array: np.ndarray, n_rows: int) -> np.ndarray:
    if len(array) == n_rows:
        return array
    padded = np.zeros((n_rows, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
