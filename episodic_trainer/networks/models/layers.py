"""The Keras layers of this library. Importing this module imports TensorFlow."""

import functools
from typing import Any

import keras
import numpy as np

from episodic_trainer.core.errors import check_choice
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.core.signatures import MASK_MODES
from episodic_trainer.networks.heads.activations import HeadActivation
from episodic_trainer.networks.heads.feature_head import BuiltHead
from episodic_trainer.networks.keras_private import logits_behind
from episodic_trainer.networks.lazy_keras import Tensor

ILLEGAL = -1e9
"""Added to the logits of illegal moves. With -inf, a row without a legal move would give NaN."""

_serializable = keras.saving.register_keras_serializable('episodic_trainer')


class _Float32Layer(keras.layers.Layer):
    """Stays in float32 under mixed precision, where -1e9 would overflow."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{'dtype': 'float32', **kwargs})


@_serializable
class AddMask(_Float32Layer):
    """Joins a head to its mask, before the head's activation. Call it on `[head, mask]`.

    In mode 'loss' the head is unchanged. In 'legal', -1e9 is added wherever the mask is zero. In 'add',
    the mask itself is added.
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

    The statistics change only through `observe`, and never in a training step.
    """

    def __init__(self, clip: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.clip = clip

    def build(self, input_shape: tuple[int, ...]) -> None:
        statistic = functools.partial(self.add_weight, shape=input_shape[1:][-1:], trainable=False)
        self.mean = statistic(name='mean', initializer='zeros')
        self.scale = statistic(name='scale', initializer='ones')
        self.variance = statistic(name='variance', initializer='zeros')
        self.count = statistic(name='count', initializer='zeros', shape=(), dtype='int64')

    def call(self, inputs: Tensor) -> Tensor:
        return self.normalize(inputs, self.mean, self.scale)

    def normalize(self, inputs: Tensor, mean: Any, scale: Any) -> Tensor:
        """The computation itself, which also works on a symbolic tensor and constants."""
        return keras.ops.clip((keras.ops.cast(inputs, 'float32') - mean) * scale, -self.clip, self.clip)

    def observe(self, rows: np.ndarray) -> None:
        """Counts `rows` into the statistics."""
        moments = RunningMoments(tuple(self.mean.shape))
        moments.count = int(self.count.numpy())
        moments.mean, moments.variance = (each.numpy().astype(float) for each in (self.mean, self.variance))
        moments.update(rows)
        std = np.sqrt(moments.variance)
        varies = std > 1e-6 * np.abs(moments.mean) + 1e-30  # A constant feature is only centred.
        self.count.assign(moments.count)
        self.mean.assign(moments.mean)
        self.variance.assign(moments.variance)
        self.scale.assign(1 / np.where(varies, std, 1))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), 'clip': self.clip}
