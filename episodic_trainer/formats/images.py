"""Decodes PNG and JPEG frames, checking their size first."""

import io
from collections.abc import Sequence

import numpy as np

from episodic_trainer.data.errors import DataError
from episodic_trainer.data.imports import import_extra
from episodic_trainer.formats import limits


def decode_image(data: bytes, what: str) -> np.ndarray:
    """Returns one frame: `[H, W]` if it is grey, else `[H, W, C]`; uint8, or uint16 for a deep PNG."""
    pillow = import_extra('PIL.Image', 'formats', 'Decoding images')
    try:
        # Naming the formats keeps Pillow's other decoders, one of which runs Ghostscript, out of reach.
        with pillow.open(io.BytesIO(data), formats=('PNG', 'JPEG')) as image:
            limits.check_array((image.height, image.width), 4, what)
            return np.asarray(image.convert('RGB') if image.mode == 'P' else image)
    except pillow.UnidentifiedImageError as error:
        raise DataError(f'{what} is neither a PNG nor a JPEG image. The file is probably damaged.') from error
    except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
        raise DataError(f'{what} is a damaged image ({error}).') from error


def decode_images(frames: Sequence[bytes], what: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns `[T, *shape]`, the decoded frames stacked.

    Args:
        frames: T encoded images of one size, T > 0.
        what: Their name in messages.
        shape: The shape that the file declares for one frame; by default, that of the first.
    """
    first = decode_image(frames[0], f'{what}, frame 0,')
    shape = first.shape if shape is None else tuple(shape)
    if shape not in (first.shape, (*first.shape, 1)):
        raise DataError(f'{what} holds images of shape {first.shape}, but the file declares {shape}.')
    limits.check_array((len(frames), *shape), first.itemsize, what)
    stacked = np.empty((len(frames), *first.shape), first.dtype)
    for index, data in enumerate(frames):
        frame = decode_image(data, f'{what}, frame {index},') if index else first
        if (frame.shape, frame.dtype) != (first.shape, first.dtype):
            raise DataError(
                f'{what}, frame {index}, is {frame.dtype}{list(frame.shape)}, but frame 0 is '
                f'{first.dtype}{list(first.shape)}.'
            )
        stacked[index] = frame
    return stacked.reshape(len(frames), *shape)
