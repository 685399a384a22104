"""From the sums that compiled functions return to a network's metrics."""

import collections

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.protocols import Metrics
from episodic_trainer.inference.predictor import piece_size
from episodic_trainer.networks.backends.tensorflow.calls import OnArrays, on_arrays
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.objective.flat_batch import Rows
from episodic_trainer.networks.objective.objective import Objective
from episodic_trainer.support.imports import tf


class Means:
    """Means over steps. A step with nothing unmasked has a loss of 0, and is left out of the metrics."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._sums: Metrics = collections.defaultdict(float)
        self._counts: Metrics = collections.defaultdict(float)

    def add(self, rows: Rows, sums: np.ndarray, penalty: float, n_counted: np.ndarray, n_all: int) -> None:
        """Adds each term's sum over `n_all` steps on such `rows`, of which it counted on `n_counted`."""
        counts = self._objective.report(rows, n_counted, 0)
        for name, value in self._objective.report(rows, sums, penalty).items():
            self._sums[name] += value
            self._counts[name] += n_all if name.rpartition('/')[2] == 'loss' else counts[name]

    def result(self) -> Metrics:
        return {name: value / (self._counts[name] or 1) for name, value in self._sums.items()}


class Evaluator:
    """Measures batches of any size without training, tracing once for each shape of row."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._traced: dict[str, OnArrays] = {}

    def add(self, rows: Rows, means: Means) -> None:
        """Adds a batch to `means`, weighing it by its rows."""
        size, step = rows.size, piece_size(pytree.leaves(rows))
        if pieces := [self._measure(pytree.take(rows, slice(i, i + step))) for i in range(0, size, step)]:
            sums, counts, penalty = (np.sum(each, axis=0, dtype=float) for each in zip(*pieces, strict=True))
            values = sums / np.where(counts > 0, counts, 1) * size
            means.add(rows, values, float(penalty) / len(pieces) * size, (counts > 0) * size, size)

    def _measure(self, rows: Rows) -> list[np.ndarray]:
        def measure(batch: Rows) -> tuple[Tensor, ...]:
            sums, counts, penalty, _ = self._objective.measure(batch, training=False)
            return tf.stack(sums), tf.stack(counts), penalty

        specs = pytree.tree_map(lambda array: tf.TensorSpec((None, *array.shape[1:]), array.dtype), rows)
        if (key := str(specs)) not in self._traced:
            function = tf.function(measure, autograph=False).get_concrete_function(specs)
            self._traced[key] = on_arrays(function, self._objective.graph.device)
        return self._traced[key](pytree.leaves(rows))
