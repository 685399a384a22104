import pathlib

import h5py
import numpy as np

from episodic_trainer.formats.read import read_episodes

STEPS = {
    'observations': [0.0, 1, 2, 10, 11],
    'actions': [5, 6, 7, 8, 9],
    'rewards': [0.5, 1.5, 2.5, 3.5, 4.5],
}
EXPECTED = [([0, 1, 2], [5, 6, 7], [0.5, 1.5, 2.5]), ([10, 11], [8, 9], [3.5, 4.5])]
FLAGS = {'terminals': [0, 0, 1, 0, 0], 'timeouts': [0, 0, 0, 0, 1]}


def save_hdf5(path, **arrays):
    with h5py.File(path, 'w') as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def save_npz(path, **arrays):
    with path.open('wb') as file:
        np.savez_compressed(file, **arrays)
    return path


def plain(path, **options):
    return [
        (e.observations().tolist(), e.transition_batch.action.tolist(), e.transition_batch.reward.tolist())
        for e in read_episodes(path, **options)
    ]


WRITTEN = pathlib.Path(__file__).parent / 'written'
LENGTHS = [3, 2, 4]


def numbers(episode, count, *shape):
    """The values that `written/make.py` gives to the steps of an episode."""
    places = np.arange(np.prod(shape, dtype=int)).reshape(shape) / 16
    return np.add.outer(10 * episode + np.arange(count), places).astype(np.float32)


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
