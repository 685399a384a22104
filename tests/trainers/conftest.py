import numpy as np
import pytest

import episodic_trainer as et


@pytest.fixture
def numbered():
    """Makes an episode whose observations count up from `start`, and whose rewards are ten times those."""

    def make(start=0, length=4, **fields):
        observations = np.arange(start, start + length + 1.0)[:, None]
        fields = {'solved': True, 'action_space_size': 3} | fields
        return et.Episode.from_arrays(
            observations, np.arange(length) % 3, 10 * observations[:-1, 0], **fields
        )

    return make
