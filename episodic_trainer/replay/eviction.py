"""Which rows a full buffer drops."""

import bisect
import heapq
from collections.abc import Hashable, Sequence

import numpy as np

from episodic_trainer.replay.hierarchy import Bucket, Hierarchy, Losses
from episodic_trainer.replay.queues import SlotQueues


class Fullest:
    """Drops the oldest row of the leaf that is reached through the fullest child at each level."""

    def __init__(self, hierarchy: Hierarchy, queues: SlotQueues) -> None:
        self._hierarchy, self._queues = hierarchy, queues

    def make_room(
        self, path: Sequence[Hashable], n_free: int, n_over: int, serial: np.ndarray
    ) -> tuple[Bucket, list[np.ndarray]]:
        """Counts new rows into a leaf, and takes the rows that they evict out of the queues.

        Args:
            path: The leaf's keys.
            n_free: How many of the rows find a free slot.
            n_over: How many more there are.
            serial: The number of the row in each slot.

        Returns:
            The leaf, and the slots freed. Those are fewer than `n_over` if new rows evict each other.
        """
        leaf = self._hierarchy.leaf(path)
        n_old = leaf.count
        if n_free:
            leaf.change_count(n_free)
        freed = []
        if n_over:
            losses: Losses = {}
            n_own = min(n_over - leaf.admit(n_over, losses), n_old)
            if n_own:
                freed.append(self._queues.pop(leaf.number, n_own))
            for loser, n in losses.items():
                freed.append(self._queues.pop(loser.number, n))
                self._hierarchy.prune(loser)
        return leaf, freed

    def note_start(self, leaf: Bucket, number: int) -> None:
        """Learns the number of the oldest row of a leaf that was empty."""


class Oldest(Fullest):
    """Drops the oldest row of all."""

    def __init__(self, hierarchy: Hierarchy, queues: SlotQueues) -> None:
        super().__init__(hierarchy, queues)
        self._heap: list[tuple[int, Bucket]] = []  # Each leaf, by the number of its oldest row.

    def make_room(
        self, path: Sequence[Hashable], n_free: int, n_over: int, serial: np.ndarray
    ) -> tuple[Bucket, list[np.ndarray]]:
        heap, freed = self._heap, []
        n_evicted = n_left = min(n_over, self._hierarchy.root.count)
        while n_left:
            loser = heapq.heappop(heap)[1]
            slots, n = self._queues.contents(loser.number), min(n_left, loser.count)
            if heap:  # It loses only the rows that are older than any other leaf's.
                n = bisect.bisect(slots, heap[0][0], hi=n, key=serial.item)
            if n < loser.count:
                self.note_start(loser, serial.item(slots[n]))
            freed.append(self._queues.pop(loser.number, n))
            loser.change_count(-n)
            self._hierarchy.prune(loser)
            n_left -= n
        leaf = self._hierarchy.leaf(path)
        leaf.change_count(n_free + n_evicted)
        return leaf, freed

    def note_start(self, leaf: Bucket, number: int) -> None:
        heapq.heappush(self._heap, (number, leaf))


EVICTIONS = {'fullest': Fullest, 'oldest': Oldest}
