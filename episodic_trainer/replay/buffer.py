"""The replay buffer."""

import secrets
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.batches import ReplaySample
from episodic_trainer.core.errors import UsageError, check_choice, check_count
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import misfits
from episodic_trainer.replay.hierarchy import PLAIN_KEYS, BucketPath, bucket_key
from episodic_trainer.replay.ledger import Ledger
from episodic_trainer.replay.options import BufferOptions
from episodic_trainer.replay.origins import Origins, Refill
from episodic_trainer.replay.row_layout import RowLayout
from episodic_trainer.replay.saved_rows import APART_VERSION, Lineage, TracedCount, load_rows
from episodic_trainer.replay.sources import Source, invalid_priorities, paired_priorities
from episodic_trainer.replay.storage import Storage, unjoined_rows
from episodic_trainer.support.archive import Path, Saveable
from episodic_trainer.support.held_signals import held_signals
from episodic_trainer.support.versions import check_version

ColumnAdder = Callable[[list[np.ndarray], Sequence[Hashable]], bool]

_STATE_VERSION = 2


@configurable
class HierarchicalReplayBuffer(Source, Saveable):
    """A replay buffer whose rows lie in a tree of buckets, which are sampled equally whatever their sizes.

    Sampling picks uniformly among the non-empty children at each level, and then among the rows of the bucket
    that it reaches, with replacement. Threads may share a buffer.

    Args:
        datapoint_signature: A pytree of `TensorSignature`s for one row, or `None` to take it from the first
            rows added.
        capacity: The most rows that the whole buffer holds. Memory is allocated as rows arrive.
        hierarchy_depth: The number of levels, and so of the keys that name a bucket. With 0 there is one
            bucket.
        seed: The seed of `sample` and `sample_with_info`; `None` for a random one.
        eviction: Which row a full buffer drops for each new one. 'fullest' descends through the fullest child
            at each level, counting the new row, and drops that bucket's oldest row. 'oldest' drops the oldest
            of all.
        priority_exponent: If set, a bucket's rows are sampled in proportion to
            `priority ** priority_exponent`, and a new row gets the largest priority seen. `None` samples them
            uniformly.
        directory: A folder in which to keep the rows in scratch files; `None` keeps them in memory.
        memory_limit: With `directory`, the rows stay in memory until they exceed this many bytes.
        compression: 'lz4' compresses, in memory, each leaf that takes 256 bytes a row or more, such as a
            picture. `None` compresses nothing.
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
        check_choice('eviction', eviction, ('fullest', 'oldest'))
        self._lock = threading.RLock()
        layout = RowLayout(datapoint_signature)
        if datapoint_signature is not None and not layout.signatures:
            raise UsageError('datapoint_signature holds no TensorSignature.')
        self._ledger = Ledger(self.hierarchy_depth, self._options)
        self._lineage = Lineage(secrets.randbits(63), None)
        self._start(layout, Storage(layout.signatures, self._options))

    def _start(self, layout: RowLayout, storage: Storage) -> None:
        self._layout, self._storage = layout, storage
        self.origins = Origins(layout)

    def __len__(self) -> int:
        return self._ledger.n_rows

    @property
    def n_added(self) -> int:
        """The rows ever added. Rows are numbered from 0 in the order of their arrival."""
        return self._ledger.n_added

    @n_added.setter
    def n_added(self, count: int) -> None:
        with self._lock:  # Eviction, keys and checkpoints rely on no number being given twice.
            self._ledger.n_added = check_count('n_added', count, self._ledger.n_added)

    @property
    def datapoint_signature(self) -> PyTree:
        """The signature of one row."""
        return self._layout.tree

    @property
    def row_bytes(self) -> int:
        """The size of one row, uncompressed."""
        return self._storage.row_bytes

    def bucket_sizes(self) -> dict[BucketPath, int]:
        """Returns the number of rows in each bucket, by its keys."""
        with self._lock:
            return self._ledger.bucket_sizes()

    def statistics(self) -> dict[str, int]:
        """Returns the number of 'rows' held and of those ever 'added', both read at the same instant."""
        with self._lock:
            return {'rows': len(self), 'added': self.n_added}

    def check(self, *additions: PyTree) -> int:
        """Checks rows as `add` would, without adding them, and returns how many there are.

        Args:
            *additions: Pytrees of `[N, ...]` arrays, each as it would be given to `add`.
        """
        layout = self._layout if self._layout.signatures else RowLayout.of_rows(additions[0])
        return sum(len(layout.flatten(stacked)[0]) for stacked in additions)

    def add(self, stacked: PyTree, buckets: Sequence[Any] = ()) -> None:
        """Copies in rows, as if one at a time. After an error or Ctrl-C, the buffer has all or none.

        Args:
            stacked: The N rows, as a pytree of `[N, ...]` arrays.
            buckets: The keys of their bucket, one for each level. A key is a number, a string, `None` or a
                tuple of them.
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
        """Adds a list of `additions`, each a `(stacked, buckets)` pair. After an error, it has added none."""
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
        """Checks the keys that `add` takes as `buckets`, and returns them as plain Python values."""
        if not isinstance(buckets, (list, tuple, np.ndarray)) or len(buckets) != self.hierarchy_depth:
            raise UsageError(
                f'buckets must be a list of {self.hierarchy_depth} keys, one for each level, but it is '
                f'{buckets!r}.'
            )
        if not self.hierarchy_depth or PLAIN_KEYS.issuperset(map(type, buckets)):
            return buckets
        return [bucket_key(key, f'buckets[{level}]') for level, key in enumerate(buckets)]

    def _insert(self, columns: list[np.ndarray], path: Sequence[Hashable]) -> None:
        ledger, n_new = self._ledger, len(columns[0])
        if ledger.n_rows < self.capacity:
            self._storage.reserve(min(ledger.n_rows + n_new, self.capacity))
        slots = ledger.insert(tuple(path), n_new)
        if len(slots) < n_new:  # The later of these rows have evicted the earlier.
            columns = [rows[-len(slots) :] for rows in columns]
        for index, column in enumerate(self._storage.columns):
            column.write(slots, columns[index])

    def _read(self, slots: np.ndarray) -> PyTree:
        return self._layout.unflatten([column.read(slots) for column in self._storage.columns])

    def draw_rows(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> PyTree:
        with self._lock:
            return self._read(self._ledger.sample(n_batches * batch_size, rng)[0])

    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> ReplaySample:
        with self._lock:
            drawn = self._ledger.sample(n_batches * batch_size, rng)
            rows = self._read(drawn[0])  # First, so that an update finds the rest in the cache.
            return ReplaySample(self._ledger.describe(drawn), rows)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets the priorities of sampled rows. The keys of rows that have since been evicted are ignored.

        Args:
            keys: The rows' `SampleInfo.key`.
            priorities: The new priority for each key, or one for all. They must be finite and not negative.
        """
        keys, priorities = paired_priorities(keys, priorities)
        if self.priority_exponent is None:
            raise UsageError(
                'This buffer draws uniformly. Build it with priority_exponent to use priorities.'
            )
        with self._lock:
            if not self._ledger.update(keys, priorities):
                raise invalid_priorities(priorities)

    def scan(self, max_rows: int, since: int = 0) -> Iterator[PyTree]:
        """Yields each stored row once, in stacks that are each spread evenly over the buffer.

        Args:
            max_rows: The most rows in one stack.
            since: An earlier value of `n_added`. Only the rows that were added since then are included.
        """
        return self.snapshot(max_rows, since)[1]

    def snapshot(self, max_rows: int, since: int = 0) -> tuple[int, Iterator[PyTree]]:
        """Returns `n_added`, and a `scan` of the rows that had been added by then.

        Args:
            max_rows: The most rows in one stack.
            since: An earlier value of `n_added`. Only the rows that were added since then are included.
        """

        def read(part: np.ndarray) -> PyTree:
            with self._lock:
                return self._read(np.ascontiguousarray(part))

        with self._lock:
            slots = np.flatnonzero(self._ledger.numbers() >= since)
            n_parts = -(-len(slots) // max_rows)
            return self.n_added, (read(slots[part::n_parts]) for part in range(n_parts))

    def save(self, path: Path) -> None:
        with self._lock:
            super().save(path)

    def get_state(self) -> dict[str, Any]:
        """Returns the state. It shares the rows' memory, so save it before adding more."""
        with self._lock:
            n_added = TracedCount(self.n_added)
            n_added.lineage = self._lineage
            return {
                'version': _STATE_VERSION,
                'signature': self._layout.tree,
                'rng': self._rng.bit_generator.state,
                **self._ledger.get_state(),
                'n_added': n_added,
                'columns': [column.get_state(len(self)) for column in self._storage.columns],
            }

    def lean_state(self) -> dict[str, Any] | None:
        """Returns the state without the rows that can be made again from files; `None` if there are none.

        A run's checkpoints hold such a state, and `refill` completes it.
        """
        with unjoined_rows():
            return self.origins.lean(self.get_state()) if self.origins.lots else None

    def refill(self, lean_state: dict[str, Any]) -> Refill:
        """Returns an object that completes a `lean_state` with the missing rows. The buffer is unchanged."""
        layout = self._layout_for(lean_state)
        return Refill(lean_state, layout, Storage(layout.signatures, self._options))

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
        check_version('The saved buffer', version, APART_VERSION)
        if version == 1:
            state = state | {'counts': state['leaves'][:, 0], 'born': state['leaves'][:, 3]}
        layout, n_rows, refill = self._layout_for(state), len(state['serial']), state.get('refill')
        if 'lots' in state and not refill:
            raise UsageError('The saved buffer lacks the rows that came from files. Resume its run.')
        if state['depth'] != self.hierarchy_depth or n_rows > self.capacity:
            raise UsageError(
                f'The saved buffer has {n_rows} rows under {state["depth"]} levels, but this one has a '
                f'capacity of {self.capacity} and {self.hierarchy_depth} levels. Build it as the saved one '
                'was.'
            )
        ledger = Ledger.restored(state, self._options)
        storage = refill.storage if refill else Storage(layout.signatures, self._options)
        if not refill:
            load_rows(state, layout, storage)
        with self._lock, held_signals:
            self._rng.bit_generator.state = state['rng']
            self._ledger = ledger
            self._lineage = Lineage(
                secrets.randbits(63), state['stored'].token if 'stored' in state else None
            )
            self._start(layout, storage)
            if refill:
                self.origins = refill.origins


@configurable
class UniformReplayBuffer(HierarchicalReplayBuffer):
    """A replay buffer without a hierarchy: a queue of the latest rows, sampled with replacement.

    Args:
        datapoint_signature: A pytree of `TensorSignature`s for one row, or `None` to take it from the first
            rows added.
        capacity: The most rows that the buffer holds. Memory is allocated as rows arrive.
        seed: The seed of `sample` and `sample_with_info`; `None` for a random one.
        eviction: 'fullest' or 'oldest'. Without a hierarchy, both drop the oldest row.
        priority_exponent: If set, rows are sampled in proportion to `priority ** priority_exponent`, and a
            new row gets the largest priority seen. `None` samples them uniformly.
        directory: A folder in which to keep the rows in scratch files; `None` keeps them in memory.
        memory_limit: With `directory`, the rows stay in memory until they exceed this many bytes.
        compression: 'lz4' compresses, in memory, each leaf that takes 256 bytes a row or more, such as a
            picture. `None` compresses nothing.
    """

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


def column_adder(store: Any, signature: PyTree) -> ColumnAdder | None:
    """Returns a quicker `add`, if the store is a plain buffer whose rows have this `signature`'s columns.

    That takes checked columns and plain keys, and says whether it is still quicker: until a `set_state`.
    """
    if type(store) not in (HierarchicalReplayBuffer, UniformReplayBuffer):
        return None
    layout = store._layout
    if [*layout.describe().items()] != [*RowLayout(signature).describe().items()]:
        return None

    def add(columns: list[np.ndarray], path: Sequence[Hashable]) -> bool:
        with store._lock, held_signals:
            if store._layout is not layout or not len(columns[0]):
                store.add(layout.unflatten(columns), path)
                return False
            store._insert(columns, path)
            return True

    return add
