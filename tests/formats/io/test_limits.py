import gzip
import zlib

import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits


@pytest.mark.parametrize('compress', [zlib.compress, gzip.compress])
def test_decompression_is_bounded(compress):
    packed = compress(b'ab' * 500)
    assert limits.decompress(packed, 'it', limit=1000) == b'ab' * 500
    for data, limit, cause in [
        (packed, 999, 'limit of 999'),
        (packed[:-5], None, 'cut off'),
        (b'xx', None, 'damaged'),
    ]:
        with pytest.raises(DataError, match=cause):
            limits.decompress(data, 'it', limit=limit)


@pytest.mark.parametrize('shape', [(1 << 40,), (1 << 32, 1 << 32), (0, 1 << 60), (-1, -1), (1,) * 99])
def test_impossible_arrays_are_refused(shape):
    assert limits.check_array((0, 3), 4, 'it') == 0
    with pytest.raises(DataError, match='shape'):
        limits.check_array(shape, 4, 'it')
