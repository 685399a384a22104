"""Which inputs are pictures, and on which side their channels are."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.networks.keras_private import all_layers
from episodic_trainer.networks.lazy_keras import Tensor, keras

PICTURE_SIDE = 32
"""A grid with both sides this long is a picture and not a board: as uint8 it is divided by 255."""

_LAYER_NAME = 'channels_last'
_is_detecting = contextvars.ContextVar('is_detecting', default=True)


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Says whether a shape is plainly (C, H, W), or a stack of frames (N, H, W, C)."""
    if len(shape) not in (3, 4) or not _is_detecting.get():
        return False
    first, height, width, *channels = shape
    is_large = first < PICTURE_SIDE <= min(height, width)
    is_small_square = first <= 4 and 8 <= height == width
    return (is_large or is_small_square) and all(count <= 4 for count in channels)


def is_picture(leaf: TensorSignature, channels_first: bool | None = None) -> bool:
    """Says whether a leaf is a picture, by its size."""
    size = grid_size(leaf.shape, channels_first)
    return size is not None and min(size) >= PICTURE_SIDE


def grid_size(shape: tuple[int, ...], channels_first: bool | None = None) -> tuple[int, ...] | None:
    """Returns a grid's (H, W), and `None` for any other shape. By default the shape says where they are."""
    if _is_first(shape, channels_first):
        return shape[1:3]
    return shape[:2] if len(shape) in (2, 3) else None


def with_channels_last(tensor: Tensor, shape: tuple[int, ...], channels_first: bool | None) -> Tensor:
    """Moves the channels or the frames of an input leaf of this `shape` behind its rows and columns."""
    if not _is_first(shape, channels_first):
        return tensor
    layer = keras.layers.Permute((2, 3, 1, *range(4, len(tensor.shape))))
    layer.name = f'{_LAYER_NAME}_{layer.name}'
    return layer(tensor)


def _is_first(shape: tuple[int, ...], channels_first: bool | None) -> bool:
    return has_channels_first(shape) if channels_first is None else channels_first and len(shape) in (3, 4)


def moves_channels(model: Any) -> bool:
    """Says whether `with_channels_last` has had a part in a model."""
    return any(layer.name.startswith(f'{_LAYER_NAME}_permute') for layer in all_layers(model))


@contextlib.contextmanager
def detecting_channels(is_on: bool) -> Iterator[None]:
    """When off, channels are taken to be last, as they are in networks whose recipe does not say."""
    token = _is_detecting.set(is_on)
    try:
        yield
    finally:
        _is_detecting.reset(token)
