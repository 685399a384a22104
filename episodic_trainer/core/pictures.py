"""Which arrays are pictures, on which side their channels are, and how they are made smaller."""

import contextlib
import contextvars
from collections.abc import Iterator

import numpy as np

PICTURE_SIDE = 32
"""A grid with both sides this long is a picture and not a board: as uint8 it is divided by 255."""

_is_detecting = contextvars.ContextVar('is_detecting', default=True)


def has_channels_first(shape: tuple[int, ...], stated: bool | None = None) -> bool:
    """Says whether a shape is (C, H, W), or a stack of frames (N, H, W, C): as `stated`, or else plainly."""
    if len(shape) not in (3, 4):
        return False
    if stated is not None or not _is_detecting.get():
        return bool(stated)
    first, height, width, *channels = shape
    is_large = first < PICTURE_SIDE <= min(height, width)
    is_small_square = first <= 4 and 8 <= height == width
    return (is_large or is_small_square) and all(count <= 4 for count in channels)


def grid_size(shape: tuple[int, ...], channels_first: bool | None = None) -> tuple[int, ...] | None:
    """Returns a grid's (H, W), and `None` for any other shape. By default the shape says where they are."""
    if has_channels_first(shape, channels_first):
        return shape[1:3]
    return shape[:2] if len(shape) in (2, 3) else None


def is_picture(shape: tuple[int, ...], channels_first: bool | None = None) -> bool:
    """Says whether one step's array is a picture, by its size."""
    size = grid_size(shape, channels_first)
    return size is not None and min(size) >= PICTURE_SIDE


@contextlib.contextmanager
def detecting_channels(is_on: bool) -> Iterator[None]:
    """When off, channels are taken to be last, as they are in networks whose recipe does not say."""
    token = _is_detecting.set(is_on)
    try:
        yield
    finally:
        _is_detecting.reset(token)


def as_planes(pictures: np.ndarray) -> np.ndarray:
    """Returns T pictures of any layout as `[T, H, W, C]`."""
    if has_channels_first(pictures.shape[1:]):
        pictures = np.moveaxis(pictures, 1, 3)
    return pictures.reshape(*pictures.shape[:3], -1)


def shrink(pictures: np.ndarray, side: int) -> np.ndarray:
    """Averages square blocks of `[T, H, W, C]`, the smallest that bring both sides to `side` or less.

    Rows and columns that fill no block are cut off. The shorter side stays long enough for a picture.
    """
    size = pictures.shape[1:3]
    factor = min(-(-max(size) // side), min(size) // PICTURE_SIDE)
    if factor < 2:
        return pictures
    height, width = (each // factor * factor for each in size)
    small = np.empty((len(pictures), height // factor, width // factor, pictures.shape[3]), pictures.dtype)
    for picture, result in zip(pictures, small, strict=True):  # One at a time stays in the cache.
        rows = picture[:height, :width].reshape(-1, factor, width, picture.shape[2]).sum(1, np.float32)
        mean = sum(rows[:, offset::factor] for offset in range(factor)) / factor**2
        result[:] = mean if small.dtype.kind == 'f' else np.rint(mean)
    return small
