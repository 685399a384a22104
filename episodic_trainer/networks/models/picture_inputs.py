"""Moving a picture's channels to where convolutions read them."""

from typing import Any

from episodic_trainer.core.pictures import has_channels_first
from episodic_trainer.networks.keras_private import all_layers
from episodic_trainer.networks.lazy_keras import Tensor, keras

_LAYER_NAME = 'channels_last'


def with_channels_last(tensor: Tensor, shape: tuple[int, ...], channels_first: bool | None) -> Tensor:
    """Moves the channels or the frames of an input leaf of this `shape` behind its rows and columns."""
    if not has_channels_first(shape, channels_first):
        return tensor
    layer = keras.layers.Permute((2, 3, 1, *range(4, len(tensor.shape))))
    layer.name = f'{_LAYER_NAME}_{layer.name}'
    return layer(tensor)


def moves_channels(model: Any) -> bool:
    """Says whether `with_channels_last` has had a part in a model."""
    return any(layer.name.startswith(f'{_LAYER_NAME}_permute') for layer in all_layers(model))
