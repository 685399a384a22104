"""What training minimises and reports, for one batch."""

from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.core.protocols import Metrics
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, NetworkSignature
from episodic_trainer.networks.heads.activations import Softmax, check_labels, has_labels
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.models.graph import Graph
from episodic_trainer.networks.objective.flat_batch import Rows
from episodic_trainer.networks.objective.losses import Term, align, make_loss, make_metric
from episodic_trainer.support.imports import tf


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
        self._signature, self.graph = signature, graph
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
        total = sum(
            factor * value for factor, value in zip(self.factors(rows), values, strict=True) if factor
        )
        report = {'loss': float(total + penalty)}
        for (index, term), value in zip(self.terms(rows), values, strict=True):
            path = self._signature.heads[index].path
            report.setdefault(f'{path}/{term.name}' if path else term.name, float(value))
        return report

    def check(self, rows: Rows) -> None:
        """Refuses values that the compiled functions would silently misread."""
        for index, head in enumerate(self._signature.heads):
            target, mask, activation = rows.targets[index], rows.masks[index], self.graph.activations[index]
            if target is None:
                continue
            if mask is not None:
                for term in self._terms[index]:
                    term.check_mask(mask.reshape(-1, *head.mask.shape))
            loss = self.losses[index]
            if has_labels(head) and (isinstance(activation, Softmax) or 'sparse' in f'{loss}'.lower()):
                check_labels(head, target[head.counted(mask, rows.valid, target.shape)])
            elif loss is None and activation.limits_targets:
                activation.check_targets(head, target[head.counted(mask, rows.valid, target.shape)])

    def measure(self, rows: Rows, training: bool) -> Measured:
        """Runs the model on a batch of tensors."""
        batch_size = tf.shape(rows.inputs[0])[0]
        logits, rows = self._forward(rows, training)
        sums, counts, row_losses = [], [], 0.0
        for (index, term), factor in zip(self.terms(rows), self.factors(rows), strict=True):
            values, counted = term(rows.targets[index], logits[index], rows.masks[index], rows.valid)
            if counted is None:
                counted = tf.ones_like(values)
            if term is self._terms[index][0]:
                by_row = [tf.reduce_sum(tf.reshape(x, (batch_size, -1)), 1) for x in (values, counted)]
                row_losses += factor * tf.math.divide_no_nan(*by_row)
                if rows.weights[index] is not None:
                    values *= align(rows.weights[index], values)
            sums.append(tf.reduce_sum(values))
            counts.append(tf.reduce_sum(counted))
        penalties = [tf.reduce_sum(tf.cast(each, tf.float32)) for each in self.graph.logits_model.losses]
        return Measured(sums, counts, tf.add_n(penalties) if penalties else tf.constant(0.0), row_losses)

    def _forward(self, rows: Rows, training: bool) -> tuple[list[Tensor], Rows]:
        """Returns the logits and the rows, both with any time axis of windows folded into the batch axis."""
        signature = self._signature
        is_windows = any(
            len(x.shape) == len(leaf.shape) + 2 for x, leaf in zip(rows.inputs, signature.inputs, strict=True)
        )
        leading = tf.shape(rows.valid if is_windows else rows.inputs[0])[: 2 if is_windows else 1]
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
            return tf.reshape(x, (-1, *x.shape[2:])) if per_step else tf.repeat(x, length, axis=0)

        if signature.is_recurrent:
            logits = [fold(each) for each in self._unroll(rows.inputs, masks, length, training)]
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

    def _unroll(self, inputs: list[Tensor], masks: list[Tensor], length: int, training: bool) -> list[Tensor]:
        """Repeats a recurrent model's step along windows, and returns `[B, L, ...]` logits."""
        signature = self._signature
        if STATE not in signature.input_structure.paths or STATE not in signature.output_structure.paths:
            raise UsageError(
                "To train on windows, 'state' must be one vector in the input and in the output."
            )
        state_in = signature.input_structure.paths.index(STATE)
        state_out = signature.output_structure.paths.index(STATE)

        def step(t: Tensor, state: Tensor, history: list[Any]) -> tuple[Tensor, Tensor, list[Any]]:
            now = [state if index == state_in else tf.gather(x, t, axis=1) for index, x in enumerate(inputs)]
            logits = self.graph.logits_of(
                now, [tf.gather(mask, t, axis=1) for mask in masks], training=training
            )
            following = tf.ensure_shape(
                self.graph.activations[state_out].activate(logits[state_out]), state.shape
            )
            return t + 1, following, [past.write(t, each) for past, each in zip(history, logits, strict=True)]

        start = (
            0,
            tf.cast(inputs[state_in], tf.float32),
            [tf.TensorArray(tf.float32, length) for _ in masks],
        )
        history = tf.while_loop(
            lambda t, *_: t < length, step, start, parallel_iterations=1, maximum_iterations=length
        )[2]
        return [tf.experimental.numpy.swapaxes(past.stack(), 0, 1) for past in history]


def neutral_mask(head: Any, leading: Tensor) -> Tensor:
    """Returns a head's neutral mask as a tensor, for batch axes that may be known only at run time."""
    shape = tf.concat([leading, tf.constant(head.mask.shape, tf.int32)], 0)
    return tf.ensure_shape(
        tf.fill(shape, head.neutral_mask(()).flat[0]), (None,) * leading.shape[0] + head.mask.shape
    )
