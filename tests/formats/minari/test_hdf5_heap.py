import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.read import read_episodes


def test_a_damaged_heap_of_frames_does_not_hang(copy_sample):
    path = copy_sample('minari_hdf5_image') / 'main_data.hdf5'
    content = bytearray(path.read_bytes())
    start = content.index(b'GCOL') + 16
    content[start : start + 16] = bytes(16)  # An object of no size, which libhdf5 never gets past.
    path.write_bytes(content)
    with pytest.raises(DataError, match='episode_0.*damaged'):
        list(read_episodes(path))
