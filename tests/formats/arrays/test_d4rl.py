import h5py
import numpy as np
import pytest

from episodic_trainer.core.errors import DataError
from tests.formats.arrays.helpers import EXPECTED, FLAGS, STEPS, plain, save_hdf5


def test_old_d4rl_files_need_their_time_limit(tmp_path):
    path = save_hdf5(tmp_path / 'old.hdf5', **STEPS, terminals=[0, 0, 0, 0, 1])
    with pytest.warns(match='max_episode_steps'):
        assert len(plain(path)) == 1
    assert plain(path, max_episode_steps=3) == EXPECTED


@pytest.mark.parametrize('kind', ['link', 'storage', 'virtual'])
def test_nothing_outside_an_hdf5_file_is_read(tmp_path, kind):
    other = save_hdf5(tmp_path / 'other.h5', x=np.arange(5.0))
    path = save_hdf5(tmp_path / 'data.h5', actions=STEPS['actions'], rewards=STEPS['rewards'], **FLAGS)
    with h5py.File(path, 'a') as file:
        if kind == 'link':
            file['observations'] = h5py.ExternalLink(str(other), 'x')
        elif kind == 'storage':
            file.create_dataset('observations', (5,), 'u1', external=[(str(other), 0, 5)])
        else:
            layout = h5py.VirtualLayout((5,), 'f8')
            layout[:] = h5py.VirtualSource(str(other), 'x', (5,))
            file.create_virtual_dataset('observations', layout)
    with pytest.raises(DataError, match='observations.* points to data elsewhere'):
        plain(path)
