"""The Keras layers that read pictures. Importing this module imports Keras."""

from typing import Any

import keras
import numpy as np
from keras import ops

from episodic_trainer.networks.lazy_keras import Tensor

_SHARPNESS = 8.0  # With less, every place begins in the middle, and is slow to leave it.

_serializable = keras.saving.register_keras_serializable('episodic_trainer')


@_serializable
class RandomShift(keras.layers.Layer):
    """In a training step, moves a batch of pictures by up to `pixels` along each axis, repeating the edge."""

    def __init__(self, pixels: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, 'autocast': False})
        self.pixels, self.seed_generator = pixels, keras.random.SeedGenerator()

    def call(self, pictures: Tensor, training: bool = False) -> Tensor:
        if not training:
            return pictures
        # A shift for each picture would take as long as the convolutions do.
        offsets = keras.random.randint((2,), -self.pixels, self.pixels + 1, seed=self.seed_generator)
        for axis, size in enumerate(pictures.shape[1:3]):
            places = ops.clip(ops.arange(size, dtype='int32') + offsets[axis], 0, size - 1)
            pictures = ops.take(pictures, places, axis + 1)
        return pictures

    def compute_output_spec(self, pictures: Tensor, training: bool = False) -> Tensor:
        return keras.KerasTensor(pictures.shape, pictures.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), 'pixels': self.pixels}


@_serializable
class Contrast(keras.layers.Layer):
    """Returns each picture less its mean colour, in units of its deviation; and that colour.

    So small things stand out of a plain ground from the first step on, and the lighting matters little.

    Args:
        unit: The pictures' range of values, such as 255.
    """

    def __init__(self, unit: float, **kwargs: Any) -> None:
        super().__init__(**{'dtype': 'float32', **kwargs})  # The squares of bytes overflow 16 bits.
        self.unit = unit

    def call(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        height, width, n_channels = pictures.shape[1:]
        # Arithmetic along a short last axis is slow, so this works on whole rows.
        rows = ops.reshape(ops.cast(pictures, 'float32'), (-1, height, width * n_channels))
        colour = ops.mean(ops.reshape(ops.mean(rows, 1), (-1, width, n_channels)), 1)
        centred = rows - ops.tile(colour, (1, width))[:, None]
        scale = ops.rsqrt(ops.mean(ops.square(centred), (1, 2), keepdims=True) + (0.05 * self.unit) ** 2)
        return ops.reshape(centred * scale, (-1, height, width, n_channels)), colour / self.unit

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), 'unit': self.unit}


@_serializable
class SpatialSoftmax(keras.layers.Layer):
    """Returns where each channel peaks, as a row and a column around 0, and how high."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{'dtype': 'float32', **kwargs})  # In 16 bits a place would be too coarse.

    def call(self, planes: Tensor) -> Tensor:
        height, width, n_channels = planes.shape[1:]
        axes = np.meshgrid(
            *(np.linspace(-3, 3, size, dtype='float32') for size in (height, width)), indexing='ij'
        )
        scores = ops.transpose(ops.reshape(planes, (-1, height * width, n_channels)), (0, 2, 1))
        shares = ops.softmax(_SHARPNESS * scores)
        places = ops.matmul(shares, np.stack(axes, -1).reshape(-1, 2))
        peaks = ops.tanh(ops.sum(shares * scores, -1) / 2)
        return ops.concatenate([ops.reshape(places, (-1, 2 * n_channels)), peaks], -1)
