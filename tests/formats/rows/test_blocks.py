import numpy as np

from episodic_trainer.formats.rows.blocks import breaks


def test_breaks_are_found_in_any_leaf_and_rounding_counts_only_if_exact():
    observations = {
        'x': np.array([0, np.nan, 2, 3, 4]),
        'cell': np.array([[0, 0], [1, 1], [2, 2], [3, 3], [4, 4]]),
    }
    following = {
        'cell': np.array([[1, 1], [2, 2], [3, 9], [4, 4], [7, 7]]),
        'x': np.array([np.nan, 2 + 1e-9, 3, np.nan, 7]),
    }
    assert breaks(observations, following).tolist() == [False, False, True, True]
    assert breaks(observations, following, exact=True).tolist() == [False, True, True, True]
