"""The metrics of an epoch or of a validation set."""

import collections
from collections.abc import Callable

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Metrics
from episodic_trainer.inference.predictor import piece_size
from episodic_trainer.networks.objective.objective import Objective, weighted_sum
from episodic_trainer.networks.objective.stateful_metric import StatefulMetric


class Means:
    """Means over steps. A step with nothing unmasked has a loss of 0, and is left out of the metrics."""

    def __init__(self, objective: Objective, training: bool) -> None:
        self._objective, self._training = objective, training
        self._updated: dict[StatefulMetric, int] = {}
        for metric in pytree.leaves(objective.stateful_by_head):
            metric.reset(training)
        self._sums: Metrics = collections.defaultdict(float)
        self._counts: Metrics = collections.defaultdict(float)
        self._sum_of_norms = 0.0

    def add_steps(self, rows: Rows, sums: list[float], n_steps: int) -> None:
        """Adds the `Steps.sums` of `n_steps` steps on such `rows`."""
        terms = self._objective.terms(rows)
        values, (penalty, *counts, norm) = sums[: len(terms)], sums[len(terms) :]
        self._sum_of_norms += norm
        self._sums['loss'] += weighted_sum(terms, values) + penalty
        self._counts['loss'] += n_steps
        for term, value, count in zip(terms, values, counts, strict=True):
            if term.complaint:
                if value > 0:
                    raise UsageError(term.complaint)
            elif term.key != 'loss':  # The total stands for an only loss.
                self._sums[term.key] += value
                self._counts[term.key] += n_steps if term.is_loss else count
        self._updated |= self._objective.stateful(rows)

    def add_batch(self, rows: Rows, measure: Callable[[Rows], list[np.ndarray]]) -> None:
        """Adds a batch of any size, which a back end measures in pieces, as one step for each row."""
        size, step = rows.size, piece_size(pytree.leaves(rows))
        if self._objective.needs_whole_batches:
            step = max(step, size)
        if pieces := [measure(pytree.take(rows, slice(i, i + step))) for i in range(0, size, step)]:
            sums, counts, penalty = (np.sum(each, axis=0, dtype=float) for each in zip(*pieces, strict=True))
            summary = np.hstack([sums / np.where(counts > 0, counts, 1), penalty / len(pieces), counts > 0])
            self.add_steps(rows, [*(summary * size).tolist(), 0.0], size)

    def result(self) -> Metrics:
        metrics = {name: value / (self._counts[name] or 1) for name, value in self._sums.items()}
        for metric in self._updated:
            metrics |= metric.result(self._training)
        if self._training:
            n_steps = self._counts.get('loss')
            self._objective.gradient_norm = self._sum_of_norms / n_steps if n_steps else None
        return metrics
