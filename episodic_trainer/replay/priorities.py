"""Drawing a leaf's rows in proportion to their priorities, and correcting the bias of doing so."""

import numpy as np

from episodic_trainer.data.batches import SampleInfo
from episodic_trainer.data.config import configurable
from episodic_trainer.data.errors import check_count, check_range
from episodic_trainer.replay.queues import SlotQueues
from episodic_trainer.replay.storage import with_room

_MASS_RANGE = (1e-100, 1e100)  # A leaf of zero priorities is still drawn from, and no sum overflows.


class PrioritizedQueues(SlotQueues):
    """Slot queues under a sum tree of priority ** exponent.

    Node i of the tree is the sum of nodes 2i and 2i+1, and its second half mirrors the slot array.
    Sums are recomputed and never adjusted, so a huge priority leaves no rounding error behind.

    Attributes:
        priority: By slot.
        largest: The largest priority seen, which new rows get.
    """

    def __init__(self, exponent: float) -> None:
        super().__init__()
        self._exponent = exponent
        self._tree = np.zeros(2 * len(self._slots))
        self._position = np.zeros(0, np.int64)
        self.priority = np.zeros(0)
        self.largest = 1.0

    def draw(self, leaves: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        tree, first_leaf = self._tree, len(self._slots)
        nodes = self._roots(leaves)
        remaining = rng.random(len(leaves)) * tree[nodes]
        sizes = self.size[leaves]
        shared_levels = int(sizes.min()).bit_length() - 1
        for level in range(int(sizes.max()).bit_length() - 1):
            active = slice(None) if level < shared_levels else np.flatnonzero(nodes < first_leaf)
            left = nodes[active] * 2
            left_mass = tree[left]
            go_right = (remaining[active] >= left_mass) & (
                tree[left + 1] > 0
            )  # Rounding must not enter a void.
            remaining[active] -= left_mass * go_right
            nodes[active] = left + go_right
        return self._slots[nodes - first_leaf]

    def probabilities(self, leaves: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return self._tree[len(self._slots) + self._position[slots]] / self._tree[self._roots(leaves)]

    def push(self, leaf: int, slots: np.ndarray) -> None:
        self.priority = with_room(self.priority, int(slots.max()) + 1)
        self.priority[slots] = self.largest
        super().push(leaf, slots)

    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Sets the priorities of held slots. Of a slot's repeats, the last wins."""
        self.priority[slots] = priorities
        self.largest = float(priorities.max(initial=self.largest))
        self._weigh(self._position[slots], slots)

    def _roots(self, leaves: np.ndarray) -> np.ndarray:
        return (len(self._slots) + self.start[leaves]) // self.size[leaves]

    def _fill(self, positions: np.ndarray, slots: np.ndarray) -> None:
        super()._fill(positions, slots)
        self._position = with_room(self._position, len(self.priority))
        self._position[slots] = positions
        self._weigh(positions, slots)

    def _vacate(self, positions: np.ndarray) -> None:
        self._set_masses(positions, 0.0)

    def _weigh(self, positions: np.ndarray, slots: np.ndarray) -> None:
        with np.errstate(over='ignore'):
            self._set_masses(positions, (self.priority[slots] ** self._exponent).clip(*_MASS_RANGE))

    def _set_masses(self, positions: np.ndarray, masses: np.ndarray | float) -> None:
        if not len(positions):
            return
        tree, width = self._tree, len(self._slots)
        nodes = width + positions
        tree[nodes] = masses
        while width > 8 * len(nodes):
            nodes >>= 1
            width >>= 1
            tree[nodes] = tree[2 * nodes] + tree[2 * nodes + 1]
        self._sum_levels(width)  # Near the root, whole levels are cheaper than scattered nodes.

    def _sum_levels(self, width: int) -> None:
        """Recomputes every level above the one that is `width` nodes wide."""
        while width > 1:
            level = self._tree[width : 2 * width]
            np.add(level[::2], level[1::2], out=self._tree[width // 2 : width])
            width //= 2

    def _move(self, sources: np.ndarray, length: int) -> None:
        masses = self._tree[len(self._slots) + sources]
        super()._move(sources, length)
        self._tree = np.zeros(2 * length)
        self._tree[length : length + len(masses)] = masses
        self._sum_levels(length)
        held = np.flatnonzero(masses)
        self._position[self._slots[held]] = held


@configurable
def importance_weights(info: SampleInfo, beta: float) -> np.ndarray:
    """Returns `(table_size * probability) ** -beta`, scaled so that the largest on the last axis is 1.

    Sizes and probabilities are those within a leaf, so the weights undo the priorities and leave the
    hierarchy's balancing alone. A mixer's demonstrations are scaled apart from its other rows.
    """
    weights = (info.table_size * info.probability) ** -beta
    demonstration = info.key < 0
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
