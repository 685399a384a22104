"""Compiled twins of the NumPy in the commonest targets and checks. Importing this module imports Numba.

Each gives the very bits that NumPy does, because checkpoints hold digests of rows.
"""

import numpy as np

from episodic_trainer.support.compiled import checked, checked_inner


@checked
def discounted_column(rewards: np.ndarray, done: np.ndarray, powers: np.ndarray, out: np.ndarray) -> bool:
    """Fills `[T, 1]` with `multistep.discounted_sums`, unless a step before the last is done. Says if so."""
    total = -0.0
    for t in range(len(rewards) - 1, -1, -1):
        if done[t] and t < len(rewards) - 1:
            return False
        total += rewards[t] * powers[t]
        out[t, 0] = total / powers[t]
    return True


@checked
def shares(counts: np.ndarray, out: np.ndarray) -> bool:
    """Divides rows of up to 128 counts by their sums, unless a count is negative. Says if so."""
    for row in range(len(counts)):
        total = _sum(counts[row])
        total = total if total != 0 else np.float32(1)
        for column in range(counts.shape[1]):
            if counts[row, column] < 0:
                return False
            out[row, column] = counts[row, column] / total
    return True


@checked_inner
def _sum(x: np.ndarray) -> np.float32:
    """Adds in NumPy's order: eight interleaved sums, those in pairs, and then what is left over."""
    total, end = np.float32(0), len(x) - len(x) % 8
    if end:
        a, b, c, d, e, f, g, h = x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]
        for i in range(8, end, 8):
            a, b, c, d = a + x[i], b + x[i + 1], c + x[i + 2], d + x[i + 3]
            e, f, g, h = e + x[i + 4], f + x[i + 5], g + x[i + 6], h + x[i + 7]
        total = ((a + b) + (c + d)) + ((e + f) + (g + h))
    for i in range(end, len(x)):
        total += x[i]
    return total


@checked
def all_finite(numbers: np.ndarray) -> bool:
    """Says whether a flat array of float32 is free of NaN and infinity."""
    is_finite = True
    for index in range(len(numbers)):
        is_finite &= abs(numbers[index]) < np.float32(np.inf)
    return is_finite
