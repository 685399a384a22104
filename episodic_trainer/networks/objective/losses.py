"""Losses and metrics under masks: from a head's logits to values and how much each counts."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, function_name, suggestion
from episodic_trainer.core.signatures import HeadSignature
from episodic_trainer.networks.heads.activations import (
    HeadActivation,
    Sigmoid,
    Softmax,
    as_distribution,
    has_labels,
)
from episodic_trainer.networks.lazy_keras import Tensor, keras, own_layers
from episodic_trainer.support.imports import tf

_TINY = 1e-30

Measure = Callable[[Tensor, Tensor], Tensor]
"""Maps `(target, logits)` to a value for each element of the target, or for each of its rows."""


class Term:
    """One loss or metric of one head.

    Attributes:
        name: 'loss', or the metric's name.
        shape: That of one row's values. It is shorter than the target's if elements are coupled.
    """

    def __init__(self, name: str, measure: Measure, head: HeadSignature, activation: HeadActivation) -> None:
        self.name, self._measure, self._head = name, measure, head
        self._is_foreign = measure != activation.loss
        specs = [tf.TensorSpec((3, *shape)) for shape in (head.target.shape, activation.logits_shape(head))]
        try:
            values = tf.function(measure, autograph=False).get_concrete_function(*specs).structured_outputs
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

    def __call__(self, target: Tensor, logits: Tensor, mask: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the values times how much each counts, and those counts; `None` if all count fully."""
        target = tf.cast(target, tf.float32)
        counts = None if mask is None or self._head.mask_mode == 'add' else tf.cast(mask, tf.float32)
        if valid is not None:
            valid = tf.cast(valid, tf.float32)
            counts = valid if counts is None else counts * align(valid, counts)
        if counts is None:
            return self._measure(target, logits), None
        if (
            self._head.mask_mode == 'legal'
            and has_labels(self._head)
            and counts.shape[1:] == logits.shape[1:]
        ):
            counts = tf.reduce_sum(
                counts * as_distribution(target, logits), -1
            )  # An illegal label is left out.
        # Multiplying by zero would let a NaN through, forwards and backwards; selecting does not.
        target = tf.where(align(counts, target) > 0, target, 0.0)
        if self._is_foreign:
            matching = counts
            if self._head.target.shape != self._head.output.shape:  # Only the batch axis is surely shared.
                matching = tf.reduce_max(counts, list(range(1, len(counts.shape))))
            logits = tf.where(align(matching, logits) > 0, logits, tf.stop_gradient(logits))
        values = self._measure(target, logits)
        counts = tf.broadcast_to(align(counts, values), tf.shape(values))
        return tf.where(counts > 0, counts * values, 0.0), counts

    def check_mask(self, mask: np.ndarray) -> None:
        """Refuses `[rows, ...]` of a 'loss' mask that would weigh coupled elements differently."""
        if self._head.mask_mode == 'loss' and self.shape != self._head.target.shape:
            rows = mask.reshape(len(mask), *self.shape, -1)
            if (rows != rows[..., :1]).any():
                raise UsageError(
                    f"The {self.name} of {self._head} couples a row's elements, so its 'loss' mask must be "
                    'constant within each row. To rule out single elements, such as illegal moves, use '
                    "mask_mode='legal'."
                )


def align(factor: Tensor, other: Tensor) -> Tensor:
    """Makes `factor` broadcast against `other` from the first axis, taking its maximum where they differ."""
    shared = 1
    while shared < min(len(factor.shape), len(other.shape)) and factor.shape[shared] == other.shape[shared]:
        shared += 1
    if shared < len(factor.shape):
        factor = tf.reduce_max(factor, list(range(shared, len(factor.shape))))
    return factor[(..., *[None] * (len(other.shape) - shared))] if shared < len(other.shape) else factor


def make_loss(loss: Any, head: HeadSignature, activation: HeadActivation) -> Term:
    """Returns the term for `None`, a Keras loss or its name, or a function `(target, output)`."""
    if loss is None:
        return Term('loss', activation.loss, head, activation)
    loss = _look_up(keras.losses, loss, f'The loss of {head}')
    options = getattr(loss, 'keywords', None) or getattr(loss, '__dict__', {})
    if options.get('label_smoothing') and head.mask_mode == 'legal':
        raise UsageError(
            f'Label smoothing would train {head} towards illegal moves. Smooth its target instead.'
        )
    function = loss.call if isinstance(loss, keras.losses.Loss) else loss
    return Term(
        'loss', _as_measure(function, options.get('from_logits', False), head, activation), head, activation
    )


def make_metric(metric: Any, head: HeadSignature, activation: HeadActivation) -> Term:
    """Returns the term for 'accuracy', a Keras metric or its name, or a function `(target, output)`."""
    if metric in ('accuracy', 'acc'):
        return Term(metric, functools.partial(_accuracy, activation), head, activation)
    found = _look_up(keras.metrics, metric, f'A metric of {head}')
    name = metric if isinstance(metric, str) else getattr(found, 'name', None) or function_name(found)
    if isinstance(found, keras.metrics.MeanMetricWrapper):
        found = functools.partial(found._fn, **found._fn_kwargs)
    elif isinstance(found, keras.losses.Loss):
        found = found.call
    elif isinstance(found, keras.metrics.Metric):
        raise UsageError(
            f"The metric '{name}' of {head} is not a mean over rows, so it cannot obey masks. Use one that "
            "is, such as 'mae' or 'accuracy', or a function (target, output)."
        )
    from_logits = getattr(found, 'keywords', {}).get('from_logits', False)
    return Term(name, _as_measure(found, from_logits, head, activation), head, activation)


def _look_up(module: Any, identifier: Any, what: str) -> Any:
    try:
        return module.get(identifier)
    except (ValueError, TypeError) as error:
        hint = suggestion(str(identifier), dir(module))
        raise UsageError(
            f'{what} is {identifier!r}, which is neither a Keras name nor a function.{hint}'
        ) from error


def _accuracy(activation: HeadActivation, target: Tensor, logits: Tensor) -> Tensor:
    output = activation.activate(logits)
    if isinstance(activation, Sigmoid) or len(output.shape) < 2 or output.shape[-1] == 1:
        return tf.cast((output > 0.5) == (target > 0.5), tf.float32)
    target = as_distribution(target, output)
    at_choice = tf.reduce_sum(target * tf.one_hot(tf.argmax(output, -1), output.shape[-1]), -1)
    return tf.cast(at_choice >= tf.reduce_max(target, -1), tf.float32)


def _as_measure(function: Any, from_logits: bool, head: HeadSignature, activation: HeadActivation) -> Measure:
    """Adapts a function of `(target, output)`, undoing any mean that it takes over the last axis."""

    illegal_output = _TINY if isinstance(activation, Softmax | Sigmoid) else None

    def output_of(logits: Tensor) -> Tensor:
        """Gives illegal elements an output that adds no loss, in place of -1e9 or a 0 under a log."""
        output = logits if from_logits else activation.activate(logits)
        if head.mask_mode != 'legal' or from_logits or illegal_output is None:
            return output
        harmless = tf.where(logits < own_layers.ILLEGAL / 2, illegal_output, output)
        if hasattr(output, '_keras_logits'):
            harmless._keras_logits = logits
        return harmless

    def whole(target: Tensor, logits: Tensor) -> Tensor:
        return tf.cast(function(target, output_of(logits)), tf.float32)

    def by_element(target: Tensor, logits: Tensor) -> Tensor:
        if from_logits or isinstance(activation, Sigmoid):  # Keras then finds the logits behind the sigmoid.
            values = whole(target[..., None], logits[..., None])
        else:
            values = tf.cast(function(target[..., None], output_of(logits)[..., None]), tf.float32)
        return values[..., 0] if len(values.shape) > len(target.shape) else values

    if head.mask_mode == 'legal' and illegal_output is None and not _ignores_low_logits(whole, head):
        illegal_output = 0.0
    if head.target.shape != head.output.shape:
        return whole
    if head.target.shape[-1:] in ((), (1,)):
        return by_element
    return by_element if _is_mean_of(whole, by_element, head, activation) else whole


def _ignores_low_logits(measure: Measure, head: HeadSignature) -> bool:
    """Says whether a loss on a linear head reads it as logits, so that -1e9 already means "left out"."""
    logits, target = (
        np.zeros((1, *head.output.shape), np.float32),
        np.zeros((1, *head.target.shape), np.float32),
    )
    logits.flat[-1] = own_layers.ILLEGAL
    target.flat[0] = head.target.shape == head.output.shape
    try:
        return bool(np.abs(measure(tf.constant(target), tf.constant(logits))).max() < 1e4)
    except Exception:  # `Term` says what is wrong with it.
        return True


def _is_mean_of(whole: Measure, by_element: Measure, head: HeadSignature, activation: HeadActivation) -> bool:
    """Tells elementwise losses from coupled ones by trying them, so that users' own need no label."""
    rng = np.random.default_rng(0)
    target, logits = (
        tf.constant(rng.uniform(0.1, 0.9, (5, *shape)), tf.float32)
        for shape in (head.target.shape, activation.logits_shape(head))
    )
    if isinstance(activation, Softmax):
        target /= tf.reduce_sum(target, -1, keepdims=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')  # Cross-entropy warns about rows of one element.
            rows, elements = whole(target, logits).numpy(), by_element(target, logits).numpy()
    except Exception:  # A coupled loss may refuse single elements in any way.
        return False
    means = elements.mean(axis=tuple(range(max(rows.ndim, 1), elements.ndim)))
    return (
        elements.shape == target.shape
        and rows.shape == means.shape
        and rows.any()
        and np.allclose(rows, means, 1e-4)
    )
