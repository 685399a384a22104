"""The Keras layers of this library. Importing this module imports Keras."""

import functools
import warnings
from typing import Any

import keras
import numpy as np

from episodic_trainer.core.errors import UsageError, check_choice
from episodic_trainer.core.moments import LARGE_OFFSET, RunningMoments, feature_name, needs_64_bits
from episodic_trainer.core.signatures import MASK_MODES
from episodic_trainer.networks.heads.activations import HeadActivation
from episodic_trainer.networks.heads.feature_head import BuiltHead
from episodic_trainer.networks.keras_private import logits_behind
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.precision import keeping_64_bits

ILLEGAL = -1e9
"""Added to the logits of illegal moves. With -inf, a row without a legal move would give NaN."""

_LARGEST = 1e19  # Its square, a variance, is a float32.

_serializable = keras.saving.register_keras_serializable('episodic_trainer')


class _Float32Layer(keras.layers.Layer):
    """Stays in float32 under mixed precision, where -1e9 would overflow."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{'dtype': 'float32', **kwargs})


@_serializable
class AddMask(_Float32Layer):
    """A Keras layer that applies a head's mask before the head's activation. Call it on `[head, mask]`.

    Args:
        mode: 'loss' leaves the head unchanged. 'legal' adds -1e9 wherever the mask is zero. 'add' adds the
            mask itself.
        **kwargs: The options of `keras.layers.Layer`, such as `name`.
    """

    def __init__(self, mode: str = 'loss', **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mode = check_choice('mode', mode, MASK_MODES)

    def call(self, inputs: list[Tensor]) -> Tensor:
        head, mask = inputs
        if self.mode == 'loss':
            return head
        if self.mode == 'legal':
            return head + keras.ops.where(keras.ops.cast(mask, 'bool'), 0.0, ILLEGAL)
        return head + keras.ops.cast(mask, head.dtype)

    def compute_output_shape(self, input_shape: list[Any]) -> Any:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), 'mode': self.mode}


@_serializable
class Activate(_Float32Layer):
    """A head's last layer. It marks where the logits are, and says which loss goes with them."""

    def __init__(self, head: HeadActivation | dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.head = head if isinstance(head, HeadActivation) else HeadActivation.from_config(head)
        self.owned = self.head.layers if isinstance(self.head, BuiltHead) else None  # So Keras tracks them.

    def call(self, logits: Tensor) -> Tensor:
        return self.head.activate(logits)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), 'head': self.head.get_config()}


@_serializable
class FreshNoise(_Float32Layer):
    """Passes noise on, except in a training step, where it samples new standard normal numbers."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, noise: Tensor, training: bool = False) -> Tensor:
        if not training:
            return noise
        return keras.random.normal(keras.ops.shape(noise), dtype='float32', seed=self.seed_generator)


@_serializable
class Logits(_Float32Layer):
    """Undoes a softmax or sigmoid at the end of a user's model, by the note that Keras's losses use too."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, 'autocast': False})

    def call(self, output: Tensor) -> Tensor:
        return logits_behind(output)

    def compute_output_spec(self, output: Tensor) -> Tensor:
        return keras.KerasTensor(output.shape, output.dtype)


@_serializable
class RunningNormalization(_Float32Layer):
    """Computes `clip((x - mean) / std)`, with a mean and deviation for each index of the last axis.

    The statistics change only through `observe`, and never in a training step. They are float32, so for an
    input with more digits they are those of `x - origin`, which is computed in `origin_dtype`. A feature's
    origin is zero, until rows show it to have a large offset.
    """

    def __init__(self, clip: float, origin_dtype: str | None = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, 'autocast': False})
        self.clip, self.origin_dtype = clip, origin_dtype

    def build(self, input_shape: tuple[int, ...]) -> None:
        statistic = functools.partial(self.add_weight, shape=input_shape[1:][-1:], trainable=False)
        self.mean = statistic(name='mean', initializer='zeros')
        self.scale = statistic(name='scale', initializer='ones')
        self.variance = statistic(name='variance', initializer='zeros')
        self.origin = None
        with keeping_64_bits():
            self.count = statistic(name='count', initializer='zeros', shape=(), dtype='int64')
            if self.origin_dtype:
                self.origin = statistic(
                    name='origin', initializer='zeros', dtype=self.origin_dtype, autocast=False
                )

    def call(self, inputs: Tensor) -> Tensor:
        return self.normalize(inputs, self.mean, self.scale, self.origin)

    def normalize(self, inputs: Tensor, mean: Any, scale: Any, origin: Any) -> Tensor:
        """The computation itself, which also works on a symbolic tensor and constants."""
        if origin is not None:
            with keeping_64_bits():
                inputs = keras.ops.cast(keras.ops.cast(inputs, self.origin_dtype) - origin, 'float32')
        return keras.ops.clip((keras.ops.cast(inputs, 'float32') - mean) * scale, -self.clip, self.clip)

    def observe(self, rows: np.ndarray, label: str) -> None:
        """Counts `rows`, whose name in messages is `label`, into the statistics."""
        moments = RunningMoments(tuple(self.mean.shape))
        moments.count = int(self.count.numpy())
        moments.mean, moments.variance = (each.numpy().astype(float) for each in (self.mean, self.variance))
        rows = np.asarray(rows, self.origin_dtype).reshape(-1, *moments.mean.shape)
        if not rows.size:
            return
        sizes = np.abs(rows).max(axis=0)
        if rows.dtype.kind == 'f' and (huge := ~(sizes < _LARGEST)).any():
            raise UsageError(
                f'{feature_name(label, huge)} reaches {sizes[huge][0]:.3g}, but normalisation in float32 '
                f'takes at most {_LARGEST:.0e}. Scale it, or replace it if it marks a missing value.'
            )
        origin = np.zeros((), rows.dtype)
        if self.origin is not None:
            before = self.origin.numpy()
            origin = np.where((before == 0) & needs_64_bits(rows), rows[0], before)
            if moments.count:
                moments.mean = moments.mean - (origin - before)
            with keeping_64_bits():
                self.origin.assign(origin)
            rows = rows - origin
        moments.update(rows)
        std, size = np.sqrt(moments.variance), np.abs(moments.mean + origin)
        rounding = 1e-6 * np.abs(moments.mean) + 1e-30 + (2e-16 * size if rows.dtype.kind == 'f' else 0)
        varies = std > rounding
        lost = ~varies & (np.ptp(rows, axis=0) > 0) & (size > LARGE_OFFSET)
        if rows.dtype == np.float32 and lost.any():
            warnings.warn(
                f'{feature_name(label, lost)} varies too little around its offset for the precision of '
                'float32, so it counts as constant. Record it as float64, and say so in the signature.',
                stacklevel=3,
            )
        # A constant has no deviation to go by. If it moves later, that counts relative to its size.
        unit = 1 / self.scale.numpy() if self.count.numpy() else np.maximum(size, 1)
        self.scale.assign(1 / np.where(varies, std, unit))
        with keeping_64_bits():
            self.count.assign(moments.count)
        self.mean.assign(moments.mean)
        self.variance.assign(moments.variance)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), 'clip': self.clip, 'origin_dtype': self.origin_dtype}
