"""Counting rows into the hierarchy, and choosing those that they evict.

`serial` has each slot's row number, as one 32-bit word or as a low and a high one.
"""

import numpy as np

from episodic_trainer.replay.kernels.fields import (
    BEFORE,
    BELOW,
    COUNT,
    FIRST,
    HELD,
    LINK,
    LOSS,
    NEXT,
    PARENT,
    STAMP,
    TOP,
    URGENCY,
)
from episodic_trainer.replay.kernels.masses import Trees
from episodic_trainer.replay.kernels.queues import pop, push
from episodic_trainer.support.compiled import checked, checked_inner, int64


@checked
def insert(
    nodes: np.ndarray,
    queue: np.ndarray,
    trees: Trees | None,
    serial: np.ndarray,
    slots: np.ndarray,
    by_age: bool,
    leaf: int,
    n_free: int,
    n_added: int,
) -> tuple[int, int, bool]:
    """Finds `slots` for as many new rows of a leaf, of which `n_free` need evict none, and numbers them.

    Returns:
        How many slots it found, which is fewer if the later rows evict the earlier; the first of the leaves
        that it emptied, or 0, with the others along their `LINK`s; and whether `push` took the slots.
    """
    n_held, n_over = nodes[0, COUNT], len(slots) - n_free
    n, emptied = int64(0), int64(0)
    if by_age:
        n_over = n_held if n_held < n_over else n_over
        while n < n_over:
            loser = _loser(nodes)
            first, held, run = nodes[loser, FIRST], nodes[loser, HELD], int64(1)
            oldest = _number(serial, queue[first])
            while run < held and n + run < n_over and _number(serial, queue[first + run]) == oldest + run:
                run += 1
            if run < held:
                nodes[loser, URGENCY] = -_number(serial, queue[first + run])
            elif loser:
                nodes[loser, LINK], emptied = emptied, loser
            count(nodes, loser, -run, by_age)
            n = pop(nodes, queue, trees, loser, run, slots, n)
        if not nodes[leaf, COUNT]:
            nodes[leaf, URGENCY] = n + n_free - n_added - len(slots)
        count(nodes, leaf, n + n_free, by_age)
    else:
        count(nodes, leaf, n_free, by_age)
        loser = _share_out(nodes, leaf, n_over)
        while loser >= 0:
            loss, held, following = nodes[loser, LOSS], nodes[loser, HELD], nodes[loser, LINK]
            nodes[loser, LOSS] = 0
            if loss and held:
                n = pop(nodes, queue, trees, loser, held if held < loss else loss, slots, n)
            if not nodes[loser, COUNT]:
                nodes[loser, LINK], emptied = emptied, loser
            loser = following
    for index in range(n_free):
        slots[n + index] = n_held + index
    n += n_free
    for index in range(n):
        slot, number = slots[index], n_added + len(slots) - n + index
        serial[slot, 0] = number & 0xFFFFFFFF
        if serial.shape[1] > 1:
            serial[slot, 1] = number >> 32
        if trees is not None:
            trees[1][slot, 0] = trees[3][1]
    return n, emptied, push(nodes, queue, trees, leaf, slots[:n])


@checked_inner
def _number(serial: np.ndarray, slot: int) -> int:
    return int64(serial[slot, 0]) + (int64(serial[slot, 1]) << 32 if serial.shape[1] > 1 else 0)


@checked_inner
def _share_out(nodes: np.ndarray, leaf: int, n: int) -> int:
    """Counts in `n` rows that each evict one from the fullest. Returns the leaf, which links the losers."""
    last, one, by_age = leaf, int64(1), n < 0  # False, but no constant.
    for done in range(n):
        count(nodes, leaf, one, by_age)
        loser = _loser(nodes)
        count(nodes, loser, -one, by_age)
        if loser == leaf:  # No count has changed, so the rest would do the same.
            nodes[leaf, LOSS] = n - done
            break
        if not nodes[loser, LOSS]:
            nodes[last, LINK] = last = loser
        nodes[loser, LOSS] += 1
    nodes[last, LINK] = -1
    return leaf


@checked_inner
def _loser(nodes: np.ndarray) -> int:
    node = int64(0)
    while nodes[node, TOP]:
        node = nodes[node, TOP]
    return node


@checked
def count(nodes: np.ndarray, node: int, change: int, by_age: bool) -> None:
    """Counts `change` more rows in a leaf and its ancestors, and ranks each last among its equals.

    The urgency is the count; or `by_age`, minus the number of the oldest row, which a leaf must have.
    """
    if not change:
        return
    nodes[0, STAMP] += 1
    nodes[0, COUNT] += change
    while node:
        parent = nodes[node, PARENT]
        top = _without(nodes, nodes[parent, TOP], node) if nodes[node, COUNT] else nodes[parent, TOP]
        nodes[node, COUNT] += change
        nodes[node, STAMP] = nodes[0, STAMP]
        if not by_age:
            nodes[node, URGENCY] = nodes[node, COUNT]
        elif nodes[node, TOP]:
            nodes[node, URGENCY] = nodes[nodes[node, TOP], URGENCY]
        nodes[parent, TOP] = _meld(nodes, top, node) if nodes[node, COUNT] else top
        node = parent


@checked_inner
def _meld(nodes: np.ndarray, top: int, other: int) -> int:
    """Joins two heaps, and returns the top."""
    if not top or not other:
        return top + other
    lead = nodes[other, URGENCY] - nodes[top, URGENCY]
    if lead > 0 or (lead == 0 and nodes[other, STAMP] < nodes[top, STAMP]):
        top, other = other, top
    below = nodes[other, NEXT] = nodes[top, BELOW]
    nodes[below, BEFORE], nodes[other, BEFORE], nodes[top, BELOW] = other, top, other
    return top


@checked_inner
def _without(nodes: np.ndarray, top: int, node: int) -> int:
    """Takes a node out of a heap, and returns the top."""
    if node == top:
        top = 0
    else:
        before, following = nodes[node, BEFORE], nodes[node, NEXT]
        nodes[before, BELOW if nodes[before, BELOW] == node else NEXT] = following
        nodes[following, BEFORE] = before
    one, nodes[node, BELOW] = nodes[node, BELOW], 0
    pairs = rest = int64(0)
    while one:
        other = nodes[one, NEXT]
        following = nodes[other, NEXT] if other else 0
        pair = _meld(nodes, one, other)
        nodes[pair, NEXT], pairs, one = pairs, pair, following
    while pairs:
        following = nodes[pairs, NEXT]
        rest, pairs = _meld(nodes, rest, pairs), following
    return _meld(nodes, top, rest)
