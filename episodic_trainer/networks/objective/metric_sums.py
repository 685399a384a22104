"""From the sums that a back end returns to a network's metrics."""

import collections

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.protocols import Metrics
from episodic_trainer.inference.predictor import piece_size
from episodic_trainer.networks.backend_protocol import Backend, Steps
from episodic_trainer.networks.objective.objective import Objective


class Means:
    """Means over steps. A step with nothing unmasked has a loss of 0, and is left out of the metrics."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._sums: Metrics = collections.defaultdict(float)
        self._counts: Metrics = collections.defaultdict(float)

    def add_steps(self, rows: Rows, steps: Steps) -> None:
        """Adds the training steps that were taken on `rows`."""
        sums, n_terms = steps.sums.astype(float), len(steps.sums) // 2
        self._add(rows, sums[:n_terms], sums[n_terms], sums[n_terms + 1 :], int(steps.n_steps))

    def add_batch(self, rows: Rows, backend: Backend) -> None:
        """Measures a batch of any size without training, and weighs it by its rows."""
        size, step = rows.size, piece_size(pytree.leaves(rows))
        if pieces := [backend.measure(pytree.take(rows, slice(i, i + step))) for i in range(0, size, step)]:
            sums, counts, penalty = (np.sum(each, axis=0, dtype=float) for each in zip(*pieces, strict=True))
            values = sums / np.where(counts > 0, counts, 1) * size
            self._add(rows, values, float(penalty) / len(pieces) * size, (counts > 0) * size, size)

    def _add(self, rows: Rows, sums: np.ndarray, penalty: float, n_counted: np.ndarray, n_all: int) -> None:
        """Adds each term's sum over `n_all` steps on such `rows`, of which it counted on `n_counted`."""
        counts = self._objective.report(rows, n_counted, 0)
        for name, value in self._objective.report(rows, sums, penalty).items():
            self._sums[name] += value
            self._counts[name] += n_all if name.rpartition('/')[2] == 'loss' else counts[name]

    def result(self) -> Metrics:
        return {name: value / (self._counts[name] or 1) for name, value in self._sums.items()}
