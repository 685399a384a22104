"""Losses and metrics under masks: from a head's logits to values and how much each counts."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import HeadSignature, shared_axes
from episodic_trainer.networks.heads.activations import HeadActivation, as_distribution
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.objective.loss_forms import Measure


class Quantity:
    """Something that a network minimises or reports.

    Attributes:
        key: Its name among the network's metrics.
        title: What messages call it.
        is_loss: Whether it is trained on, so that a step in which nothing counts has the value 0.
        weight: Its factor in the total loss.
        direction: Which way it is better, if that is known.
        complaint: If set, it is not reported, and a value above 0 is an error with this message.
    """

    weight = 0.0
    direction: Literal['min', 'max'] | None = None
    complaint: str | None = None

    def __init__(self, key: str, title: str, is_loss: bool) -> None:
        self.key, self.title, self.is_loss = key, title, is_loss


class Term(Quantity):
    """One loss or metric of one head, with a value for each row or each element.

    Attributes:
        name: 'loss', or the metric's name.
        shape: That of one row's values. It is shorter than the target's if elements are coupled.
        reads_labels: Whether it takes the target as an index, whatever the head's activation.
        reduction: As a Keras loss has it.
        summed_rank: How many axes the 'sum' reduction sums over, the batch's included. Others are averaged.
        is_of_batch: Whether it has one value for a whole batch.
    """

    reads_labels = False
    reduction: str | None = None
    summed_rank: int | None = None
    is_of_batch = False

    def __init__(self, name: str, measure: Measure, head: HeadSignature, activation: HeadActivation) -> None:
        super().__init__(f'{head.path}/{name}' if head.path else name, str(head), name == 'loss')
        self.name, self._measure, self.head = name, measure, head
        self._is_foreign = measure != activation.loss
        shape, size = shape_of(name, measure, head, activation), _trial_size(head)
        self.shape = shape[1:]
        if not self.is_of_batch and shape != (size, *head.target.shape[: len(self.shape)]):
            raise UsageError(
                f'The {name} of {head} must give a value for each row or each element, so that masks, '
                f'weights and priorities can apply, but for {size} rows it gave shape {shape}.'
            )

    def __call__(self, target: Tensor, logits: Tensor, mask: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the values times how much each counts, and those counts."""
        ops = keras.ops
        target, logits, counts = self._masked(target, logits, mask, valid)
        if counts is None:
            values = self._measure(target, logits)
            return values, ops.ones_like(values)
        values = self._measure_counted(target, logits, counts)
        counts = (
            ops.broadcast_to(align(counts, values), ops.shape(values))
            if len(values.shape)
            else ops.max(counts)
        )
        return ops.where(counts > 0, counts * values, 0.0), counts

    def _masked(self, target: Tensor, logits: Tensor, mask: Tensor, valid: Tensor) -> tuple[Tensor, ...]:
        ops = keras.ops
        target, counts = counted_target(self.head, target, logits, mask, valid)
        if counts is not None and self._is_foreign:
            matching = counts
            if self.head.target.shape != self.head.output.shape:  # Only the batch axis is surely shared.
                matching = ops.max(counts, tuple(range(1, len(counts.shape))))
            logits = ops.where(align(matching, logits) > 0, logits, ops.stop_gradient(logits))
        return target, logits, counts

    def _measure_counted(self, target: Tensor, logits: Tensor, counts: Tensor) -> Tensor:
        return self._measure(target, logits)

    def reduce(self, values: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Takes what a call gave, and any row weights, to the sum and the count whose ratio is its value."""
        ops = keras.ops
        if weights is not None and not self.is_of_batch:
            values *= align(weights, values)
            if self.reduction == 'mean_with_sample_weight':
                counts *= align(weights, counts)
        total, count = ops.sum(values), ops.sum(counts)
        if self.reduction == 'sum':
            count = ops.sign(count) * math.prod(values.shape[self.summed_rank or len(values.shape) :])
        return total, count

    def guards(self, has_mask: bool) -> list['Term']:
        """Returns terms with a `complaint`, to be measured beside this one."""
        return []

    def check_mask(self, mask: np.ndarray) -> None:
        """Refuses `[rows, ...]` of a 'loss' mask that would weigh coupled elements differently."""
        if self.head.mask_mode == 'loss' and self.shape != self.head.target.shape:
            rows = mask.reshape(len(mask), *self.shape, -1)
            if (rows != rows[..., :1]).any():
                raise UsageError(
                    f"The {self.name} of {self.head} couples a row's elements, so its 'loss' mask must be "
                    'constant within each row. To rule out single elements, such as illegal moves, use '
                    "mask_mode='legal'."
                )

    def _check_is_binary(self, mask: np.ndarray) -> None:
        if self.head.mask_mode == 'loss' and ((mask != 0) & (mask != 1)).any():
            raise UsageError(
                f'The {self.name} of {self.head} is not a mean, so it cannot weigh what it reads, and its '
                'mask must hold only 0 and 1.'
            )


class BatchTerm(Term):
    """A term with one value for the whole batch. Masked rows are taken out before it sees them."""

    is_of_batch = True

    def _measure_counted(self, target: Tensor, logits: Tensor, counts: Tensor) -> Tensor:
        return self._measure(*counted_rows([target, logits], counts))

    def check_mask(self, mask: np.ndarray) -> None:
        super().check_mask(mask)
        self._check_is_binary(mask)


class OverlapTerm(Term):
    """Dice or Tversky, to which an element adds nothing if its target and its output are both 0."""

    def __init__(self, name: str, function: Measure, output_of: Callable[[Tensor], Tensor], *of: Any) -> None:
        def measure(target: Tensor, logits: Tensor) -> Tensor:
            return function(target, output_of(logits))

        self._function, self._output_of = function, output_of
        self.is_of_batch = not shape_of(name, measure, *of)
        super().__init__(name, measure, *of)

    def _measure_counted(self, target: Tensor, logits: Tensor, counts: Tensor) -> Tensor:
        output = self._output_of(logits)
        return self._function(target, keras.ops.where(align(counts, output) > 0, output, 0.0))

    def check_mask(self, mask: np.ndarray) -> None:
        rows = mask.reshape(len(mask), -1)
        self._check_is_binary(rows if self.is_of_batch else rows[(rows != rows[:, :1]).any(1)])


class SeparableTerm(Term):
    """A user's function that gives the mean of its elements, as far as trying it has shown.

    It is the function itself that is measured. Only in a row of which a mask hides a part are the elements
    measured one by one, and only if their mean is the function's value on that very row.
    """

    def __init__(self, name: str, whole: Measure, by_element: Measure, *of: Any) -> None:
        self._whole, self._by_element = whole, by_element
        self._rank = len(shape_of(name, whole, *of))  # With 0, rows of one number are its elements.
        super().__init__(name, whole if self._rank else self._checked_elements, *of)
        self.summed_rank = self._rank or None
        self._guard = _Guard(self)

    def _compare(self, target: Tensor, logits: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
        """Returns the function's values, the elements', where those are needed, and where they are wrong."""
        ops, axes = keras.ops, tuple(range(self._rank, len(target.shape)))
        wholes, elements = self._whole(target, logits), self._by_element(target, logits)
        is_needed = ops.convert_to_tensor(True)
        if self._rank:
            counts = ops.broadcast_to(align(counts, target), ops.shape(target))
            is_needed = ops.max(counts, axes) != ops.min(counts, axes)
        tolerance = 1e-3 * ops.mean(ops.abs(elements), axes) + 1e-6
        is_wrong = is_needed & (ops.abs(wholes - ops.mean(elements, axes)) > tolerance)
        wholes, is_needed, is_wrong = (x[(..., *[None] * len(axes))] for x in (wholes, is_needed, is_wrong))
        return wholes, elements, is_needed, is_wrong

    def _checked_elements(self, target: Tensor, logits: Tensor, counts: Tensor = None) -> Tensor:
        wholes, elements, is_needed, is_wrong = self._compare(target, logits, counts)
        return keras.ops.where(is_needed, keras.ops.where(is_wrong, 0.0, elements), wholes)

    def _measure_counted(self, target: Tensor, logits: Tensor, counts: Tensor) -> Tensor:
        if len(counts.shape) <= self._rank:
            return self._whole(target, logits)
        return self._checked_elements(target, logits, counts)

    def count_wrong(self, target: Tensor, logits: Tensor, mask: Tensor, valid: Tensor) -> Tensor:
        """Returns in how many places the elements were needed, and were not the function's."""
        *_, is_wrong = self._compare(*self._masked(target, logits, mask, valid))
        return keras.ops.sum(keras.ops.cast(is_wrong, 'float32'))

    def guards(self, has_mask: bool) -> list[Term]:
        return [self._guard] if (has_mask and self.head.mask_mode != 'add') or not self._rank else []

    def check_mask(self, mask: np.ndarray) -> None:
        pass  # Its guard does that, on the outputs too.


class _Guard(Term):
    def __init__(self, term: SeparableTerm) -> None:
        Quantity.__init__(self, term.key, term.title, is_loss=False)
        self._term = term
        self.complaint = (
            f'The {term.name} of {term.head} is not the mean of one value for each element, so a mask '
            'cannot hide a part of what it averages over. Let it return a value for each element, or use '
            'a mask that is constant within each row.'
        )

    def __call__(self, target: Tensor, logits: Tensor, mask: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        return self._term.count_wrong(target, logits, mask, valid), keras.ops.ones(())

    def check_mask(self, mask: np.ndarray) -> None:
        pass


def _trial_size(head: HeadSignature) -> int:
    """Returns a number of rows that cannot be mistaken for another axis."""
    return next(size for size in itertools.count(3) if size not in head.target.shape + head.output.shape)


def shape_of(name: str, measure: Measure, head: HeadSignature, activation: HeadActivation) -> tuple[int, ...]:
    """Returns the shape of what a loss or a metric gives for a few rows, and refuses one that fails."""
    operation = keras.Operation()
    operation.call = measure
    shapes = (head.target.shape, activation.logits_shape(head))
    specs = [keras.KerasTensor((_trial_size(head), *shape)) for shape in shapes]
    try:
        return tuple(operation.compute_output_spec(*specs).shape)
    except Exception as error:  # A user's function may raise anything.
        raise misfit(name, head, error) from error


def misfit(name: str, head: HeadSignature, error: Exception) -> UsageError:
    """Returns the error for a loss or a metric that raised `error` on a head's shapes."""
    reason = (str(error).strip() or repr(error)).splitlines()[-1].strip().rstrip('.')
    return UsageError(
        f'The {name} of {head} does not work on the target {head.target.shape} and the output '
        f'{head.output.shape}: {reason}. Choose one that fits them, written with keras.ops.'
    )


def counted_target(
    head: HeadSignature, target: Tensor, logits: Tensor, mask: Tensor, valid: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the target with 0 where it does not count, and how much each part counts, or `None` for 1."""
    ops = keras.ops
    target = ops.cast(target, 'float32')
    counts = None if mask is None or head.mask_mode == 'add' else ops.cast(mask, 'float32')
    if valid is not None:
        valid = ops.cast(valid, 'float32')
        counts = valid if counts is None else counts * align(valid, counts)
    if counts is None:
        return target, None
    if head.mask_mode == 'legal' and head.has_labels and counts.shape[1:] == logits.shape[1:]:
        counts = ops.sum(counts * as_distribution(target, logits), -1)  # An illegal label is left out.
    # Multiplying by zero would let a NaN through, forwards and backwards; selecting does not.
    return ops.where(align(counts, target) > 0, target, 0.0), counts


def counted_rows(tree: Any, counts: Tensor) -> Any:
    """Takes the rows in which anything counts. Their number is known only at run time."""
    ops = keras.ops
    [kept] = ops.nonzero(ops.max(ops.cast(counts, 'float32'), tuple(range(1, len(counts.shape)))))
    return pytree.tree_map(lambda x: ops.take(x, kept, 0), tree)


def align(factor: Tensor, other: Tensor) -> Tensor:
    """Makes `factor` broadcast against `other` from the first axis, taking its maximum where they differ."""
    shared = 1 + shared_axes(factor.shape[1:], other.shape[1:])
    if shared < len(factor.shape):
        factor = keras.ops.max(factor, tuple(range(shared, len(factor.shape))))
    return factor[(..., *[None] * (len(other.shape) - shared))] if shared < len(other.shape) else factor
