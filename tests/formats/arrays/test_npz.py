import os
import warnings

import numpy as np
import pytest

from episodic_trainer.core.errors import DataError
from tests.formats.arrays.helpers import EXPECTED, FLAGS, STEPS, plain, save_npz


def test_pickles_are_never_loaded(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    objects = np.array([MakesFolder()] * 5)
    assert plain(save_npz(tmp_path / 'a.npz', **STEPS, **FLAGS, infos=objects)) == EXPECTED
    with pytest.raises(DataError, match='pickled objects'):
        plain(save_npz(tmp_path / 'a.npz', **{**STEPS, 'observations': objects}, **FLAGS))
    assert not (tmp_path / 'ran').exists()


@pytest.mark.parametrize('writer', [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_read_unchanged(tmp_path, writer):
    path, rng = tmp_path / 'a.npz', np.random.default_rng(0)
    writer(path, **STEPS, **FLAGS)
    original = path.read_bytes()
    for trial in range(300):
        content = bytearray(original)
        content[rng.integers(len(content))] = rng.integers(256)
        path.write_bytes(content if trial % 10 else content[: rng.integers(len(content))])
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            try:
                assert plain(path) == EXPECTED
            except DataError as error:
                assert 'a.npz' in str(error)
