"""Drawing a leaf's rows in proportion to their priorities, and correcting the bias of doing so."""

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.batches import SampleInfo
from episodic_trainer.core.errors import check_count, check_range
from episodic_trainer.replay.hierarchy import Hierarchy
from episodic_trainer.replay.kernels.fields import WIDTH
from episodic_trainer.replay.lazy_kernels import kernels
from episodic_trainer.replay.queues import SlotQueues
from episodic_trainer.replay.storage import with_room


class PrioritizedQueues(SlotQueues):
    """Slot queues, each under a wide sum tree of priority ** exponent.

    An array of masses mirrors the array of slots, and is read in blocks of 16 cells. Within a segment,
    block 0 is the root, and cell i holds the sum of block i + 1. The cells for which no block is left hold
    the queue. Sums are recomputed and never adjusted, so a huge priority leaves no rounding error behind.

    Args:
        priority: By slot.
        largest: The largest priority seen, which new rows get.
    """

    def __init__(self, hierarchy: Hierarchy, exponent: float, priority: np.ndarray, largest: float) -> None:
        super().__init__(hierarchy)
        self.trees = np.zeros((0, WIDTH)), None, None, np.array([exponent, largest], np.float64)
        self._hold(np.stack([priority, np.zeros(len(priority))], 1))

    def reserve(self, n_slots: int, capacity: int) -> None:
        if n_slots > len(self.trees[1]):
            self._hold(with_room(self.trees[1], n_slots, capacity))

    def _hold(self, records: np.ndarray) -> None:
        self.trees = self.trees[0], records, records.view(np.uint32), self.trees[3]

    def _header(self, size: int) -> int:
        return size // WIDTH - 1

    def _keep(self, in_use: np.ndarray, length: int) -> None:
        super()._keep(in_use, length)
        n_blocks = length // WIDTH
        self.trees = with_room(self.trees[0][in_use[::WIDTH]], n_blocks, n_blocks), *self.trees[1:]


@configurable
def importance_weights(info: SampleInfo, beta: float) -> np.ndarray:
    """Returns `(table_size * probability) ** -beta`, scaled so that the largest on the last axis is 1.

    Sizes and probabilities are those within a bucket, so the weights undo the priorities and leave the
    hierarchy's balancing alone. A mixer's demonstrations are scaled apart from its other rows.

    Args:
        info: The `SampleInfo` of a batch, or of `[n_steps, batch_size]` rows.
        beta: How much of the priorities' bias to correct, from 0 (none) to 1 (all).
    """
    keys, chances, sizes = np.asarray(info.key), np.asarray(info.probability), np.asarray(info.table_size)
    if not keys.shape == chances.shape == sizes.shape:
        keys, chances, sizes = map(np.array, np.broadcast_arrays(keys, chances, sizes))
    weights = np.empty(keys.shape, np.float32)
    if keys.size:
        batches = weights.reshape(-1, keys.shape[-1])
        kernels.draws.weights(keys.ravel(), chances.ravel(), sizes.ravel(), float(beta), batches)
    return weights


@configurable
class LinearSchedule:
    """A function of the step count that moves linearly from one value to another, and then stays there.

    Args:
        start: The value at step 0.
        end: The value from step `n_steps` on.
        n_steps: How many steps the change takes.
    """

    def __init__(self, start: float, end: float, n_steps: int) -> None:
        self._ends = [check_range(name, value, -np.inf) for name, value in (('start', start), ('end', end))]
        self._n_steps = check_count('n_steps', n_steps)

    def __call__(self, step: int) -> float:
        """Returns the value at this `step`, counted from 0."""
        return float(np.interp(step, [0, self._n_steps], self._ends))
