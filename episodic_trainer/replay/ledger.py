"""All that a buffer knows about its rows, apart from what is in them."""

from typing import Any, Self

import numpy as np

from episodic_trainer.core.batches import SampleInfo
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.replay.hierarchy import BucketPath, Hierarchy
from episodic_trainer.replay.kernels.fields import COUNT, FIRST, SIZE, START, URGENCY, WIDTH
from episodic_trainer.replay.lazy_kernels import kernels
from episodic_trainer.replay.options import BufferOptions
from episodic_trainer.replay.priorities import PrioritizedQueues
from episodic_trainer.replay.queues import SlotQueues
from episodic_trainer.replay.storage import with_room

_MAX_SLIM_SERIAL = 2**32  # Serial numbers take 4 bytes a row until this many rows have been added.


class Ledger:
    """Gives each row a slot, a leaf and a number, and chooses the slots to draw and to use again.

    Attributes:
        n_rows, n_added: The rows held, which have the lowest slots, and those ever added.
    """

    def __init__(
        self, depth: int, options: BufferOptions, priority: np.ndarray | None = None, largest: float = 1.0
    ) -> None:
        self._capacity, self._by_age = options.capacity, options.eviction == 'oldest'
        self._hierarchy = Hierarchy(depth)
        self._queues = SlotQueues(self._hierarchy)
        if (exponent := options.priority_exponent) is not None:
            priority = np.zeros(0) if priority is None else priority
            self._queues = PrioritizedQueues(self._hierarchy, exponent, priority, largest)
        self._serial = np.zeros((0, 1), np.uint32)  # By slot: the number's low word, and any high one.
        self.n_rows = self.n_added = 0

    def numbers(self) -> np.ndarray:
        """Returns the number of the row in each slot."""
        words = self._serial[: self.n_rows]
        return words[:, 0] if words.shape[1] == 1 else words[:, 1].astype(np.int64) << 32 | words[:, 0]

    def bucket_sizes(self) -> dict[BucketPath, int]:
        hierarchy = self._hierarchy
        return {hierarchy.paths[x]: hierarchy.nodes.item(x, COUNT) for x in hierarchy.leaves().tolist()}

    def insert(self, path: BucketPath, n_new: int) -> np.ndarray:
        """Returns the slots for new rows of a leaf; only for the last ones, if those evict the first."""
        hierarchy, queues, n_free = self._hierarchy, self._queues, 0
        if self.n_rows < self._capacity:
            n_free = min(n_new, self._capacity - self.n_rows)
            self._serial = with_room(self._serial, self.n_rows + n_free, self._capacity)
            queues.reserve(self.n_rows + n_free, self._capacity)
        if self.n_added + n_new > _MAX_SLIM_SERIAL and self._serial.shape[1] == 1:
            self._serial = np.pad(self._serial, [(0, 0), (0, 1)])
        leaf, slots = hierarchy.bucket(path), np.empty(n_new, np.int64)
        arrays = hierarchy.nodes, queues.slots, queues.trees, self._serial, slots
        n, emptied, is_queued = kernels.eviction.insert(*arrays, self._by_age, leaf, n_free, self.n_added)
        self.n_rows += n_free
        self.n_added += n_new
        if n < n_new:
            slots = slots[:n]
        if emptied:
            hierarchy.prune(emptied)
        if not is_queued:
            queues.move(leaf, slots)
        return slots

    def sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Returns `n` draws as `kernels.draws` has them, with the slots first."""
        if not self.n_rows:
            raise UsageError('Cannot sample: the replay buffer is empty. Add rows or episodes first.')
        hierarchy, queues = self._hierarchy, self._queues
        return kernels.draws.sample(hierarchy.nodes, queues.slots, queues.trees, hierarchy.odds, n, rng)

    def describe(self, drawn: np.ndarray) -> SampleInfo:
        """Returns the info of what `sample` gave, of which only the slots then remain."""
        real = np.empty((2, drawn.shape[1]))
        kernels.draws.describe(self._hierarchy.nodes, self._queues.trees, self._serial, drawn, real)
        return SampleInfo(drawn[2], real[0], drawn[1], real[1])

    def update(self, keys: np.ndarray, priorities: np.ndarray) -> bool:
        """Sets priorities in one call, which Ctrl-C cannot split. If any is invalid, it returns false."""
        nodes, trees, climbs = self._hierarchy.nodes, self._queues.trees, np.empty((len(keys), 2), np.uint32)
        return kernels.draws.update(nodes, trees, self._serial, self.n_rows, keys, priorities, climbs)

    def get_state(self) -> dict[str, Any]:
        hierarchy, leaves = self._hierarchy, self._hierarchy.leaves()
        nodes = hierarchy.nodes[leaves]
        state = {
            'depth': hierarchy.depth,
            'serial': self.numbers().copy(),
            'paths': [hierarchy.paths[leaf] for leaf in leaves.tolist()],
            'counts': nodes[:, COUNT].copy(),
            'born': hierarchy.born[leaves],
            'slots': np.concatenate([np.zeros(0, np.int32), *map(self._queues.contents, leaves.tolist())]),
        }
        if trees := self._queues.trees:
            state |= {'priority': trees[1][: self.n_rows, 0].copy(), 'largest_priority': trees[3].item(1)}
            # The shapes of the sum trees decide which row a random number draws.
            state['segments'] = np.stack([nodes[:, SIZE], nodes[:, FIRST] - nodes[:, START]], 1)
        return state

    @classmethod
    def restored(cls, state: dict[str, Any], options: BufferOptions) -> Self:
        """Returns the ledger that a buffer's state describes."""
        if fault := _fault(state):
            raise DataError(f'The saved buffer is damaged: its {fault} do not fit the rest of it.')
        numbers, priority, segments = state['serial'], None, None
        if options.priority_exponent is not None:
            priority = (
                np.array(state['priority'], np.float64) if 'priority' in state else np.ones(len(numbers))
            )
            segments = state['segments'].tolist() if 'segments' in state else None
        ledger = cls(state['depth'], options, priority, state.get('largest_priority', 1.0))
        ledger.n_rows, ledger.n_added = len(numbers), int(state['n_added'])
        words = [numbers, numbers.astype(np.int64) >> 32] if ledger.n_added > _MAX_SLIM_SERIAL else [numbers]
        ledger._serial = np.stack(words, 1, dtype=np.uint32, casting='unsafe')
        hierarchy, start = ledger._hierarchy, 0
        leaves = zip(state['paths'], state['counts'].tolist(), state['born'].tolist(), strict=True)
        for index, (path, count, born) in enumerate(leaves):
            leaf, slots = hierarchy.bucket(tuple(path), born), state['slots'][start : start + count]
            start += count
            hierarchy.nodes[leaf, URGENCY] = -numbers.item(slots[0])
            kernels.eviction.count(hierarchy.nodes, leaf, count, ledger._by_age)
            ledger._queues.move(leaf, slots, *segments[index] if segments else ())
        return ledger


def _fault(state: dict[str, Any]) -> str:
    """Names the part of a state that no buffer can have written; '' if there is none."""
    n_rows, paths = len(state['serial']), set(map(tuple, state['paths']))
    if len(paths) != len(state['paths']) or any(len(path) != state['depth'] for path in paths):
        return 'buckets'
    counts = state['counts']
    if not _are_within(counts, (len(paths),), 1, n_rows) or counts.sum() != n_rows:
        return 'counts'
    if not _are_within(state['born'], (len(paths),), 1, 2**62):
        return 'ages'
    if not _are_within(state['serial'], (n_rows,), 0, min(state['n_added'], 2**62) - 1):
        return 'row numbers'
    if not _are_within(state['slots'], (n_rows,), 0, n_rows - 1):
        return 'slots'
    is_held = np.zeros(n_rows, bool)
    is_held[state['slots']] = True
    if not is_held.all():
        return 'slots'
    if 'priority' in state:
        priority = np.append(state['priority'], state['largest_priority'])
        if len(priority) != n_rows + 1 or not 0 <= priority.min() <= priority.max() < np.inf:
            return 'priorities'
    if 'segments' in state:
        if not _are_within(state['segments'], (len(paths), 2), 0, 2**40):
            return 'sum trees'
        sizes, offsets = state['segments'].T
        fits = (
            (sizes // WIDTH - 1 <= offsets) & (offsets + counts <= sizes) & (sizes <= 2 * counts + 4 * WIDTH)
        )
        if (sizes % WIDTH).any() or not fits.all():
            return 'sum trees'
    return ''


def _are_within(numbers: np.ndarray, shape: tuple[int, ...], low: int, high: int) -> bool:
    if numbers.shape != shape or numbers.dtype.kind not in 'iu':
        return False
    return not numbers.size or low <= int(numbers.min()) <= int(numbers.max()) <= high
