"""The sum trees that `PrioritizedQueues` describes."""

from typing import TypeAlias

import numpy as np

from episodic_trainer.replay.kernels.fields import FIRST, HELD, START, WIDTH
from episodic_trainer.support.compiled import checked_inner

Trees: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The masses, in blocks; two views of a record for each slot; and the exponent and the largest priority.

A record is 16 bytes, so that one wait for memory brings it all: as floats, the priority in column 0, and as
32-bit integers, the slot's leaf and cell in columns 2 and 3.
"""

_MIN_MASS, _MAX_MASS = 1e-100, 1e100  # A leaf of zero priorities is still drawn from, and no sum overflows.


@checked_inner
def weigh(priority: float, exponent: float) -> float:
    mass = priority**exponent
    return _MAX_MASS if mass > _MAX_MASS else mass if mass > _MIN_MASS else _MIN_MASS


@checked_inner
def block_sum(masses: np.ndarray, block: int) -> float:
    x = masses[block]
    return (((x[15] + x[7]) + (x[6] + x[14])) + ((x[4] + x[12]) + (x[5] + x[13]))) + (
        ((x[0] + x[8]) + (x[1] + x[9])) + ((x[2] + x[10]) + (x[3] + x[11]))
    )


@checked_inner
def reweigh(nodes: np.ndarray, queue: np.ndarray, trees: Trees, leaf: int, first: int, stop: int) -> None:
    """Brings the masses of some neighbouring places of a leaf up to date, and the sums above them."""
    masses, priorities, homes, settings = trees
    start, begin = nodes[leaf, START], nodes[leaf, FIRST]
    end, priority, mass = begin + nodes[leaf, HELD], -1.0, 0.0
    for place in range(first, stop):
        if begin <= place < end:
            slot = queue[place]
            if priorities[slot, 0] != priority:
                priority = priorities[slot, 0]
                mass = weigh(priority, settings[0])
            homes[slot, 2], homes[slot, 3] = leaf, place - start
        masses[place // WIDTH, place % WIDTH] = mass if begin <= place < end else 0.0
    low, high = first - start, stop - 1 - start
    while high >= WIDTH:
        low, high = low // WIDTH - 1 if low >= WIDTH else 0, high // WIDTH - 1
        for cell in range(high, low - 1, -1):
            masses[(start + cell) // WIDTH, cell % WIDTH] = block_sum(masses, start // WIDTH + cell + 1)
