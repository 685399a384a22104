"""Turning random numbers into slots, reading those slots' rows, and setting their priorities.

Most of the time would go to waiting for memory, so each loop asks early for what the next one reads.
`out` has a column for each draw: its slot, its leaf, its place in the array of slots, and room to work in.
"""

import numpy as np

from episodic_trainer.replay.kernels.fields import FIRST, HELD, SIZE, START, WIDTH
from episodic_trainer.replay.kernels.masses import Trees, block_sum, weigh
from episodic_trainer.support.compiled import (
    checked,
    checked_inner,
    copy_bytes,
    int64,
    next_chance,
    prefetch,
    source_of,
)

_LOW_BITS = 2**31 - 1
_AHEAD = 24  # So many rows' work takes as long as a load from memory.

Odds = tuple[np.ndarray, np.ndarray]
"""The leaves by rank, and `[pieces, 3]`: where each piece of the map to ranks begins, its rank and slope."""


def sample(
    nodes: np.ndarray,
    queue: np.ndarray,
    trees: Trees | None,
    odds: Odds,
    n: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns `out` for `n` draws."""
    bits, out = rng.bit_generator, np.empty((4, n), np.int64)
    with bits.lock:
        _draw(nodes, queue, trees and trees[0], odds, source_of(bits), out)
    return out


@checked
def _draw(
    nodes: np.ndarray,
    queue: np.ndarray,
    masses: np.ndarray | None,
    odds: Odds,
    source: int,
    out: np.ndarray,
) -> None:
    """Chooses all the leaves, and then the places. What a seed draws depends on that order."""
    for row in range(out.shape[1]):
        out[1, row] = _leaf(odds, next_chance(source)) if len(odds[0]) > 2 else odds[0][0]
    if masses is None:
        for row in range(out.shape[1]):
            leaf = out[1, row]
            place = out[2, row] = nodes[leaf, FIRST] + int64(next_chance(source) * nodes[leaf, HELD])
            prefetch(np.intp(queue.ctypes.data) + 4 * place)
    else:
        _descend(nodes, queue, masses, source, out)
    for row in range(out.shape[1]):
        out[0, row] = queue[out[2, row]]


@checked_inner
def _leaf(odds: Odds, chance: float) -> int:
    leaves, pieces = odds
    low, n = 0, len(pieces)
    while n > 1:
        low += n // 2 * (pieces[low + n // 2, 0] <= chance)
        n -= n // 2
    return leaves[int64(pieces[low, 2] * (chance - pieces[low, 0]) + pieces[low, 1])]


@checked_inner
def _descend(nodes: np.ndarray, queue: np.ndarray, masses: np.ndarray, source: int, out: np.ndarray) -> None:
    """Takes all the draws down their sum trees together, a level at a time.

    Each level takes two short loops, since the processor cannot overlap the rounds of one long one.
    """
    n_left, waiting, rests = out.shape[1], out[0], out[3].view(np.float64)
    for index in range(n_left):
        waiting[index], out[2, index] = index, nodes[out[1, index], START]
    while n_left:
        for index in range(n_left):
            row = np.uint32(waiting[index])
            quarter, rests[row] = _choose_quarter(
                masses[np.uint32(out[2, row] // WIDTH)], next_chance(source)
            )
            out[2, row] += quarter
        n_deeper = 0
        for index in range(n_left):
            row = np.uint32(waiting[index])
            leaf, place = np.uint32(out[1, row]), out[2, row]
            place += _choose_cell(masses[np.uint32(place // WIDTH)], place % WIDTH, rests[row])
            start = nodes[leaf, START]
            is_sum, below = (
                place - start < nodes[leaf, SIZE] // WIDTH - 1,
                start + (place - start + 1) * WIDTH,
            )
            out[2, row], waiting[np.uint32(n_deeper)] = below if is_sum else place, row
            n_deeper += is_sum
            address = np.intp(masses.ctypes.data) + 8 * below
            address = address if is_sum else np.intp(queue.ctypes.data) + 4 * place
            prefetch(address)
            prefetch(address + 64 * is_sum)
            prefetch(address + 120 * is_sum)
        n_left = n_deeper


@checked_inner
def _choose_quarter(x: np.ndarray, chance: float) -> tuple[int, float]:
    """Returns the first of the four cells in which this share of a block's total ends, and how far in."""
    d, c = (x[15] + x[14]) + (x[13] + x[12]), (x[8] + x[9]) + (x[10] + x[11])
    a, b = (x[0] + x[1]) + (x[2] + x[3]), (x[4] + x[5]) + (x[6] + x[7])
    threshold = chance * (a + b + c + d)
    n = int(a <= threshold) + int(a + b <= threshold) + int(a + b + c <= threshold)
    # The factors are 0 or 1, in a form that LLVM does not turn into branches, which could only be guessed.
    return 4 * n, threshold - (a * ((n + 3) >> 2) + b * (n >> 1) + c * ((n + 1) >> 2))


@checked_inner
def _choose_cell(x: np.ndarray, first: int, rest: float) -> int:
    """Returns how many cells from `first` on add up to no more than `rest`. The next one is never empty."""
    two = x[first] + x[first + 1]
    n = int(x[first] <= rest) + int(two <= rest) + int(two + x[first + 2] <= rest)
    while not x[first + n]:  # The quarter was summed in another order, and may be a little over its cells.
        n -= 1
    return n


@checked
def describe(
    nodes: np.ndarray, trees: Trees | None, serial: np.ndarray, out: np.ndarray, real: np.ndarray
) -> None:
    """Turns leaves into their sizes and places into keys. `real` gets the probabilities and priorities."""
    for row in range(-_AHEAD, out.shape[1]):
        if row + _AHEAD < out.shape[1]:
            prefetch(np.intp(serial.ctypes.data) + serial.strides[0] * out[0, row + _AHEAD])
            if trees is not None:
                prefetch(np.intp(trees[1].ctypes.data) + 16 * out[0, row + _AHEAD])
        if row < 0:
            continue
        slot, leaf, place = out[0, row], out[1, row], out[2, row]
        out[1, row], out[2, row] = nodes[leaf, HELD], _key(serial, slot)
        if trees is None:
            real[0, row], real[1, row] = 1 / nodes[leaf, HELD], 1.0
        else:
            masses, priorities, _, _ = trees
            total = block_sum(masses, nodes[leaf, START] // WIDTH)
            real[0, row], real[1, row] = masses[place // WIDTH, place % WIDTH] / total, priorities[slot, 0]


@checked_inner
def _key(serial: np.ndarray, slot: int) -> int:
    return (int64(serial[slot, 0]) & _LOW_BITS) << 32 | slot


@checked
def update(
    nodes: np.ndarray,
    trees: Trees,
    serial: np.ndarray,
    n_rows: int,
    keys: np.ndarray,
    given: np.ndarray,
    climbs: np.ndarray,
) -> bool:
    """Sets the priorities of the keys whose rows are held, if all are valid. Of repeats, the last wins.

    They climb their trees together, a level at a time. `climbs` is `[keys, 2]` of room for a root and a cell.
    """
    masses, priorities, homes, settings = trees
    n_left = 0
    for row in range(len(keys)):
        if not 0 <= given[row] < np.inf:
            return False
    for row in range(len(keys)):
        if row + _AHEAD < len(keys):
            prefetch(np.intp(serial.ctypes.data) + serial.strides[0] * (keys[row + _AHEAD] & _LOW_BITS))
            prefetch(np.intp(homes.ctypes.data) + 16 * (keys[row + _AHEAD] & _LOW_BITS))
        slot = keys[row] & _LOW_BITS
        if slot < n_rows and _key(serial, slot) == keys[row]:
            priority = priorities[slot, 0] = given[row]
            settings[1] = priority if priority > settings[1] else settings[1]
            root, cell = nodes[homes[slot, 2], START] // WIDTH, int64(homes[slot, 3])
            masses[root + cell // WIDTH, cell % WIDTH] = weigh(priority, settings[0])
            climbs[n_left, 0], climbs[n_left, 1] = root, cell // WIDTH
            n_left += cell >= WIDTH
    while n_left:
        n_higher = 0
        for index in range(n_left):
            root, block = climbs[index, 0], climbs[index, 1]
            above = (block - 1) // WIDTH
            masses[np.uint32(root + above), (block - 1) % WIDTH] = block_sum(masses, int64(root + block))
            climbs[np.uint32(n_higher), 0], climbs[np.uint32(n_higher), 1] = root, above
            n_higher += above > 0
        n_left = n_higher
    return True


@checked
def weights(keys: np.ndarray, chances: np.ndarray, sizes: np.ndarray, beta: float, out: np.ndarray) -> None:
    """Fills `[batches, rows]` with each weight over the largest in its batch whose key has the same sign."""
    sign = -1 if beta < 0 else 1
    for batch in range(len(out)):
        start, negative, positive = batch * out.shape[1], np.inf, np.inf
        for row in range(start, start + out.shape[1]):
            odds = sign * sizes[row] * chances[row]  # The lowest has the largest weight.
            if keys[row] < 0:
                negative = odds if odds < negative else negative
            else:
                positive = odds if odds < positive else positive
        for row in range(start, start + out.shape[1]):
            lowest = sign * (negative if keys[row] < 0 else positive)
            out[batch, row - start] = (lowest / (sizes[row] * chances[row])) ** beta


@checked
def gather(column: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    """Copies rows of `[slots, bytes]` into the flat bytes `out`."""
    start, length = np.intp(column.ctypes.data), column.shape[1]
    if len(out) != length * len(slots) or column.strides[0] != length:
        raise IndexError('The rows do not fit.')
    for row in range(-_AHEAD, len(slots)):
        if row + _AHEAD < len(slots):
            prefetch(start + length * slots[row + _AHEAD])
            if length > 16:
                prefetch(start + length * slots[row + _AHEAD] + length - 1)
        if row >= 0:
            if not 0 <= slots[row] < len(column):
                raise IndexError('There is no such slot.')
            copy_bytes(np.intp(out.ctypes.data) + length * row, start + length * slots[row], length)
