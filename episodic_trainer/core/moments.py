"""Mean and variance of a stream, and whether float32 can hold its features."""

from typing import Any

import numpy as np

LARGE_OFFSET = 2**16
"""From this size on, a feature may be something like a timestamp, which float32 would round."""


class RunningMoments:
    """The `count`, `mean` and `variance` of all the rows seen, merged exactly by Chan's formula.

    Args:
        shape: The shape of one row, and so of `mean` and `variance`.
    """

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.zeros(shape)

    def update(self, rows: Any) -> None:
        """Adds `rows` to the statistics. Their last axes are `shape`, and any others are batch axes."""
        rows = np.asarray(rows, np.float64).reshape(-1, *self.mean.shape)
        if len(rows):
            self._merge(len(rows), rows.mean(axis=0), rows.var(axis=0))

    def merge(self, other: 'RunningMoments') -> None:
        """Adds the rows that `other` has seen to the statistics."""
        if other.count:
            self._merge(other.count, other.mean, other.variance)

    def _merge(self, count: int, mean: np.ndarray, variance: np.ndarray) -> None:
        self.count += count
        share, shift = count / self.count, mean - self.mean
        self.mean = np.asarray(self.mean + share * shift)
        self.variance = np.asarray((1 - share) * (self.variance + share * shift**2) + share * variance)

    def get_state(self) -> dict[str, Any]:
        return {'count': self.count, 'mean': self.mean, 'variance': self.variance}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count = state['count']
        self.mean, self.variance = np.array(state['mean']), np.array(state['variance'])


def needs_64_bits(rows: np.ndarray) -> np.ndarray:
    """Says, for each feature of `[N, ...]`, whether it varies too little around its offset for float32.

    That is so if rounding errs by over 1/256 of its deviation. Of a constant, such as the first of many
    timestamps, it is assumed if it is large.
    """
    rows = np.asarray(rows, np.float64)
    with np.errstate(all='ignore'):
        size, deviation = np.abs(rows).max(axis=0), rows.std(axis=0)
        error = np.abs(rows - rows.astype(np.float32)).max(axis=0)
        return np.where(deviation > 1e-12 * size, error > deviation / 256, size >= LARGE_OFFSET)


def feature_name(leaf: str, chosen: np.ndarray) -> str:
    """Names the first chosen index of a leaf's last axis."""
    return f'feature {np.argmax(chosen)} of {leaf}' if np.size(chosen) > 1 else leaf
