"""Hashing the rows of arrays. Importing this module imports Numba."""

from collections.abc import Sequence

import numpy as np

from episodic_trainer.support.compiled import compiled, inner

_ODD = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))
_HALF = np.uint64(32)


def row_keys(arrays: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Returns `[len(rows), 2]` uint64: 128 bits for each of some rows of some arrays, taken together."""
    keys = np.zeros((len(rows), 2), np.uint64)
    for index, array in enumerate(arrays):
        salt = (index << 40) + (array.dtype.num << 32)
        _add_hashes(array.ravel().view(np.uint8), len(array), rows, salt, keys)
    return keys


@compiled
def _add_hashes(content: np.ndarray, n_rows: int, rows: np.ndarray, salt: int, keys: np.ndarray) -> None:
    """Sums a scrambling of each word with its place. No term waits for another, so the loop vectorises."""
    width = len(content) // n_rows
    for index, row in enumerate(rows):
        if not 0 <= row < n_rows:
            raise IndexError('An array has fewer rows than there are states.')
        start, end, rest = row * width, (row + 1) * width - width % 8, np.uint64(0)
        for place in range(end, end + width % 8):
            rest = (rest << np.uint64(8)) | content[place]
        words = content[start:end].view(np.uint64)
        first, second = _scrambled(rest, salt)
        for place in range(len(words)):
            one, other = _scrambled(words[place], salt + place + 1)
            first, second = first + one, second + other
        keys[index, 0] += first
        keys[index, 1] += second


@inner
def _scrambled(word: np.uint64, place: int) -> tuple[np.uint64, np.uint64]:
    bits = word + np.uint64(place + 1) * _ODD[0]
    bits = (bits ^ (bits >> _HALF)) * _ODD[1]
    bits = (bits ^ (bits >> _HALF)) * _ODD[2]
    bits ^= bits >> _HALF
    return bits, bits * (bits >> _HALF)
