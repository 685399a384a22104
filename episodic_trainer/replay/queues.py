"""Which slots each leaf holds, oldest first."""

import numpy as np

from episodic_trainer.replay.storage import with_room


class SlotQueues:
    """A queue of slot numbers for every leaf, all inside one array, so that one gather serves any draw.

    A queue is a window that slides along a segment of the array, and goes back to the beginning when it
    reaches the end. Once it has grown or shrunk too far, it moves to a new segment with a quarter to spare.
    That costs a few copies for each slot pushed, and keeps the array within twice the slots held.

    Attributes:
        start, size: By leaf number: where its segment begins, and the segment's length.
        first, count: Likewise for its queue.
    """

    _SMALLEST_SEGMENT = 1

    def __init__(self) -> None:
        self._slots = np.zeros(0, np.int32)
        self._used = 0
        self.start, self.size, self.first, self.count = np.zeros((4, 0), np.int64)

    def sample(self, leaves: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns one slot of each of `leaves`."""
        offsets = rng.random(len(leaves))
        offsets *= self.count[leaves]
        return self._slots.take(self.first[leaves] + offsets.astype(np.int64))

    def probabilities(self, leaves: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Returns the chance of each slot within its leaf."""
        return 1 / self.count[leaves]

    def contents(self, leaf: int) -> np.ndarray:
        """Returns a view of the leaf's slots, oldest first."""
        first = self.first.item(leaf)
        return self._slots[first : first + self.count.item(leaf)]

    def push(self, leaf: int, slots: np.ndarray) -> None:
        """Appends `slots` to the leaf's queue."""
        count = self.count.item(leaf) if leaf < len(self.count) else 0
        if not count:
            self.place(leaf, slots)
            return
        start, size, first = self.start.item(leaf), self.size.item(leaf), self.first.item(leaf)
        if first + count + len(slots) <= start + size:
            self.count[leaf] = count + len(slots)
            self._fill(leaf, first + count, slots)
            return
        slots = np.concatenate([self._slots[first : first + count], slots], dtype=np.int32)
        if self._size_for(len(slots) * 9 // 8) > size:
            self.place(leaf, slots)
        else:
            self._vacate(leaf, first, count)
            self._settle(leaf, start + self._header(size), slots)

    def pop(self, leaf: int, n: int) -> np.ndarray:
        """Removes the leaf's `n` oldest slots, and returns a view of them that lasts until the next push."""
        first, count = self.first.item(leaf), self.count.item(leaf) - n
        slots = self._slots[first : first + n]
        self._vacate(leaf, first, n)
        self.first[leaf], self.count[leaf] = first + n, count
        if count and 5 * (count + self._SMALLEST_SEGMENT) < 3 * self.size.item(leaf):
            self.place(leaf, self.contents(leaf))
        return slots

    def place(self, leaf: int, slots: np.ndarray, size: int = 0, offset: int = 0) -> None:
        """Gives the leaf a queue of exactly `slots` in a new segment, by default one that suits them."""
        size = size or self._size_for(len(slots) * 5 // 4)
        if leaf >= len(self.count):
            self.start, self.size, self.first, self.count = (
                with_room(array, leaf + 1) for array in (self.start, self.size, self.first, self.count)
            )
        if self._used + size > len(self._slots):
            self.count[leaf] = 0
            self._repack(size)
        self.start[leaf], self.size[leaf] = self._used, size
        self._settle(leaf, self._used + (offset or self._header(size)), slots)
        self._used += size

    def _settle(self, leaf: int, first: int, slots: np.ndarray) -> None:
        self.first[leaf], self.count[leaf] = first, len(slots)
        self._fill(leaf, first, slots)

    def _size_for(self, room: int) -> int:
        """Returns the size of a segment that has `room` for slots."""
        return room

    def _header(self, size: int) -> int:
        """Returns how many places at the beginning of a segment are not for slots."""
        return 0

    def _vacate(self, leaf: int, first: int, n: int) -> None:
        """Notes that `n` places no longer hold slots."""

    def _fill(self, leaf: int, first: int, slots: np.ndarray) -> None:
        self._slots[first : first + len(slots)] = slots

    def _repack(self, room: int) -> None:
        """Copies the segments in use into a new array, which has `room` and a fifth to spare."""
        leaves = np.flatnonzero(self.count)
        leaves = leaves[np.argsort(self.start[leaves])]
        starts, sizes = self.start[leaves], self.size[leaves]
        edges = np.stack([starts, starts + sizes], 1).ravel()
        lengths = np.diff(edges, prepend=0, append=len(self._slots))  # Of gaps and segments in turn.
        in_use = (np.arange(len(lengths)) % 2 == 1).repeat(lengths)
        shifts = np.cumsum(lengths[:-1:2])
        self.start[leaves] -= shifts
        self.first[leaves] -= shifts
        self._used = int(sizes.sum())
        self._keep(in_use, self._size_for((self._used + room) * 6 // 5))

    def _keep(self, in_use: np.ndarray, length: int) -> None:
        self._slots = with_room(self._slots[in_use], length, length)
