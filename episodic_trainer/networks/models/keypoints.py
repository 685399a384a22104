"""Reading a picture as the places of a few things in it."""

import dataclasses
from collections.abc import Callable

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import check_count, check_range
from episodic_trainer.networks.lazy_keras import Tensor, keras, picture_layers

_LONGEST_SIDE = 128  # Of what the convolutions see.
_LONGEST_MAP = 16


@configurable
@dataclasses.dataclass(frozen=True)
class Keypoints:
    """A `picture_encoder` for `convnet`: convolutions, and then the position at which each filter peaks.

    What it learns about an object in one place holds everywhere, so a hundred demonstrations are often
    enough.

    Attributes:
        n_keypoints: How many positions it finds in each picture.
        shift: In training, pictures are shifted at random by up to this fraction of their shorter side, from
            0 to 0.5.
        backbone: In place of the convolutions, a function from pictures `[B, H, W, C]`, with values from 0 to
            1, to feature maps: `pretrained_resnet`, or your own.
    """

    n_keypoints: int = 16
    shift: float = 0.08
    backbone: Callable[[Tensor], Tensor] | None = None

    def __call__(self, pictures: Tensor, n_layers: int, convolve: Callable[..., Tensor]) -> Tensor:
        """Returns a feature vector for each picture. `convnet` calls this while it builds the model.

        Args:
            pictures: A symbolic `[B, H, W, C]` tensor: uint8, or floats from 0 to 1.
            n_layers: The number of convolutions after the pictures have been shrunk.
            convolve: A function `(planes, stride=1)` that adds one of the `convnet`'s convolutions.
        """
        layers, unit = keras.layers, 255.0 if pictures.dtype == 'uint8' else 1.0
        if pixels := round(check_range('shift', self.shift, 0, 0.5) * min(pictures.shape[1:3])):
            pictures = picture_layers.RandomShift(pixels)(pictures)
        if self.backbone is not None:
            # The minimum changes no value, and is there for the same reason as in `Standardized`.
            colours = layers.Rescaling(1 / unit)(keras.ops.cast(pictures, 'float32'))
            return self._places(self.backbone(keras.ops.minimum(colours, 1e30)))
        if (factor := -(-max(pictures.shape[1:3]) // _LONGEST_SIDE)) > 1:
            pictures = layers.AveragePooling2D(factor, padding='same')(keras.ops.cast(pictures, 'float32'))
        planes, colour = picture_layers.Contrast(unit)(pictures)
        stride = 4 if max(planes.shape[1:3]) > 3 * _LONGEST_MAP else 2
        planes = layers.Conv2D(32, stride + 2, stride, 'same', activation='relu')(planes)
        while max(planes.shape[1:3]) > _LONGEST_MAP:
            planes = convolve(planes, stride=2)
        for _ in range(n_layers):
            planes = convolve(planes)
        return layers.Concatenate()([self._places(planes), colour])

    def _places(self, planes: Tensor) -> Tensor:
        scores = keras.layers.Conv2D(check_count('n_keypoints', self.n_keypoints), 1)(planes)
        return picture_layers.SpatialSoftmax()(scores)
