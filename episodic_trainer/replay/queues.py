"""Which slots each leaf holds, oldest first."""

import numpy as np

from episodic_trainer.replay.storage import with_room


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


class SlotQueues:
    """A ring of slot numbers for every leaf, all inside one array, so that one gather serves any draw.

    A ring's size is a power of two and its start a multiple of its size. That makes each ring one
    subtree of the sum tree that `PrioritizedQueues` lays over the array.

    Attributes:
        start, size, head, count: By leaf number: where its ring begins, the ring's length, the offset
            of its oldest slot, and how many slots it holds.
    """

    def __init__(self) -> None:
        self._slots = np.zeros(2, np.int32)
        self._used = 0
        self.start, self.size, self.head, self.count = np.zeros((4, 0), np.int64)

    def draw(self, leaves: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns one slot of each of `leaves`."""
        offsets = (rng.random(len(leaves)) * self.count[leaves]).astype(np.int64)
        return self._slots[self.start[leaves] + ((self.head[leaves] + offsets) & (self.size[leaves] - 1))]

    def probabilities(self, leaves: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Returns the chance of each slot within its leaf."""
        return 1 / self.count[leaves]

    def contents(self, leaf: int) -> np.ndarray:
        """Returns the leaf's slots, oldest first."""
        return self._slots[self._positions(leaf, 0, self.count[leaf])]

    def push(self, leaf: int, slots: np.ndarray) -> None:
        """Appends `slots` to the leaf's queue."""
        count = int(self.count[leaf]) if leaf < len(self.count) else 0
        if not count or count + len(slots) > self.size[leaf]:
            held = self.contents(leaf) if count else slots[:0]
            self.place(leaf, np.concatenate([held, slots]), _power_of_two(count + len(slots)))
        else:
            self._fill(self._positions(leaf, count, len(slots)), slots)
            self.count[leaf] += len(slots)

    def pop(self, leaf: int, n: int) -> np.ndarray:
        """Removes and returns the leaf's `n` oldest slots."""
        positions = self._positions(leaf, 0, n)
        slots = self._slots[positions]
        self._vacate(positions)
        self.head[leaf] = (self.head[leaf] + n) & (self.size[leaf] - 1)
        self.count[leaf] -= n
        if 0 < self.count[leaf] <= self.size[leaf] // 8:
            self.place(leaf, self.contents(leaf), int(self.size[leaf]) // 4)
        return slots

    def place(self, leaf: int, slots: np.ndarray, size: int, head: int = 0) -> None:
        """Gives the leaf a new ring that holds exactly `slots`."""
        self.start, self.size, self.head, self.count = (
            with_room(array, leaf + 1) for array in (self.start, self.size, self.head, self.count)
        )
        self._vacate(self._positions(leaf, 0, self.count[leaf]))
        self.count[leaf] = 0
        if -(-self._used // size) * size + size > len(self._slots):
            self._repack(size)
        start = -(-self._used // size) * size
        self._used = start + size
        self.start[leaf], self.size[leaf], self.head[leaf], self.count[leaf] = start, size, head, len(slots)
        self._fill(self._positions(leaf, 0, len(slots)), slots)

    def _positions(self, leaf: int, first: int, n: int) -> np.ndarray:
        first += self.head[leaf]
        return self.start[leaf] + (np.arange(first, first + n) & (self.size[leaf] - 1))

    def _repack(self, room: int) -> None:
        """Copies the rings in use into a new array, largest first, which keeps each one aligned."""
        leaves = np.flatnonzero(self.count)
        leaves = leaves[np.argsort(-self.size[leaves])]
        sizes = self.size[leaves]
        starts = np.cumsum(sizes) - sizes
        self._used = int(sizes.sum())
        sources = np.arange(self._used) + np.repeat(self.start[leaves] - starts, sizes)
        self.start[leaves] = starts
        self._move(sources, _power_of_two(2 * (self._used + room)))

    def _move(self, sources: np.ndarray, length: int) -> None:
        self._slots = with_room(self._slots[sources], length)

    def _fill(self, positions: np.ndarray, slots: np.ndarray) -> None:
        self._slots[positions] = slots

    def _vacate(self, positions: np.ndarray) -> None:
        """Notes that `positions` no longer hold slots."""
