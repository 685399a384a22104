"""Which slots each leaf holds, oldest first."""

from typing import Any

import numpy as np

from episodic_trainer.replay.hierarchy import Hierarchy
from episodic_trainer.replay.kernels.fields import FIRST, HELD, SIZE, START
from episodic_trainer.replay.lazy_kernels import kernels
from episodic_trainer.replay.storage import with_room


class SlotQueues:
    """A queue of slot numbers for every leaf, all inside one array. The hierarchy's table says where.

    A queue is a window that slides along a segment of the array, and goes back to the beginning when it
    reaches the end. Once it has grown or shrunk too far, it gets a segment with a quarter to spare.
    That costs a few copies for each slot pushed, and keeps the array within twice the slots held.

    Attributes:
        slots: That array.
        trees: With priorities, the arrays of `kernels.masses.Trees`.
    """

    def __init__(self, hierarchy: Hierarchy) -> None:
        self._hierarchy = hierarchy
        self.slots = np.zeros(0, np.int32)
        self.trees: Any = None
        self._used = 0

    def reserve(self, n_slots: int, capacity: int) -> None:
        """Makes room for whatever is kept by slot."""

    def contents(self, leaf: int) -> np.ndarray:
        """Returns a view of the leaf's slots, oldest first."""
        nodes = self._hierarchy.nodes
        first = nodes.item(leaf, FIRST)
        return self.slots[first : first + nodes.item(leaf, HELD)]

    def move(self, leaf: int, added: np.ndarray, size: int = 0, offset: int = 0) -> None:
        """Gives the leaf's queue, with slots `added`, a new segment: by default one that suits them."""
        nodes, slots = self._hierarchy.nodes, np.concatenate([self.contents(leaf), added], dtype=np.int64)
        size = size or self._size_for(len(slots) * 5 // 4)
        nodes[leaf, HELD] = 0
        if self._used + size > len(self.slots):
            self._repack(size)
        nodes[leaf, START], nodes[leaf, SIZE] = self._used, size
        nodes[leaf, FIRST] = self._used + (offset or self._header(size))
        self._used += size
        kernels.queues.push(nodes, self.slots, self.trees, leaf, slots)

    def _size_for(self, room: int) -> int:
        return kernels.queues.size_for(room, self.trees is not None)

    def _header(self, size: int) -> int:
        """Returns how many places at the beginning of a segment are not for slots."""
        return 0

    def _repack(self, room: int) -> None:
        """Copies the segments in use into a new array, which has `room` and a fifth to spare."""
        nodes = self._hierarchy.nodes
        leaves = np.flatnonzero(nodes[:, HELD])
        leaves = leaves[np.argsort(nodes[leaves, START])]
        starts, sizes = nodes[leaves, START], nodes[leaves, SIZE]
        edges = np.stack([starts, starts + sizes], 1).ravel()
        lengths = np.diff(edges, prepend=0, append=len(self.slots))  # Of gaps and segments in turn.
        in_use = (np.arange(len(lengths)) % 2 == 1).repeat(lengths)
        shifts = np.cumsum(lengths[:-1:2])
        nodes[leaves, START] -= shifts
        nodes[leaves, FIRST] -= shifts
        self._used = int(sizes.sum())
        self._keep(in_use, self._size_for((self._used + room) * 6 // 5))

    def _keep(self, in_use: np.ndarray, length: int) -> None:
        self.slots = with_room(self.slots[in_use], length, length)
