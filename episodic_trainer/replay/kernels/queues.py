"""Changing the queues that `SlotQueues` describes. Without priorities, `trees` is `None`."""

import numpy as np

from episodic_trainer.replay.kernels.fields import FIRST, HELD, SIZE, START, WIDTH
from episodic_trainer.replay.kernels.masses import Trees, reweigh
from episodic_trainer.support.compiled import checked, checked_inner


@checked
def size_for(room: int, has_sums: bool) -> int:
    """Returns the size of a segment that has `room` for slots. Each sum turns one cell into a block."""
    if not has_sums:
        return room
    return WIDTH if room <= WIDTH else (1 + (room - 2) // (WIDTH - 1)) * WIDTH


@checked
def push(nodes: np.ndarray, queue: np.ndarray, trees: Trees | None, leaf: int, slots: np.ndarray) -> bool:
    """Appends slots to a leaf's queue, unless that needs a new segment. Says whether it did."""
    n, size, held = len(slots), nodes[leaf, SIZE], nodes[leaf, HELD]
    if nodes[leaf, FIRST] + held + n > nodes[leaf, START] + size:
        if size_for((held + n) * 9 // 8, trees is not None) > size:
            return False
        _slide_back(nodes, queue, trees, leaf)
    end = nodes[leaf, FIRST] + held
    for index in range(n):
        queue[end + index] = slots[index]
    nodes[leaf, HELD] = held + n
    if trees is not None:
        reweigh(nodes, queue, trees, leaf, end, end + n)
    return True


@checked_inner
def pop(
    nodes: np.ndarray, queue: np.ndarray, trees: Trees | None, leaf: int, n: int, slots: np.ndarray, at: int
) -> int:
    """Moves a leaf's `n` oldest slots into `slots` from `at` on, and returns where they end."""
    first, held = nodes[leaf, FIRST], nodes[leaf, HELD] - n
    for index in range(n):
        slots[at + index] = queue[first + index]
    nodes[leaf, FIRST], nodes[leaf, HELD] = first + n, held
    if not held:
        nodes[leaf, SIZE] = 0
    elif 5 * (held + (1 if trees is None else WIDTH)) < 3 * nodes[leaf, SIZE]:
        nodes[leaf, SIZE] = size_for(held * 5 // 4, trees is not None)
        _slide_back(nodes, queue, trees, leaf)
    elif trees is not None:
        reweigh(nodes, queue, trees, leaf, first, first + n)
    return at + n


@checked_inner
def _slide_back(nodes: np.ndarray, queue: np.ndarray, trees: Trees | None, leaf: int) -> None:
    start, size, old = nodes[leaf, START], nodes[leaf, SIZE], nodes[leaf, FIRST]
    first = nodes[leaf, FIRST] = start if trees is None else start + size // WIDTH - 1
    for index in range(nodes[leaf, HELD]):
        queue[first + index] = queue[old + index]
    if trees is not None:
        reweigh(nodes, queue, trees, leaf, first, start + size)
