"""Drawing a leaf's rows in proportion to their priorities, and correcting the bias of doing so."""

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.batches import SampleInfo
from episodic_trainer.core.errors import check_count, check_range
from episodic_trainer.replay.queues import SlotQueues
from episodic_trainer.replay.storage import with_room

_MIN_MASS, _MAX_MASS = 1e-100, 1e100  # A leaf of zero priorities is still drawn from, and no sum overflows.
_WIDTH = 16
_RUNNING_SUMS = np.tri(_WIDTH)  # Multiplying by this is four times as fast as `cumsum` on short rows.
_MAX_PRODUCT_ROWS = 1024  # Beyond this, BLAS would wake threads that compete with the training step.


class PrioritizedQueues(SlotQueues):
    """Slot queues, each under a wide sum tree of priority ** exponent.

    An array of masses mirrors the array of slots, and is read in blocks of 16 cells. Within a segment,
    block 0 is the root, and cell i holds the sum of block i + 1. The cells for which no block is left hold
    the queue. Sums are recomputed and never adjusted, so a huge priority leaves no rounding error behind.

    Attributes:
        priority: By slot.
        largest: The largest priority seen, which new rows get.
    """

    _SMALLEST_SEGMENT = _WIDTH

    def __init__(self, exponent: float) -> None:
        super().__init__()
        self._exponent = exponent
        self._masses = np.zeros(0)
        self._blocks = self._masses.reshape(-1, _WIDTH)
        self._leaf, self._cell = np.zeros(0, np.int32), np.zeros(0, np.uint32)  # By slot.
        self.priority = np.zeros(0)
        self.largest = 1.0

    def sample(self, leaves: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        starts = self.start[leaves]
        roots, n_sums = starts // _WIDTH, self.size[leaves] // _WIDTH - 1
        cells = self._choose(roots, rng)
        while len(deeper := (cells < n_sums).nonzero()[0]):
            blocks = cells[deeper] + 1
            cells[deeper] = blocks * _WIDTH + self._choose(roots[deeper] + blocks, rng)
        return self._slots.take(starts + cells)

    def _choose(self, blocks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns a cell of each block. A threshold is below its total, so an empty cell is never chosen."""
        if len(blocks) > _MAX_PRODUCT_ROWS:
            return np.concatenate([self._choose(half, rng) for half in np.array_split(blocks, 2)])
        running = _RUNNING_SUMS @ self._blocks.take(blocks, 0).T
        passed = running <= rng.random(len(blocks)) * running[-1]
        return np.add.reduce(passed.view(np.uint8), 0, np.uint8).astype(np.int64)

    def probabilities(self, leaves: np.ndarray, slots: np.ndarray) -> np.ndarray:
        starts = self.start[leaves]
        return self._masses[starts + self._cell[slots]] / self._blocks.take(starts // _WIDTH, 0).sum(1)

    def push(self, leaf: int, slots: np.ndarray) -> None:
        self.priority = with_room(self.priority, int(slots.max()) + 1)
        self.priority[slots] = self.largest
        super().push(leaf, slots)

    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Sets the priorities of held slots. Of a slot's repeats, the last wins."""
        self.priority[slots] = priorities
        self.largest = float(priorities.max(initial=self.largest))
        starts, cells = self.start.take(self._leaf[slots]), self._cell[slots].astype(np.int64)
        self._masses[starts + cells] = self._weigh(slots)
        while len(below_root := (cells >= _WIDTH).nonzero()[0]):
            starts, blocks = starts[below_root], cells[below_root] // _WIDTH
            cells = blocks - 1
            self._masses[starts + cells] = self._blocks.take(starts // _WIDTH + blocks, 0).sum(1)

    def _weigh(self, slots: np.ndarray) -> np.ndarray:
        with np.errstate(over='ignore'):
            masses = self.priority[slots] ** self._exponent
        return np.minimum(np.maximum(masses, _MIN_MASS), _MAX_MASS)

    def _size_for(self, room: int) -> int:
        n_sums = -(-max(room - _WIDTH, 0) // (_WIDTH - 1))  # Each turns one cell into a block.
        return (1 + n_sums) * _WIDTH

    def _header(self, size: int) -> int:
        return size // _WIDTH - 1

    def _vacate(self, leaf: int, first: int, n: int) -> None:
        self._set_run(leaf, first, np.zeros(n))

    def _fill(self, leaf: int, first: int, slots: np.ndarray) -> None:
        super()._fill(leaf, first, slots)
        self._leaf, self._cell = (with_room(array, len(self.priority)) for array in (self._leaf, self._cell))
        cell = first - self.start.item(leaf)
        self._leaf[slots], self._cell[slots] = leaf, np.arange(cell, cell + len(slots))
        self._set_run(leaf, first, self._weigh(slots))

    def _set_run(self, leaf: int, first: int, masses: np.ndarray) -> None:
        """Sets the masses of neighbouring cells, and the sums above them."""
        self._masses[first : first + len(masses)] = masses
        start = self.start.item(leaf)
        cells, blocks = self._masses[start:], self._blocks[start // _WIDTH :]
        low, high = first - start, first - start + len(masses) - 1
        while high >= _WIDTH:
            low, high = max(low // _WIDTH - 1, 0), high // _WIDTH - 1
            cells[low : high + 1] = blocks[low + 1 : high + 2].sum(1)

    def _keep(self, in_use: np.ndarray, length: int) -> None:
        super()._keep(in_use, length)
        self._masses = with_room(self._masses[in_use], length, length)
        self._blocks = self._masses.reshape(-1, _WIDTH)


@configurable
def importance_weights(info: SampleInfo, beta: float) -> np.ndarray:
    """Returns `(table_size * probability) ** -beta`, scaled so that the largest on the last axis is 1.

    Sizes and probabilities are those within a leaf, so the weights undo the priorities and leave the
    hierarchy's balancing alone. A mixer's demonstrations are scaled apart from its other rows.
    """
    weights = (info.table_size * info.probability) ** -beta
    demonstration = info.key < 0
    if not np.count_nonzero(demonstration):
        return (weights / weights.max(-1, keepdims=True, initial=0)).astype(np.float32)
    largest = [
        weights.max(-1, keepdims=True, where=rows, initial=0) for rows in (demonstration, ~demonstration)
    ]
    return (weights / np.where(demonstration, *largest)).astype(np.float32)


@configurable
class LinearSchedule:
    """Maps a step count to a value that goes from `start` to `end` over `n_steps`, and stays there."""

    def __init__(self, start: float, end: float, n_steps: int) -> None:
        self._ends = [check_range(name, value, -np.inf) for name, value in (('start', start), ('end', end))]
        self._n_steps = check_count('n_steps', n_steps)

    def __call__(self, step: int) -> float:
        return float(np.interp(step, [0, self._n_steps], self._ends))
