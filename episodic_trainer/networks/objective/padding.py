"""Keeping the padding of windows out of what layers compute across a batch."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from episodic_trainer.networks import keras_private
from episodic_trainer.networks.lazy_keras import Tensor, keras


def before_padding(valid: Tensor) -> Tensor:
    """Returns which steps of `[B, L]` windows are real: all up to the last valid one, so burn-in too."""
    ops = keras.ops
    return ops.flip(ops.cumsum(ops.flip(ops.cast(valid, 'int32'), 1), 1), 1) > 0


def depends_on_padding(model: Any) -> bool:
    """Says whether `without_padding` changes anything in a model."""
    return any(_is_batch_norm(each) or each.activity_regularizer for each in keras_private.all_layers(model))


@contextlib.contextmanager
def without_padding(model: Any, real: Tensor) -> Iterator[None]:
    """Lets batch normalisation and activity regularisers see only what is `real`, in calls made meanwhile.

    Args:
        model: Whose layers these are, at any depth.
        real: `[B]`, or `[B, L]` for a model with a time axis of its own. `None` changes nothing.
    """
    with contextlib.ExitStack() as stack:
        for layer in [] if real is None else keras_private.all_layers(model):
            if _is_batch_norm(layer):
                stack.enter_context(
                    keras_private.with_moments(layer, functools.partial(_moments, layer, real))
                )
            if regularizer := layer.activity_regularizer:
                stack.callback(setattr, layer, 'activity_regularizer', regularizer)
                if getattr(regularizer, 'func', None) is _penalty:  # An enclosing call's, which gives way.
                    regularizer = regularizer.args[0]
                layer.activity_regularizer = functools.partial(_penalty, regularizer, real)
            is_over_time = len(real.shape) == 2 and isinstance(layer, keras.layers.TimeDistributed)
            if is_over_time and any(map(_is_batch_norm, keras_private.all_layers(layer))):
                warnings.warn(
                    f'Padding enters the statistics of the BatchNormalization inside {layer.name}. Take it '
                    'out of TimeDistributed: it works on sequences as it is.',
                    stacklevel=1,
                )
        yield


def _is_batch_norm(layer: Any) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization)


def _spread(real: Tensor, x: Tensor) -> Tensor:
    """Returns `real` in the shape of `x`; it is all true if `x` does not have those rows or steps."""
    ops = keras.ops
    real = ops.cast(real, 'bool')
    if len(real.shape) == 1 or len(x.shape) < 3 or x.shape[1] != real.shape[1]:
        real = ops.reshape(real, (-1,))  # The model may have folded other axes into the first.
        size, n_real = ops.shape(x)[0], ops.shape(real)[0]
        real = ops.take(real, ops.arange(size) * n_real // size) | (size % n_real != 0)
    return ops.broadcast_to(real[(..., *[None] * (len(x.shape) - len(real.shape)))], ops.shape(x))


def _moments(layer: Any, real: Tensor, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """With nothing real, these are the moving moments, which then stay as they are."""
    ops = keras.ops
    counted = _spread(real, inputs)
    if mask is not None:  # Keras's own, as from a Masking layer.
        counted &= ops.cast(mask, 'bool')[..., None]
    axes = [axis for axis in range(len(inputs.shape)) if axis != layer.axis % len(inputs.shape)]
    count = ops.sum(ops.cast(counted, inputs.dtype), axes)

    def mean_of(x: Tensor, otherwise: Tensor) -> Tensor:
        total = ops.sum(ops.where(counted, x, 0.0), axes)
        return ops.where(count > 0, total / ops.maximum(count, 1.0), ops.cast(otherwise, x.dtype))

    mean = mean_of(inputs, layer.moving_mean)
    deviations = ops.where(counted, inputs - ops.expand_dims(mean, axes), 0.0)
    return mean, mean_of(ops.square(deviations), layer.moving_variance)


def _penalty(regularizer: Any, real: Tensor, output: Tensor) -> Tensor:
    ops = keras.ops
    counted = _spread(real, output)
    penalty = regularizer(ops.where(counted, output, ops.zeros_like(output)))
    real_rows = ops.any(counted, tuple(range(1, len(output.shape))))
    return ops.divide_no_nan(penalty, ops.mean(ops.cast(real_rows, penalty.dtype)))  # Keras divides by all.
