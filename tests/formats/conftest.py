import pathlib
import shutil

import numpy as np
import pytest

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode


@pytest.fixture(scope='session')
def samples():
    """The folder of sample datasets."""
    return pathlib.Path(__file__).parent / 'samples'


@pytest.fixture
def copy_sample(samples, tmp_path):
    """Gives a copy of a sample's data folder, which the test may damage."""
    return lambda name: shutil.copytree(samples / name / 'data', tmp_path / name)


@pytest.fixture(scope='session')
def numbered_episode():
    """Makes an episode in which every value tells its episode and step."""

    def make(number, length=3, **fields):
        steps = 100 * number + np.arange(length + 1)
        observations = np.stack([steps, -steps], axis=1).astype(np.float32)
        return Episode.from_arrays(observations, steps[:-1] % 3, steps[:-1] + 0.5, **fields)

    return make


@pytest.fixture(scope='session')
def assert_same_steps():
    """Holds two lists of episodes to the same nesting, dtypes, values and endings."""

    def check(actual, expected):
        assert len(actual) == len(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert ours.truncated == theirs.truncated
            assert ours.has_final_observation == theirs.has_final_observation
            leaves, wanted = (pytree.named_leaves(each.transition_batch) for each in (ours, theirs))
            assert leaves.keys() == wanted.keys()
            for path, leaf in leaves.items():
                np.testing.assert_array_equal(leaf, wanted[path], path, strict=leaf.dtype.kind != 'U')

    return check
