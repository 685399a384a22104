"""How rare an observation is among others, in any space and on any scale."""

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.pytree import PyTree

_MAX_FEATURES = 256  # Of each leaf.
_N_AXES = 4
_ROWS_PER_CELL = 12
_N_BUCKETS = 65521


def rarity(observations: PyTree, seed: int) -> np.ndarray:
    """Returns `[N]`: 1 ÷ the number of these observations that share each one's cell in a random grid.

    The grid is the finest whose cells hold a dozen rows on average. So a few discrete states each have
    their own, and over many seeds the result for continuous ones follows their density.
    """
    rng = np.random.default_rng(seed)
    points: np.ndarray = np.zeros((_N_AXES, 1))
    n_features = 0
    for leaf in pytree.leaves(observations):
        rows = leaf.reshape(len(leaf), -1)
        features = rows.T[rng.permutation(rows.shape[1])[:_MAX_FEATURES]]
        features = features.astype(np.result_type(features, np.float32))
        features -= features[:, :1].copy()
        spread = features.std(1)
        directions = rng.standard_normal((_N_AXES, len(spread))) / np.where(spread, spread, 1)
        points, n_features = points + directions.astype(features.dtype) @ features, n_features + len(spread)
    points = points / np.sqrt(n_features)
    offsets, keys = rng.random((_N_AXES, 1)), rng.integers(1, 2**31, _N_AXES)
    for width in 2.0 ** np.arange(-8, 6):
        cells = keys @ np.floor(points / width + offsets).astype(np.int64) % _N_BUCKETS
        counts = np.bincount(cells)
        if np.count_nonzero(counts) * _ROWS_PER_CELL <= len(cells):
            break
    return 1 / counts[cells]
