"""Decodes PNG and JPEG frames, checking their size first."""

import io
from collections.abc import Sequence

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.support.imports import import_extra

JPEG_MAGIC = b'\xff\xd8\xff'

_START_OF_SCAN = b'\xff\xda'


def decode_image(data: bytes, what: str, like: np.ndarray | None = None) -> np.ndarray:
    """Returns one frame: `[H, W]` if it is grey, else `[H, W, C]`; uint8, or uint16 for a deep PNG.

    `like` is a frame with the same JPEG header, which is then not read: for small ones, half the work.
    """
    pillow = import_extra('PIL.Image', 'formats', 'Decoding images')
    try:
        if like is not None:
            mode = 'L' if like.ndim == 2 else 'RGB'
            return np.asarray(pillow.frombytes(mode, like.shape[1::-1], data, 'jpeg', mode, ''))
        # Naming the formats keeps Pillow's other decoders, one of which runs Ghostscript, out of reach.
        with pillow.open(io.BytesIO(data), formats=('PNG', 'JPEG')) as image:
            limits.check_array((image.height, image.width), 4, what)
            return np.asarray(image.convert('RGB') if image.mode == 'P' else image)
    except DataError:
        raise
    except pillow.UnidentifiedImageError as error:
        raise DataError(f'{what} is neither a PNG nor a JPEG image. The file is probably damaged.') from error
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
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
    header = _jpeg_header(frames[0], first)
    for index, data in enumerate(frames):
        is_alike = header and data.startswith(header)
        frame = decode_image(data, f'{what}, frame {index},', first if is_alike else None)
        if (frame.shape, frame.dtype) != (first.shape, first.dtype):
            raise DataError(
                f'{what}, frame {index}, is {frame.dtype}{list(frame.shape)}, but frame 0 is '
                f'{first.dtype}{list(first.shape)}.'
            )
        stacked[index] = frame
    return stacked.reshape(len(frames), *shape)


def _jpeg_header(data: bytes, frame: np.ndarray) -> bytes:
    """Returns what precedes the pixels of a grey or RGB JPEG, which fixes its size; else nothing."""
    is_plain_jpeg = data.startswith(JPEG_MAGIC) and frame.shape[2:] in ((), (3,))
    return data[: data.rfind(_START_OF_SCAN) + len(_START_OF_SCAN)] if is_plain_jpeg else b''
