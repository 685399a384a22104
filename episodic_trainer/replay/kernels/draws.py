"""Turning random numbers into slots, and setting the priorities of those slots' rows.

Most of the time would go to waiting for memory, so each loop asks early for what the next one reads.
`spans` has the address and the row length of each array whose rows are about to be read.
`out` has a column for each draw: its slot, its leaf, and its place in the array of slots.
"""

import numpy as np

from episodic_trainer.replay.kernels.fields import FIRST, HELD, SIZE, START, WIDTH
from episodic_trainer.replay.kernels.masses import Trees, block_sum, weigh
from episodic_trainer.support.compiled import checked, checked_inner, prefetch

_LOW_BITS = 2**31 - 1

Odds = tuple[np.ndarray, np.ndarray]
"""The leaves by rank, and `[pieces, 3]`: where each piece of the map to ranks begins, its rank and slope."""


@checked
def uniformly(
    nodes: np.ndarray, queue: np.ndarray, odds: Odds, spans: np.ndarray, chances: np.ndarray, out: np.ndarray
) -> None:
    """Fills `out`. `chances` has a number for each draw's leaf, if there are several, then for each slot."""
    n = out.shape[1]
    for row in range(n):
        leaf = out[1, row] = _leaf(odds, chances[row])
        offset = np.int64(chances[len(chances) - n + row] * nodes[leaf, HELD])
        place = out[2, row] = nodes[leaf, FIRST] + offset
        prefetch(np.intp(queue.ctypes.data) + 4 * place)
    _look_up(queue, spans, out)


@checked_inner
def _leaf(odds: Odds, chance: float) -> int:
    leaves, pieces = odds
    low, n = 0, len(pieces)
    while n > 1:
        low += n // 2 * (pieces[low + n // 2, 0] <= chance)
        n -= n // 2
    return leaves[np.int64(pieces[low, 2] * (chance - pieces[low, 0]) + pieces[low, 1])]


@checked_inner
def _look_up(queue: np.ndarray, spans: np.ndarray, out: np.ndarray) -> None:
    """Turns places into slots."""
    for row in range(out.shape[1]):
        out[0, row] = queue[out[2, row]]
    for span in range(len(spans)):
        address, length = spans[span, 0], spans[span, 1]
        for row in range(out.shape[1]):
            prefetch(address + length * out[0, row])
            if length > 16:
                prefetch(address + length * out[0, row] + length - 1)


@checked
def descend(
    nodes: np.ndarray,
    queue: np.ndarray,
    masses: np.ndarray,
    odds: Odds,
    spans: np.ndarray,
    is_first: bool,
    chances: np.ndarray,
    out: np.ndarray,
) -> int:
    """Takes each draw that is at a sum one level down, with a number each. Returns how many are still at one.

    Once none is, `out` is filled. The first call chooses the leaves too, as `uniformly` does.
    """
    n, n_left = out.shape[1], 0
    used = len(chances) - n if is_first else 0
    if is_first:
        for row in range(n):
            leaf = out[1, row] = _leaf(odds, chances[row])
            out[0, row] = nodes[leaf, START] // WIDTH  # The block to choose in next, or -1.
    for row in range(n):
        block = out[0, row]
        if block < 0:
            continue
        start, n_sums = nodes[out[1, row], START], nodes[out[1, row], SIZE] // WIDTH - 1
        place = out[2, row] = block * WIDTH + _choose(masses[block], chances[used])
        used += 1
        is_sum, below = place - start < n_sums, start // WIDTH + place - start + 1
        n_left += is_sum
        out[0, row] = below if is_sum else -1
        address = np.intp(masses.ctypes.data) + 8 * WIDTH * below
        address = address if is_sum else np.intp(queue.ctypes.data) + 4 * place
        prefetch(address)
        prefetch(address + 64 * is_sum)
        prefetch(address + 120 * is_sum)
    if not n_left:
        _look_up(queue, spans, out)
    return n_left


@checked_inner
def _choose(x: np.ndarray, chance: float) -> int:
    """Returns the cell at which a block's running sum passes this share of its total: never an empty one."""
    d, c = (x[15] + x[14]) + (x[13] + x[12]), (x[8] + x[9]) + (x[10] + x[11])
    a, b = (x[0] + x[1]) + (x[2] + x[3]), (x[4] + x[5]) + (x[6] + x[7])
    threshold = chance * (a + b + c + d)
    n_past = int(a <= threshold) + int(a + b <= threshold) + int(a + b + c <= threshold)
    cell = 4 * n_past
    # The factors are 0 or 1, in a form that LLVM does not turn into branches, which could only be guessed.
    one = a * ((n_past + 3) >> 2) + b * (n_past >> 1) + c * ((n_past + 1) >> 2) + x[cell]
    two = one + x[cell + 1]
    cell += int(one <= threshold) + int(two <= threshold) + int(two + x[cell + 2] <= threshold)
    while not x[cell]:  # The quarter was summed in another order, and may be a little more than its cells.
        cell -= 1
    return cell


@checked
def describe(
    nodes: np.ndarray, trees: Trees | None, serial: np.ndarray, out: np.ndarray, real: np.ndarray
) -> None:
    """Turns leaves into their sizes and places into keys. `real` gets the probabilities and priorities."""
    for row in range(out.shape[1]):
        prefetch(np.intp(serial.ctypes.data) + serial.strides[0] * out[0, row])
        if trees is not None:
            prefetch(np.intp(trees[1].ctypes.data) + 8 * out[0, row])
    for row in range(out.shape[1]):
        slot, leaf, place = out[0, row], out[1, row], out[2, row]
        out[1, row], out[2, row] = nodes[leaf, HELD], _key(serial, slot)
        if trees is None:
            real[0, row], real[1, row] = 1 / nodes[leaf, HELD], 1.0
        else:
            masses, priorities, homes, _ = trees
            prefetch(np.intp(homes.ctypes.data) + 8 * slot)  # For `update`.
            total = block_sum(masses, nodes[leaf, START] // WIDTH)
            real[0, row], real[1, row] = masses[place // WIDTH, place % WIDTH] / total, priorities[slot]


@checked_inner
def _key(serial: np.ndarray, slot: int) -> int:
    return (np.int64(serial[slot, 0]) & _LOW_BITS) << 32 | slot


@checked
def update(
    nodes: np.ndarray, trees: Trees, serial: np.ndarray, n_rows: int, keys: np.ndarray, given: np.ndarray
) -> bool:
    """Sets the priorities of the keys whose rows are held, if all are valid. Of repeats, the last wins."""
    masses, priorities, homes, settings = trees
    for row in range(len(keys)):
        if not 0 <= given[row] < np.inf:
            return False
    for row in range(len(keys)):
        slot = keys[row] & _LOW_BITS
        if slot < n_rows and _key(serial, slot) == keys[row]:
            priority = priorities[slot] = given[row]
            settings[1] = priority if priority > settings[1] else settings[1]
            root, cell = nodes[homes[slot, 0], START] // WIDTH, np.int64(homes[slot, 1])
            masses[root + cell // WIDTH, cell % WIDTH] = weigh(priority, settings[0])
            while cell >= WIDTH:
                cell = cell // WIDTH - 1
                masses[root + cell // WIDTH, cell % WIDTH] = block_sum(masses, root + cell + 1)
    return True


@checked
def scale(weights: np.ndarray, keys: np.ndarray, batch_size: int, out: np.ndarray) -> None:
    """Divides each weight by the largest in its batch whose key has the same sign."""
    for start in range(0, len(weights), batch_size):
        negative = positive = 0.0
        for row in range(start, start + batch_size):
            if keys[row] < 0:
                negative = weights[row] if weights[row] > negative else negative
            else:
                positive = weights[row] if weights[row] > positive else positive
        for row in range(start, start + batch_size):
            out[row] = weights[row] / (negative if keys[row] < 0 else positive)
