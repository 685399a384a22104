"""The replay buffer."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.batches import ReplaySample, SampleInfo
from episodic_trainer.core.errors import UsageError, check_choice, check_count
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import misfits
from episodic_trainer.replay.eviction import EVICTIONS
from episodic_trainer.replay.hierarchy import PLAIN_KEYS, BucketPath, Hierarchy, bucket_key
from episodic_trainer.replay.options import MAX_CAPACITY, BufferOptions
from episodic_trainer.replay.origins import Origins, Refill
from episodic_trainer.replay.priorities import PrioritizedQueues
from episodic_trainer.replay.queues import SlotQueues
from episodic_trainer.replay.row_layout import RowLayout
from episodic_trainer.replay.sources import Source, flat_priorities
from episodic_trainer.replay.storage import Storage, with_room
from episodic_trainer.support.archive import Path, Saveable
from episodic_trainer.support.held_signals import held_signals
from episodic_trainer.support.versions import check_version

_STATE_VERSION = 2
_MAX_SLIM_SERIAL = 2**32  # Serial numbers take 4 bytes a row until this many rows have been added.


@configurable
class HierarchicalReplayBuffer(Source, Saveable):
    """Rows in a tree of buckets, drawn so that siblings are equally likely whatever their sizes.

    A draw picks uniformly among the non-empty children at each level, and then among the leaf's rows,
    with replacement. Threads may share a buffer.

    Args:
        datapoint_signature: A pytree of `TensorSignature`s for one row, or `None` to take it from the
            first rows added.
        capacity: The most rows that the whole buffer holds. Memory is taken as rows arrive.
        hierarchy_depth: The number of keys that name a bucket.
        seed: Of the draws.
        eviction: Which row a full buffer drops for each new one. 'fullest' counts the new row, descends
            through the fullest child at each level and drops that leaf's oldest. 'oldest' drops the
            oldest of all.
        priority_exponent: If set, a leaf's rows are drawn in proportion to priority ** this.
        directory: If set, rows are kept in scratch files there.
        memory_limit: With `directory`, the bytes of rows up to which they stay in memory.
        compression: 'lz4' keeps leaves of 256 bytes a row or more, such as images, compressed in memory.

    Attributes:
        n_added: The rows ever added. Rows are numbered from 0 in the order of their arrival.
    """

    _archive_kind = 'replay buffer'

    def __init__(
        self,
        datapoint_signature: PyTree,
        capacity: int,
        hierarchy_depth: int,
        seed: int | None = None,
        *,
        eviction: str = 'fullest',
        priority_exponent: float | None = None,
        directory: Path | None = None,
        memory_limit: int = 0,
        compression: str | None = None,
    ) -> None:
        super().__init__(seed)
        self._options = BufferOptions(
            capacity, eviction, priority_exponent, directory, memory_limit, compression
        )
        self.capacity, self.priority_exponent = self._options.capacity, priority_exponent
        self.hierarchy_depth = check_count('hierarchy_depth', hierarchy_depth, 0)
        self._eviction_kind = EVICTIONS[check_choice('eviction', eviction, EVICTIONS)]
        self._lock = threading.RLock()
        layout = RowLayout(datapoint_signature)
        if datapoint_signature is not None and not layout.signatures:
            raise UsageError('datapoint_signature holds no TensorSignature.')
        self._start(layout, Storage(layout.signatures, self._options))

    def _start(self, layout: RowLayout, storage: Storage) -> None:
        self._layout, self._storage = layout, storage
        self.origins = Origins(layout)
        self._hierarchy = Hierarchy(self.hierarchy_depth)
        exponent = self.priority_exponent
        self._queues = SlotQueues() if exponent is None else PrioritizedQueues(exponent)
        self._eviction = self._eviction_kind(self._hierarchy, self._queues)
        self._serial: np.ndarray = np.zeros(0, np.uint32)  # By slot.
        self.n_added = 0

    def __len__(self) -> int:
        return self._hierarchy.root.count

    @property
    def datapoint_signature(self) -> PyTree:
        """The signature of one row."""
        return self._layout.tree

    @property
    def row_bytes(self) -> int:
        """The size of one row, uncompressed."""
        return self._storage.row_bytes

    def bucket_sizes(self) -> dict[BucketPath, int]:
        """Returns the number of rows in each leaf, by its keys."""
        with self._lock:
            return {leaf.path: leaf.count for leaf in self._hierarchy.root.leaves()}

    def statistics(self) -> dict[str, int]:
        """Returns, of one instant, the 'rows' held and those ever 'added'."""
        with self._lock:
            return {'rows': len(self), 'added': self.n_added}

    def check(self, *additions: PyTree) -> int:
        """Raises what adding these stacks of rows in turn would, and adds none. Returns how many rows."""
        layout = self._layout if self._layout.signatures else RowLayout.of_rows(additions[0])
        return sum(len(layout.flatten(stacked)[0]) for stacked in additions)

    def add(self, stacked: PyTree, buckets: Sequence[Any] = ()) -> None:
        """Copies in rows, as if one at a time. After an error or Ctrl-C, the buffer has all or none.

        Args:
            stacked: A pytree of `[N, ...]` arrays.
            buckets: One key for each level, shared by all these rows.
        """
        path = self.check_buckets(buckets)
        with self._lock, held_signals:
            layout = self._layout if self._layout.signatures else RowLayout.of_rows(stacked)
            columns = layout.flatten(stacked)
            if layout is not self._layout:
                self._start(layout, Storage(layout.signatures, self._options))
            if len(columns[0]):
                self._insert(columns, path)

    def add_all(self, additions: Sequence[tuple[PyTree, Sequence[Any]]]) -> None:
        """Adds several `(stacked, buckets)` pairs, all or none."""
        if len(additions) == 1:
            self.add(*additions[0])
        elif additions:
            self.check(*(stacked for stacked, _ in additions))
            for _, buckets in additions:
                self.check_buckets(buckets)
            with held_signals:
                for stacked, buckets in additions:
                    self.add(stacked, buckets)

    def check_buckets(self, buckets: Sequence[Any]) -> Sequence[Hashable]:
        """Checks a bucket's keys, and returns them as plain values."""
        if not isinstance(buckets, (list, tuple, np.ndarray)) or len(buckets) != self.hierarchy_depth:
            raise UsageError(
                f'buckets must be a list of {self.hierarchy_depth} keys, one for each level, but it is '
                f'{buckets!r}.'
            )
        if not self.hierarchy_depth or PLAIN_KEYS.issuperset(map(type, buckets)):
            return buckets
        return [bucket_key(key, f'buckets[{level}]') for level, key in enumerate(buckets)]

    def _insert(self, columns: list[np.ndarray], path: Sequence[Hashable]) -> None:
        n_new, n_held = len(columns[0]), self._hierarchy.root.count
        n_free = min(n_new, self.capacity - n_held)
        if n_free:
            self._storage.reserve(n_held + n_free)
            self._serial = with_room(self._serial, n_held + n_free, self.capacity)
        if self.n_added + n_new > _MAX_SLIM_SERIAL:
            self._serial = self._serial.astype(np.int64, copy=False)

        leaf, parts = self._eviction.make_room(path, n_free, n_new - n_free, self._serial)
        if n_free:
            parts.append(np.arange(n_held, n_held + n_free))
        slots = np.concatenate(parts, dtype=np.int64) if len(parts) > 1 else parts[0].astype(np.int64)
        if len(slots) < n_new:  # The later of these rows have evicted the earlier.
            columns = [rows[-len(slots) :] for rows in columns]
        for index, column in enumerate(self._storage.columns):
            column.write(slots, columns[index])
        self.n_added += n_new
        first = self.n_added - len(slots)
        self._serial[slots] = np.arange(first, self.n_added, dtype=self._serial.dtype)
        self._queues.push(leaf.number, slots)
        if leaf.count == len(slots):
            self._eviction.note_start(leaf, first)

    def _sample_slots(self, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        if not self._hierarchy.root.count:
            raise UsageError('Cannot sample: the replay buffer is empty. Add rows or episodes first.')
        leaves = self._hierarchy.sample(n, rng)
        return leaves, self._queues.sample(leaves, rng).astype(np.int64)

    def _read(self, slots: np.ndarray) -> PyTree:
        return self._layout.unflatten([column.read(slots) for column in self._storage.columns])

    def _keys(self, slots: np.ndarray) -> np.ndarray:
        return (self._serial[slots].astype(np.int64) & MAX_CAPACITY) << 32 | slots

    def draw_rows(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> PyTree:
        with self._lock:
            return self._read(self._sample_slots(n_batches * batch_size, rng)[1])

    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> ReplaySample:
        with self._lock:
            queues = self._queues
            leaves, slots = self._sample_slots(n_batches * batch_size, rng)
            priority = (
                queues.priority[slots] if isinstance(queues, PrioritizedQueues) else np.ones(len(slots))
            )
            info = SampleInfo(
                self._keys(slots), queues.probabilities(leaves, slots), queues.count[leaves], priority
            )
            return ReplaySample(info, self._read(slots))

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets the priorities of drawn rows, ignoring the keys of rows that have since been evicted."""
        keys, priorities = flat_priorities(keys, priorities)
        with self._lock, held_signals:
            if not isinstance(self._queues, PrioritizedQueues):
                raise UsageError(
                    'This buffer draws uniformly. Build it with priority_exponent to use priorities.'
                )
            slots = keys & MAX_CAPACITY
            held = slots < len(self)
            held[held] = self._keys(slots[held]) == keys[held]
            self._queues.update(slots[held], priorities[held])

    def scan(self, max_rows: int, since: int = 0) -> Iterator[PyTree]:
        """Yields every row numbered `since` or later once, in cross-sections of at most `max_rows`."""
        return self.snapshot(max_rows, since)[1]

    def snapshot(self, max_rows: int, since: int = 0) -> tuple[int, Iterator[PyTree]]:
        """Returns `n_added`, and a `scan` of the rows up to it."""

        def read(part: np.ndarray) -> PyTree:
            with self._lock:
                return self._read(part)

        with self._lock:
            slots = np.flatnonzero(self._serial[: len(self)] >= since)
            n_parts = -(-len(slots) // max_rows)
            return self.n_added, (read(slots[part::n_parts]) for part in range(n_parts))

    def save(self, path: Path) -> None:
        with self._lock:
            super().save(path)

    def get_state(self) -> dict[str, Any]:
        """Returns the state. It shares the rows' memory, so save it before adding more."""
        columns = [column.get_state(0, len(self)) for column in self._storage.columns]
        return self._bookkeeping() | {'columns': columns}

    def lean_state(self) -> dict[str, Any] | None:
        """Returns the state without the rows of `origins`, for `refill`; `None` if it would lack no row."""
        return self.origins.lean(self._bookkeeping(), self._storage) if self.origins.lots else None

    def refill(self, lean_state: dict[str, Any]) -> Refill:
        """Begins to put a whole state together. The buffer stays as it is."""
        layout = self._layout_for(lean_state)
        return Refill(lean_state, layout, Storage(layout.signatures, self._options))

    def _bookkeeping(self) -> dict[str, Any]:
        queues, n_rows = self._queues, len(self)
        leaves = list(self._hierarchy.root.leaves())
        numbers = [leaf.number for leaf in leaves]
        state = {
            'version': _STATE_VERSION,
            'signature': self._layout.tree,
            'depth': self.hierarchy_depth,
            'n_added': self.n_added,
            'rng': self._rng.bit_generator.state,
            'serial': self._serial[:n_rows],
            'paths': [leaf.path for leaf in leaves],
            'counts': queues.count[numbers],
            'born': self._hierarchy.born[numbers],
            'slots': np.concatenate([np.zeros(0, np.int32), *map(queues.contents, numbers)]),
        }
        if isinstance(queues, PrioritizedQueues):
            state |= {'priority': queues.priority[:n_rows], 'largest_priority': queues.largest}
            # The shapes of the sum trees decide which row a random number draws.
            state['segments'] = np.stack([queues.size, queues.first - queues.start], 1)[numbers]
        return state

    def _layout_for(self, state: dict[str, Any]) -> RowLayout:
        saved = RowLayout(state['signature'])
        layout = self._layout if self._layout.signatures else saved
        if saved.signatures and layout.describe() != saved.describe():
            if different := misfits(layout.describe(), saved.describe()):
                raise UsageError(f'The saved rows do not fit this buffer: {different}.')
            return saved
        return layout

    def set_state(self, state: dict[str, Any]) -> None:
        version = state.get('version', 1)
        check_version('The saved buffer', version, _STATE_VERSION)
        if version == 1:
            state = state | {'counts': state['leaves'][:, 0], 'born': state['leaves'][:, 3]}
        layout, n_rows, refill = self._layout_for(state), len(state['serial']), state.get('refill')
        if state['depth'] != self.hierarchy_depth or n_rows > self.capacity:
            raise UsageError(
                f'The saved buffer has {n_rows} rows under {state["depth"]} levels, but this one has a '
                f'capacity of {self.capacity} and {self.hierarchy_depth} levels. Build it as the saved one '
                'was.'
            )
        storage = refill.storage if refill else Storage(layout.signatures, self._options)
        if n_rows and not refill:
            columns = dict(zip(RowLayout(state['signature']).describe(), state['columns'], strict=True))
            storage.load([columns[name] for name in layout.describe()], n_rows)
        with self._lock, held_signals:
            self._start(layout, storage)
            if refill:
                self.origins = refill.origins
            self.n_added = state['n_added']
            self._serial = np.array(
                state['serial'], np.int64 if self.n_added > _MAX_SLIM_SERIAL else np.uint32
            )
            self._rng.bit_generator.state = state['rng']
            segments = None
            if isinstance(self._queues, PrioritizedQueues):
                segments = state['segments'].tolist() if 'segments' in state else None
                self._queues.priority = np.array(state.get('priority', np.ones(n_rows)))
                self._queues.largest = state.get('largest_priority', 1.0)
            start = 0
            leaves = zip(state['paths'], state['counts'].tolist(), state['born'].tolist(), strict=True)
            for index, (path, count, born) in enumerate(leaves):
                leaf = self._hierarchy.leaf(path, born)
                slots = state['slots'][start : start + count]
                start += count
                leaf.change_count(count)
                self._queues.place(leaf.number, slots, *segments[index] if segments else ())
                self._eviction.note_start(leaf, self._serial.item(slots[0]))


@configurable
class UniformReplayBuffer(HierarchicalReplayBuffer):
    """The buffer without a hierarchy: a queue of the latest rows. It takes the same options."""

    def __init__(
        self,
        datapoint_signature: PyTree,
        capacity: int,
        seed: int | None = None,
        *,
        eviction: str = 'fullest',
        priority_exponent: float | None = None,
        directory: Path | None = None,
        memory_limit: int = 0,
        compression: str | None = None,
    ) -> None:
        options = BufferOptions(capacity, eviction, priority_exponent, directory, memory_limit, compression)
        super().__init__(datapoint_signature, hierarchy_depth=0, seed=seed, **vars(options))
