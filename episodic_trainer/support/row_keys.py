"""Hashing the rows of arrays. Importing this module imports Numba."""

from collections.abc import Sequence

import numpy as np

from episodic_trainer.support.compiled import compiled

_ODD = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))
_HALF = np.uint64(32)


def row_keys(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns `[B, 2]` uint64: 128 bits for each row of some `[B, ...]` arrays of numbers, taken together."""
    size = len(arrays[0])
    keys = np.zeros((size, 2), np.uint64)
    for index, array in enumerate(arrays):
        words = np.ascontiguousarray(array).reshape(size, -1).view(np.uint8)
        salt = (index << 40) + (array.dtype.num << 32)
        _add_hashes(words if words.shape[1] % 8 else words.view(np.uint64), salt, keys)
    return keys


@compiled
def _add_hashes(words: np.ndarray, salt: int, keys: np.ndarray) -> None:
    """Sums a scrambling of each word with its place. No term waits for another, so the loop vectorises."""
    for row in range(len(words)):
        first = second = np.uint64(0)
        for place in range(words.shape[1]):
            bits = np.uint64(words[row, place]) + np.uint64(salt + place + 1) * _ODD[0]
            bits = (bits ^ (bits >> _HALF)) * _ODD[1]
            bits = (bits ^ (bits >> _HALF)) * _ODD[2]
            bits ^= bits >> _HALF
            first += bits
            bits *= _ODD[1]
            second += bits ^ (bits >> _HALF)
        keys[row, 0] += first
        keys[row, 1] += second
