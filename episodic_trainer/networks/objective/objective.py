"""What training minimises and reports, for one batch. It is written in `keras.ops`, for any back end."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, HeadSignature, NetworkSignature
from episodic_trainer.networks.heads.activations import Softmax
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.graph import Graph
from episodic_trainer.networks.objective.flat_batch import flatten_batch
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
        self,
        signature: NetworkSignature,
        graph: Graph,
        loss: PyTree,
        loss_weights: PyTree,
        metrics: PyTree,
        loss_fn: Any = None,
    ) -> None:
        if loss_fn is not None:
            raise UsageError('loss_fn is not supported.')
        self.own_code: str | None = None
        self.named_weights: dict[str, float] | None = None
        self.needs_whole_batches = False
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
        self.terms_by_head = [self._make_terms(index) for index in range(len(structure))]

    def _make_terms(self, index: int) -> list[Term]:
        head, activation = self.signature.heads[index], self.graph.activations[index]
        terms = [make_loss(self.losses[index], head, activation)]
        terms[0].weight = self.loss_weights[index]
        for metric in self.metrics[index]:
            term = make_metric(metric, head, activation)
            if term.name in [earlier.name for earlier in terms]:  # Two lambdas, for one, have the same name.
                term.name += f'_{len(terms)}'
            terms.append(term)
        return terms

    def terms(self, rows: Rows) -> dict[Term, int]:
        """Returns the terms that apply to `rows`, each with the index of its head."""
        trained = [index for index, target in enumerate(rows.targets) if target is not None]
        return {term: index for index in trained for term in self.terms_by_head[index]}

    def flatten(self, batch: Any) -> Rows:
        """Checks a batch, and takes it apart."""
        return flatten_batch(self.signature, batch)

    def directions(self) -> dict[str, Any]:
        """Returns which way is better for the metrics of which that is known."""
        return {term.key: term.direction for term in pytree.leaves(self.terms_by_head) if term.direction}

    def check(self, rows: Rows, batch_size: int, with_row_losses: bool) -> None:
        """Refuses values that the compiled functions would silently misread."""
        for index, terms in enumerate(self.terms_by_head):
            head, activation = self.signature.heads[index], self.graph.activations[index]
            target, mask = rows.targets[index], rows.masks[index]
            if target is None:
                continue
            if mask is not None:
                for term in terms:
                    term.check_mask(mask.reshape(-1, *head.mask.shape))
            if head.has_labels and (isinstance(activation, Softmax) or terms[0].reads_labels):
                _check_labels(head, target[head.counted(mask, rows.valid, target.shape)])
            elif self.losses[index] is None and activation.limits_targets:
                activation.check_targets(head, target[head.counted(mask, rows.valid, target.shape)])

    def culprit(self, rows: Rows, summary: np.ndarray) -> str:
        """Names what is not finite, from the summary of a step after which the loss or a weight was not."""
        values = dict(zip(self.terms(rows), summary, strict=False))
        trained = [term for term in values if term.name == 'loss']
        diverged = [term for term in trained if not np.isfinite(values[term])]
        heads = ' and '.join(str(term.head) for term in diverged or trained)
        return f'The loss of {heads}' if diverged else f'A weight trained by {heads}'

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
        """Runs the model on a batch of tensors."""
        ops = keras.ops
        batch_size = ops.shape(rows.inputs[0])[0]
        logits, rows = self._forward(rows, scan, training)
        sums, counts, row_losses = [], [], 0.0
        for term, index in self.terms(rows).items():
            values, counted = term(rows.targets[index], logits[index], rows.masks[index], rows.valid)
            if term.name == 'loss':
                by_row = [ops.sum(ops.reshape(x, (batch_size, -1)), 1) for x in (values, counted)]
                row_losses += term.weight * ops.divide_no_nan(*by_row)
                if rows.weights[index] is not None:
                    values *= align(rows.weights[index], values)
            sums.append(ops.sum(values))
            counts.append(ops.sum(counted))
        penalties = [ops.sum(ops.cast(each, 'float32')) for each in self.graph.penalties()]
        return Measured(sums, counts, sum(penalties, ops.zeros((), 'float32')), row_losses)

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
            return self.graph.logits_of([*rows.inputs, *masks], training=training), rows
        length = rows.valid.shape[1]

        def fold(x: Tensor, per_step: bool = True) -> Tensor:
            return keras.ops.reshape(x, (-1, *x.shape[2:])) if per_step else keras.ops.repeat(x, length, 0)

        if signature.is_recurrent:
            logits = [fold(each) for each in self._unroll(rows.inputs, masks, scan, training)]
        else:
            inputs = [
                fold(x, len(x.shape) > len(s.shape) + 1)
                for x, s in zip(rows.inputs, signature.inputs, strict=True)
            ]
            logits = self.graph.logits_of([*inputs, *map(fold, masks)], training=training)
        weights = pytree.tree_map(lambda weight: fold(weight, len(weight.shape) == 2), rows.weights)
        folded = pytree.tree_map(fold, Rows([], rows.targets, rows.masks, [], rows.valid))
        return logits, folded._replace(weights=weights)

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
            logits = self.graph.logits_of([*now[:state_in], state, *now[state_in:]], training=training)
            return self.graph.activations[state_out].activate(logits[state_out]), logits

        sequences = [*inputs[:state_in], *inputs[state_in + 1 :], *masks]
        return scan(step, keras.ops.cast(inputs[state_in], 'float32'), sequences, len(masks))


def weighted_sum(terms: Iterable[Term], values: list[Any]) -> Any:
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
