"""What training minimises and reports, for one batch. It is written in `keras.ops`, for any back end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.core.protocols import Metrics
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, HeadSignature, NetworkSignature
from episodic_trainer.networks.heads.activations import Softmax, check_labels, has_labels
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.graph import Graph
from episodic_trainer.networks.objective.losses import Term, align, make_loss, make_metric

ScanStep = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]
"""Maps a state and one step of each sequence to the next state and some float32 outputs."""

Scan = Callable[[ScanStep, Tensor, list[Tensor], int], list[Tensor]]
"""A back end's loop over time: `(step, first state, sequences, number of outputs)` to the outputs.

The sequences and the outputs are `[B, L, ...]`.
"""


class Measured(NamedTuple):
    """The result of one forward pass. Each term's value is its sum over its count."""

    sums: list[Tensor]
    counts: list[Tensor]
    penalty: Tensor  # The model's own regularisation losses.
    row_losses: Tensor  # `[B]`, without the row weights.


class Objective:
    """The heads' losses and metrics. Terms are listed head by head, for the heads that have a target."""

    def __init__(
        self, signature: NetworkSignature, graph: Graph, loss: PyTree, loss_weights: PyTree, metrics: PyTree
    ) -> None:
        self.signature, self.graph = signature, graph
        structure = signature.output_structure
        self.losses = structure.broadcast(loss, 'loss', default=None)
        self.loss_weights = [
            1.0 if weight is None else check_range(structure.label('loss_weights', index), weight)
            for index, weight in enumerate(structure.broadcast(loss_weights, 'loss_weights', default=None))
        ]
        self.metrics = [
            [] if each is None else list(each) if isinstance(each, list | tuple) else [each]
            for each in structure.broadcast(metrics, 'metrics', default=None, lists=True)
        ]
        self._terms = [
            [
                make_loss(own_loss, head, activation),
                *(make_metric(each, head, activation) for each in own_metrics),
            ]
            for head, activation, own_loss, own_metrics in zip(
                signature.heads, graph.activations, self.losses, self.metrics, strict=True
            )
        ]
        for terms in self._terms:  # Two lambdas, for one, have the same name.
            for place, term in enumerate(terms):
                if term.name in [earlier.name for earlier in terms[:place]]:
                    term.name += f'_{place}'

    def terms(self, rows: Rows) -> list[tuple[int, Term]]:
        """Returns the terms that apply to `rows`, each with the index of its head."""
        return [
            (i, term) for i, terms in enumerate(self._terms) if rows.targets[i] is not None for term in terms
        ]

    def factors(self, rows: Rows) -> list[float]:
        """Returns what each term is multiplied by in the total loss."""
        return [
            self.loss_weights[index] if term is self._terms[index][0] else 0.0
            for index, term in self.terms(rows)
        ]

    def report(self, rows: Rows, values: np.ndarray, penalty: float) -> Metrics:
        """Names the terms' values, and adds the total loss."""
        report = {'loss': float(_weighted_sum(self.factors(rows), values) + penalty)}
        for (index, term), value in zip(self.terms(rows), values, strict=True):
            report.setdefault(self._name(index, term), float(value))
        return report

    def directions(self) -> dict[str, Literal['min', 'max']]:
        """Returns which way each metric is better, for those that say."""
        return {
            self._name(index, term): term.direction
            for index, terms in enumerate(self._terms)
            for term in terms
            if term.direction
        }

    def _name(self, index: int, term: Term) -> str:
        path = self.signature.heads[index].path
        return f'{path}/{term.name}' if path else term.name

    def check(self, rows: Rows) -> None:
        """Refuses values that the compiled functions would silently misread."""
        for index, head in enumerate(self.signature.heads):
            target, mask, activation = rows.targets[index], rows.masks[index], self.graph.activations[index]
            if target is None:
                continue
            if mask is not None:
                for term in self._terms[index]:
                    term.check_mask(mask.reshape(-1, *head.mask.shape))
            if has_labels(head) and (isinstance(activation, Softmax) or self._terms[index][0].reads_labels):
                check_labels(head, target[head.counted(mask, rows.valid, target.shape)])
            elif self.losses[index] is None and activation.limits_targets:
                activation.check_targets(head, target[head.counted(mask, rows.valid, target.shape)])

    def culprit(self, rows: Rows, summary: np.ndarray) -> str:
        """Names what is not finite, from the summary of a step after which the loss or a weight was not."""
        heads, terms = self.signature.heads, self.terms(rows)
        diverged = [
            str(heads[index])
            for (index, term), value in zip(terms, summary, strict=False)
            if term.name == 'loss' and not np.isfinite(value)
        ]
        if diverged:
            return f'The loss of {" and ".join(diverged)}'
        trained = dict.fromkeys(str(heads[index]) for index, _ in terms)
        return f'A weight trained by {" and ".join(trained)}'

    def training_loss(self, rows: Rows, scan: Scan) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the loss to minimise on a batch of tensors, a summary of it, and each row's loss.

        The summary holds each term's value, then the penalty, then for each term 1 if anything counted.
        """
        ops = keras.ops
        sums, counts, penalty, row_losses = self.measure(rows, scan, training=True)
        values = list(map(ops.divide_no_nan, sums, counts))
        loss = penalty + _weighted_sum(self.factors(rows), values)
        return loss, ops.stack([*values, penalty, *map(ops.sign, counts)]), row_losses

    def measure(self, rows: Rows, scan: Scan, training: bool) -> Measured:
        """Runs the model on a batch of tensors."""
        ops = keras.ops
        batch_size = ops.shape(rows.inputs[0])[0]
        logits, rows = self._forward(rows, scan, training)
        sums, counts, row_losses = [], [], 0.0
        for (index, term), factor in zip(self.terms(rows), self.factors(rows), strict=True):
            values, counted = term(rows.targets[index], logits[index], rows.masks[index], rows.valid)
            if counted is None:
                counted = ops.ones_like(values)
            if term is self._terms[index][0]:
                by_row = [ops.sum(ops.reshape(x, (batch_size, -1)), 1) for x in (values, counted)]
                row_losses += factor * ops.divide_no_nan(*by_row)
                if rows.weights[index] is not None:
                    values *= align(rows.weights[index], values)
            sums.append(ops.sum(values))
            counts.append(ops.sum(counted))
        penalties = [ops.sum(ops.cast(each, 'float32')) for each in self.graph.penalties()]
        penalty = functools.reduce(ops.add, penalties) if penalties else ops.zeros((), 'float32')
        return Measured(sums, counts, penalty, row_losses)

    def _forward(self, rows: Rows, scan: Scan, training: bool) -> tuple[list[Tensor], Rows]:
        """Returns the logits and the rows, both with any time axis of windows folded into the batch axis."""
        signature = self.signature
        is_windows = any(
            len(x.shape) == len(leaf.shape) + 2 for x, leaf in zip(rows.inputs, signature.inputs, strict=True)
        )
        leading = keras.ops.shape(rows.valid if is_windows else rows.inputs[0])[: 2 if is_windows else 1]
        masks = [
            neutral_mask(head, leading) if mask is None else mask
            for head, mask in zip(signature.heads, rows.masks, strict=True)
        ]
        if not is_windows:
            return self.graph.logits_of(rows.inputs, masks, training=training), rows
        length = rows.valid.shape[1]

        def fold(x: Tensor, per_step: bool = True) -> Tensor:
            if x is None:
                return None
            return keras.ops.reshape(x, (-1, *x.shape[2:])) if per_step else keras.ops.repeat(x, length, 0)

        if signature.is_recurrent:
            logits = [fold(each) for each in self._unroll(rows.inputs, masks, scan, training)]
        else:
            inputs = [
                fold(x, len(x.shape) > len(s.shape) + 1)
                for x, s in zip(rows.inputs, signature.inputs, strict=True)
            ]
            logits = self.graph.logits_of(inputs, list(map(fold, masks)), training=training)
        weights = [
            weight if weight is None else fold(weight, len(weight.shape) == 2) for weight in rows.weights
        ]
        return logits, Rows(
            [], list(map(fold, rows.targets)), list(map(fold, rows.masks)), weights, fold(rows.valid)
        )

    def _unroll(self, inputs: list[Tensor], masks: list[Tensor], scan: Scan, training: bool) -> list[Tensor]:
        """Repeats a recurrent model's step along windows, and returns `[B, L, ...]` logits."""
        signature = self.signature
        if STATE not in signature.input_structure.paths or STATE not in signature.output_structure.paths:
            raise UsageError(
                "To train on windows, 'state' must be one vector in the input and in the output."
            )
        state_in = signature.input_structure.paths.index(STATE)
        state_out = signature.output_structure.paths.index(STATE)

        def step(state: Tensor, now: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            arguments = [*now[:state_in], state, *now[state_in:]]
            logits = self.graph.logits_of(
                arguments[: len(inputs)], arguments[len(inputs) :], training=training
            )
            return self.graph.activations[state_out].activate(logits[state_out]), logits

        sequences = [*inputs[:state_in], *inputs[state_in + 1 :], *masks]
        return scan(step, keras.ops.cast(inputs[state_in], 'float32'), sequences, len(masks))


def _weighted_sum(factors: list[float], values: Any) -> Any:
    """Leaves out what has the factor 0, which may be NaN."""
    return sum(factor * value for factor, value in zip(factors, values, strict=True) if factor)


def neutral_mask(head: HeadSignature, leading: Sequence[Any]) -> Tensor:
    """Returns a head's neutral mask as a tensor, for batch axes that may be known only at run time."""
    return keras.ops.full((*leading, *head.mask.shape), head.neutral_mask(()).flat[0], head.mask.dtype.name)


def model_arguments(signature: NetworkSignature, feed: Sequence[Tensor]) -> list[Tensor]:
    """Completes the input leaves and the masks that change outputs with neutral 'loss' masks."""
    n_inputs, size = len(signature.inputs), keras.ops.shape(feed[0])[:1]
    given = iter(feed[n_inputs:])
    masks = [
        neutral_mask(head, size) if head.mask_mode == 'loss' else next(given) for head in signature.heads
    ]
    return [*feed[:n_inputs], *masks]
