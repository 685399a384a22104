"""Losses and metrics under masks: from a head's logits to values and how much each counts."""

import functools
from typing import Any, Literal

import numpy as np

from episodic_trainer.core.errors import UsageError, function_name
from episodic_trainer.core.signatures import HeadSignature, shared_axes
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.heads.activations import HeadActivation, Sigmoid, Softmax, as_distribution
from episodic_trainer.networks.lazy_keras import Tensor, keras, look_up, own_layers
from episodic_trainer.networks.objective.loss_forms import Measure, declared_form, guessed_form, options_of

_TINY = 1e-30


class Term:
    """One loss or metric of one head.

    Attributes:
        name: 'loss', or the metric's name.
        weight: Its factor in the total loss.
        shape: That of one row's values. It is shorter than the target's if elements are coupled.
        reads_labels: Whether it takes the target as an index, whatever the head's activation.
        direction: Which way a metric is better, where Keras says.
    """

    weight = 0.0
    reads_labels = False
    direction: Literal['min', 'max'] | None = None

    def __init__(self, name: str, measure: Measure, head: HeadSignature, activation: HeadActivation) -> None:
        self.name, self._measure, self.head = name, measure, head
        self._is_foreign = measure != activation.loss
        operation = keras.Operation()
        operation.call = measure
        specs = [
            keras.KerasTensor((3, *shape)) for shape in (head.target.shape, activation.logits_shape(head))
        ]
        try:
            values = operation.compute_output_spec(*specs)
        except Exception as error:  # A user's function may raise anything.
            reason = str(error).strip().splitlines()[-1].strip()
            raise UsageError(
                f'The {name} of {head} does not work on the target {head.target.shape} and the output '
                f'{head.output.shape}: {reason}. Choose a {name} that fits them.'
            ) from error
        self.shape = tuple(values.shape[1:])
        if values.shape[:1] != (3,) or self.shape != head.target.shape[: len(self.shape)]:
            raise UsageError(
                f'The {name} of {head} must give a value for each row or each element, so that masks, '
                f'weights and priorities can apply, but for 3 rows it gave shape {values.shape}. Do not '
                'average over the batch.'
            )

    @property
    def key(self) -> str:
        """Its name among a network's metrics."""
        return f'{self.head.path}/{self.name}' if self.head.path else self.name

    def __call__(self, target: Tensor, logits: Tensor, mask: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the values times how much each counts, and those counts."""
        ops = keras.ops
        target = ops.cast(target, 'float32')
        counts = None if mask is None or self.head.mask_mode == 'add' else ops.cast(mask, 'float32')
        if valid is not None:
            valid = ops.cast(valid, 'float32')
            counts = valid if counts is None else counts * align(valid, counts)
        if counts is None:
            values = self._measure(target, logits)
            return values, ops.ones_like(values)
        is_label_masked = self.head.mask_mode == 'legal' and self.head.has_labels
        if is_label_masked and counts.shape[1:] == logits.shape[1:]:
            counts = ops.sum(counts * as_distribution(target, logits), -1)  # An illegal label is left out.
        # Multiplying by zero would let a NaN through, forwards and backwards; selecting does not.
        target = ops.where(align(counts, target) > 0, target, 0.0)
        if self._is_foreign:
            matching = counts
            if self.head.target.shape != self.head.output.shape:  # Only the batch axis is surely shared.
                matching = ops.max(counts, tuple(range(1, len(counts.shape))))
            logits = ops.where(align(matching, logits) > 0, logits, ops.stop_gradient(logits))
        values = self._measure(target, logits)
        counts = ops.broadcast_to(align(counts, values), ops.shape(values))
        return ops.where(counts > 0, counts * values, 0.0), counts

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


def align(factor: Tensor, other: Tensor) -> Tensor:
    """Makes `factor` broadcast against `other` from the first axis, taking its maximum where they differ."""
    shared = 1 + shared_axes(factor.shape[1:], other.shape[1:])
    if shared < len(factor.shape):
        factor = keras.ops.max(factor, tuple(range(shared, len(factor.shape))))
    return factor[(..., *[None] * (len(other.shape) - shared))] if shared < len(other.shape) else factor


def make_loss(loss: Any, head: HeadSignature, activation: HeadActivation) -> Term:
    """Returns the term for `None`, a Keras loss or its name, or a function `(target, output)`."""
    if loss is None:
        return Term('loss', activation.loss, head, activation)
    loss = look_up(keras.losses, loss, f'The loss of {head}', 'a Keras name or a function')
    if options_of(loss).get('label_smoothing') and head.mask_mode == 'legal':
        raise UsageError(
            f'Label smoothing would train {head} towards illegal moves. Smooth its target instead.'
        )
    return _term_of('loss', loss, head, activation)


def make_metric(metric: Any, head: HeadSignature, activation: HeadActivation) -> Term:
    """Returns the term for 'accuracy', a Keras metric or its name, or a function `(target, output)`."""
    if metric in ('accuracy', 'acc'):
        term = Term(metric, functools.partial(_accuracy, activation), head, activation)
        term.direction = 'max'
        return term
    found = look_up(keras.metrics, metric, f'A metric of {head}', 'a Keras name or a function')
    name = metric if isinstance(metric, str) else getattr(found, 'name', None) or function_name(found)
    direction = keras_private.metric_direction(found)
    if isinstance(found, keras.metrics.MeanMetricWrapper):
        found = keras_private.metric_function(found)
    elif isinstance(found, keras.metrics.Metric):
        raise UsageError(
            f"The metric '{name}' of {head} is not a mean over rows, so it cannot obey masks. Use one that "
            "is, such as 'mae' or 'accuracy', or a function (target, output)."
        )
    term = _term_of(name, found, head, activation)
    is_loss = isinstance(found, keras.losses.Loss) or declared_form(found) is not None
    term.direction = direction or ('min' if is_loss else None)
    return term


def _accuracy(activation: HeadActivation, target: Tensor, logits: Tensor) -> Tensor:
    ops = keras.ops
    output = activation.activate(logits)
    if isinstance(activation, Sigmoid) or len(output.shape) < 2 or output.shape[-1] == 1:
        return ops.cast((output > 0.5) == (target > 0.5), 'float32')
    target = as_distribution(target, output)
    at_choice = ops.sum(target * ops.one_hot(ops.argmax(output, -1), output.shape[-1]), -1)
    return ops.cast(at_choice >= ops.max(target, -1), 'float32')


def _term_of(name: str, loss: Any, head: HeadSignature, activation: HeadActivation) -> Term:
    """Adapts a function of `(target, output)` to logits, undoing any mean over the last axis."""
    ops = keras.ops
    function = loss.call if isinstance(loss, keras.losses.Loss) else loss
    from_logits = options_of(loss).get('from_logits', False)
    illegal_output = _TINY if isinstance(activation, Softmax | Sigmoid) else None

    def output_of(logits: Tensor) -> Tensor:
        """Gives illegal elements an output that adds no loss, in place of -1e9 or a 0 under a log."""
        output = logits if from_logits else activation.activate(logits)
        if head.mask_mode != 'legal' or from_logits or illegal_output is None:
            return output
        harmless = ops.where(logits < own_layers.ILLEGAL / 2, illegal_output, output)
        if keras_private.logits_behind(output) is not None:
            keras_private.note_logits(harmless, logits)
        return harmless

    def whole(target: Tensor, logits: Tensor) -> Tensor:
        return ops.cast(function(target, output_of(logits)), 'float32')

    def by_element(target: Tensor, logits: Tensor) -> Tensor:
        if from_logits or isinstance(activation, Sigmoid):  # Keras then finds the logits behind the sigmoid.
            values = whole(target[..., None], logits[..., None])
        else:
            values = ops.cast(function(target[..., None], output_of(logits)[..., None]), 'float32')
        return values[..., 0] if len(values.shape) > len(target.shape) else values

    form = declared_form(loss) or guessed_form(whole, by_element, head, activation)
    if illegal_output is None and not form.reads_scores:
        illegal_output = 0.0
    has_one_element = head.target.shape[-1:] in ((), (1,))
    is_elementwise = head.target.shape == head.output.shape and (form.is_elementwise or has_one_element)
    term = Term(name, by_element if is_elementwise else whole, head, activation)
    term.reads_labels = form.reads_labels
    return term
