"""What training minimises and reports, for one batch. It is written in `keras.ops`, for any back end."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import HeadSignature, NetworkSignature
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.heads.activations import Softmax
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.graph import Graph, overrides
from episodic_trainer.networks.objective.compute_loss import ComputeLoss, users_model, warn_of_compiled_loss
from episodic_trainer.networks.objective.flat_batch import flatten_batch
from episodic_trainer.networks.objective.forward_pass import (
    ForwardPass,
    Scan,
    fold_rows,
    neutral_mask,
    warn_of_added_losses,
)
from episodic_trainer.networks.objective.loss_fn import LossFn
from episodic_trainer.networks.objective.losses import make_loss, make_metric
from episodic_trainer.networks.objective.stateful_metric import StatefulMetric
from episodic_trainer.networks.objective.terms import BatchTerm, Quantity, Term


class Measured(NamedTuple):
    """The result of one forward pass. Each term's value is its sum over its count."""

    sums: list[Tensor]
    counts: list[Tensor]
    penalty: Tensor  # The model's own regularisation losses.
    row_losses: Tensor  # `[B]`, without the row weights.


class Objective:
    """A network's losses and metrics: those of the heads that have a target, after any of the user's own.

    Attributes:
        own_code: The argument whose code replaces the heads' losses: 'loss_fn', 'model_fn' or `None`.
        named_weights: With a `loss_fn`, its `loss_weights`.
        needs_whole_batches: Whether a batch cannot be measured in pieces.
        gradient_norm: Its mean over the steps of the latest training, if that took any.
    """

    gradient_norm: float | None = None

    def __init__(
        self,
        signature: NetworkSignature,
        graph: Graph,
        loss: PyTree,
        loss_weights: PyTree,
        metrics: PyTree,
        loss_fn: Any = None,
    ) -> None:
        self.signature, self.graph = signature, graph
        structure = signature.output_structure
        self._own: LossFn | ComputeLoss | None = None
        self.own_code: str | None = None
        self.named_weights: dict[str, float] | None = None
        if loss_fn is not None:
            if pytree.leaves(loss):
                raise UsageError("loss_fn takes the place of the heads' losses. Give it or loss=, not both.")
            self._own = LossFn(loss_fn, loss_weights, signature, graph)
            self.own_code, self.named_weights, loss_weights = 'loss_fn', self._own.weights, None
        self.losses = structure.broadcast(loss, 'loss', default=None)
        self.loss_weights = [
            1.0 if weight is None else check_range(structure.label('loss_weights', index), weight)
            for index, weight in enumerate(structure.broadcast(loss_weights, 'loss_weights', default=None))
        ]
        self.metrics = [
            [] if each is None else list(each) if isinstance(each, list | tuple) else [each]
            for each in structure.broadcast(metrics, 'metrics', default=None, lists=True)
        ]
        if loss_fn is None and overrides(model := users_model(graph), 'compute_loss'):
            has_losses = bool(pytree.leaves(loss)) or set(self.loss_weights) != {1}
            self._own, self.own_code = ComputeLoss(model, signature, graph, has_losses), 'model_fn'
        elif loss_fn is None and loss is None:
            warn_of_compiled_loss(graph)
        with keras.device(graph.device):
            by_head = [self._make_terms(index) for index in range(len(structure))]
        self.terms_by_head = [[each for each in terms if isinstance(each, Term)] for terms in by_head]
        self.stateful_by_head = [[x for x in terms if isinstance(x, StatefulMetric)] for terms in by_head]
        self._has_seen_padding = False
        self.needs_whole_batches = self._own is not None or any(
            term.is_of_batch or term.reduction == 'sum' for term in pytree.leaves(self.terms_by_head)
        )

    def _make_terms(self, index: int) -> list[Term | StatefulMetric]:
        head, activation = self.signature.heads[index], self.graph.activations[index]
        terms: list[Term | StatefulMetric] = []
        if self._own is None or self.losses[index] is not None:
            terms.append(self._make_loss(index))
        for metric in self.metrics[index]:
            taken = ['loss', *(term.name for term in terms if not term.is_loss)]
            terms.append(make_metric(metric, head, activation, taken))
        return terms

    def _make_loss(self, index: int) -> Term:
        term = make_loss(self.losses[index], self.signature.heads[index], self.graph.activations[index])
        term.weight = self.loss_weights[index]
        return term

    @property
    def variables(self) -> list[Any]:
        """Those in which the stateful metrics add up."""
        return [each for metric in pytree.leaves(self.stateful_by_head) for each in metric.variables]

    def flatten(self, batch: Any) -> Rows:
        """Checks a batch, and takes it apart."""
        return flatten_batch(self.signature, batch, for_loss_fn=isinstance(self._own, LossFn))

    def terms(self, rows: Rows) -> list[Quantity]:
        """Returns what `measure` gives a sum and a count for, on such rows."""
        return [*(self._own.quantities if self._own else ()), *self._head_terms(rows)]

    def _head_terms(self, rows: Rows) -> dict[Term, int]:
        """Returns the terms that apply to `rows`, each with the index of its head."""
        return {
            each: index
            for index, terms in enumerate(self.terms_by_head)
            if rows.targets[index] is not None
            for term in terms
            if not (term.is_loss and self._own)
            for each in (term, *term.guards(rows.masks[index] is not None))
        }

    def stateful(self, rows: Rows) -> dict[StatefulMetric, int]:
        """Returns the stateful metrics that `measure` updates on such rows, with their heads' indices."""
        by_head = enumerate(self.stateful_by_head)
        return {
            each: index for index, metrics in by_head if rows.targets[index] is not None for each in metrics
        }

    def directions(self) -> dict[str, Literal['min', 'max']]:
        """Returns which way is better for the metrics of which that is known."""
        own = self._own.quantities if self._own else []
        quantities = pytree.leaves([own, self.terms_by_head, self.stateful_by_head])
        named: dict[str, Literal['min', 'max']] = {
            k: 'min' for k, x in (self.named_weights or {}).items() if x
        }
        return named | {each.key: each.direction for each in quantities if each.direction}

    def drops_rows(self, rows: Rows) -> bool:
        """Says whether a step on such rows has shapes that are known only at run time."""
        if isinstance(self._own, ComputeLoss) and pytree.leaves([self._own.counting_masks(rows), rows.valid]):
            return True
        heads = [index for term, index in self._head_terms(rows).items() if isinstance(term, BatchTerm)]
        return any(rows.masks[index] is not None or rows.valid is not None for index in heads)

    def check(self, rows: Rows, batch_size: int, with_row_losses: bool) -> None:
        """Refuses values that the compiled functions would silently misread."""
        if self._own:
            self._own.check(rows, batch_size, with_row_losses)
        if not self._has_seen_padding and rows.valid is not None and not rows.valid.all():
            self._has_seen_padding = True
            warn_of_added_losses(self.signature, self.graph, rows)
        for index, terms in enumerate(self.terms_by_head):
            head, activation = self.signature.heads[index], self.graph.activations[index]
            target, mask = rows.targets[index], rows.masks[index]
            if target is None:
                continue
            mask_rows = None if mask is None else mask.reshape(-1, *head.mask.shape)
            if mask_rows is not None:
                for term in terms:
                    term.check_mask(mask_rows)
            for metric in self.stateful_by_head[index]:
                metric.check(mask_rows, rows.valid)
            if self._own:
                continue
            if terms[0].is_of_batch and terms[0].weight:
                _check_needs_no_rows(head, rows.weights[index], with_row_losses)
            if head.has_labels and (isinstance(activation, Softmax) or terms[0].reads_labels):
                _check_labels(head, target[head.counted(mask, rows.valid, target.shape)])
            elif self.losses[index] is None and activation.limits_targets:
                activation.check_targets(head, target[head.counted(mask, rows.valid, target.shape)])

    def culprit(self, rows: Rows, summary: np.ndarray) -> str:
        """Names what is not finite, from the summary of a step after which the loss or a weight was not."""
        values = dict(zip(self.terms(rows), summary, strict=False))
        trained = [term for term in values if term.is_loss]
        diverged = [term for term in trained if not np.isfinite(values[term])]
        titles = ' and '.join(term.title for term in diverged or trained)
        return f'The loss of {titles}' if diverged else f'A weight trained by {titles}'

    def training_loss(self, rows: Rows, scan: Scan) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the loss to minimise on a batch of tensors, a summary of it, and each row's loss.

        The summary holds each term's value, then the penalty, then for each term 1 if anything counted.
        """
        ops = keras.ops
        sums, counts, penalty, row_losses = self.measure(rows, scan, training=True)
        values = list(map(ops.divide_no_nan, sums, counts))
        loss = penalty + weighted_sum(self.terms(rows), values)
        return loss, ops.stack([*values, penalty, *map(ops.sign, counts)]), row_losses

    def measure(self, rows: Rows, scan: Scan, training: bool) -> Measured:
        """Runs the model on a batch of tensors, and adds the batch to the stateful metrics."""
        ops = keras.ops
        batch_size = ops.shape(rows.inputs[0])[0]
        keras_private.take_added_losses(self.graph.model)  # Those of earlier calls.
        forward = ForwardPass(self.signature, self.graph, scan, training)
        terms, stateful = self._head_terms(rows), self.stateful(rows)
        sums: list[Tensor] = []
        counts: list[Tensor] = []
        row_losses, logits = 0.0, []
        if isinstance(self._own, LossFn):
            if terms or stateful:  # These calls of the model are not the user's, so they must change nothing.
                logits = forward.in_mode(False).logits(rows.inputs, rows.masks, rows.valid)
            sums, counts, row_losses = self._own.measure(rows, forward)
        else:
            logits = forward.logits(rows.inputs, rows.masks, rows.valid)
        if isinstance(self._own, ComputeLoss):
            sums, counts = [self._own.measure(rows, logits, self._heads_loss, training)], [ops.ones(())]
        rows = fold_rows(self.signature, rows)
        for term, index in terms.items():
            values, counted = term(rows.targets[index], logits[index], rows.masks[index], rows.valid)
            if term.is_loss and not term.is_of_batch:
                by_row = [ops.sum(ops.reshape(x, (batch_size, -1)), 1) for x in (values, counted)]
                row_losses += term.weight * ops.divide_no_nan(*by_row)
            total, count = term.reduce(values, counted, rows.weights[index] if term.is_loss else None)
            sums.append(total)
            counts.append(count)
        for metric, index in stateful.items():
            metric.update(rows.targets[index], logits[index], rows.masks[index], rows.valid, training)
        # As in Keras, it is up to `compute_loss` to add the penalties.
        added = [] if isinstance(self._own, ComputeLoss) else self.graph.penalties()
        penalties = [ops.sum(ops.cast(each, 'float32')) for each in added]
        return Measured(sums, counts, sum(penalties, ops.zeros((), 'float32')), row_losses)

    def _heads_loss(self, rows: Rows, logits: list[Tensor]) -> Tensor:
        """What the heads would have been trained on, without a `compute_loss`."""
        total = keras.ops.zeros(())
        for index, target in enumerate(rows.targets):
            if target is not None and self.loss_weights[index]:
                term = self._make_loss(index) if self.losses[index] is None else self.terms_by_head[index][0]
                values, counted = term(target, logits[index], rows.masks[index], None)
                total += term.weight * keras.ops.divide_no_nan(
                    *term.reduce(values, counted, rows.weights[index])
                )
        return total


def _check_needs_no_rows(head: HeadSignature, weights: np.ndarray | None, with_row_losses: bool) -> None:
    if with_row_losses or (weights is not None and (weights != 1).any()):
        raise UsageError(
            f'The loss of {head} is one number for the whole batch, so '
            f'{"it gives no priorities" if with_row_losses else "rows cannot have weights"}. Use a loss with '
            'a value for each row, such as Dice(axis=...) or a mean over the last axis alone.'
        )


def weighted_sum(terms: Iterable[Quantity], values: list[Any]) -> Any:
    """Leaves out what has the weight 0, which may be NaN."""
    return sum(term.weight * value for term, value in zip(terms, values, strict=True) if term.weight)


def _check_labels(head: HeadSignature, labels: np.ndarray) -> None:
    """Refuses labels that index nothing, which XLA would pass over in silence."""
    wrong = ~np.isin(labels, np.arange(head.output.shape[-1]))
    if wrong.any():
        raise UsageError(
            f'A label of {head} is {labels[wrong][0]}, but labels are whole numbers from 0 to '
            f'{head.output.shape[-1] - 1}. Mask missing labels out.'
        )


def model_arguments(signature: NetworkSignature, feed: Sequence[Tensor]) -> list[Tensor]:
    """Completes the input leaves and the masks that change outputs with neutral 'loss' masks."""
    n_inputs, size = len(signature.inputs), keras.ops.shape(feed[0])[:1]
    given = iter(feed[n_inputs:])
    masks = [
        neutral_mask(head, size) if head.mask_mode == 'loss' else next(given) for head in signature.heads
    ]
    return [*feed[:n_inputs], *masks]
