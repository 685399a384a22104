import io

import numpy as np
import pytest
from PIL import Image

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import images, limits


def encoded(array, format='PNG'):
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, format)
    return buffer.getvalue()


def test_frames_decode_in_order_and_take_the_declared_shape():
    frames = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    decoded = images.decode_images([encoded(frame) for frame in frames], 'it', (3, 4, 1))
    np.testing.assert_array_equal(decoded, frames[..., None], strict=True)


@pytest.mark.parametrize('shape', [(9, 20), (9, 20, 3)])
def test_jpeg_frames_decode_as_pillow_opens_them(shape):
    frames = [
        encoded(frame, 'JPEG')
        for frame in np.random.default_rng(0).integers(256, size=(3, *shape), dtype='u1')
    ]
    expected = np.stack([Image.open(io.BytesIO(frame)) for frame in frames])
    np.testing.assert_array_equal(images.decode_images(frames, 'it'), expected, strict=True)
    for second in (frames[1][:-40], encoded(np.zeros((99, *shape[1:]), np.uint8), 'JPEG')):
        with pytest.raises(DataError, match='frame 1'):
            images.decode_images([frames[0], second], 'it')


def test_wrong_frames_are_refused(monkeypatch):
    frame = np.arange(12, dtype=np.uint8).reshape(3, 4)
    for second, cause in [
        (encoded(frame.T), r'uint8\[4, 3\]'),
        (encoded(frame, 'BMP'), 'neither'),
        (encoded(frame)[:45], 'damaged'),
    ]:
        with pytest.raises(DataError, match=f'frame 1.*{cause}'):
            images.decode_images([encoded(frame), second], 'it')
    monkeypatch.setattr(limits, 'MAX_DECOMPRESSED_BYTES', 10)
    with pytest.raises(DataError, match='limit'):
        images.decode_image(encoded(frame), 'it')
