"""Mean and variance of a stream."""

from typing import Any

import numpy as np


class RunningMoments:
    """The count, mean and variance of all the rows seen, merged exactly by Chan's formula."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.zeros(shape)

    def update(self, rows: Any) -> None:
        """Counts `rows`, whose last axes are this object's shape and whose others are all batch axes."""
        rows = np.asarray(rows, np.float64).reshape(-1, *self.mean.shape)
        if len(rows):
            self._merge(len(rows), rows.mean(axis=0), rows.var(axis=0))

    def merge(self, other: 'RunningMoments') -> None:
        """Counts the rows that `other` has seen."""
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
