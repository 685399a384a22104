"""The replay buffer as a service, which many processes share."""

import contextlib
import copy
import functools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import ReplaySample
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.replay.buffer import HierarchicalReplayBuffer
from episodic_trainer.replay.options import BufferOptions
from episodic_trainer.replay.row_layout import RowLayout
from episodic_trainer.replay.service.actor import RemoteServer
from episodic_trainer.replay.service.limiter import Limiter
from episodic_trainer.replay.service.outbox import Outbox
from episodic_trainer.replay.sources import Source, flat_priorities
from episodic_trainer.support.archive import Path, Saveable


@configurable
class ReplayService(Source, Saveable):
    """A `HierarchicalReplayBuffer` in a Ray actor, with the same methods and a samples-per-insert limiter.

    ```python
    with ReplayService(signature, capacity, min_size=1000) as service:
        collectors = [collect.remote(service) for _ in range(8)]  # Each calls service.add(rows).
        rows = service.sample(256)
    ```

    This object is a handle: it pickles, and threads may share it. Each call is carried out whole or not at
    all. The service lasts until the handle that started it is closed, or its process ends.

    Args:
        datapoint_signature: A pytree of `TensorSignature`s for one row, or `None` to take it from the first
            rows added.
        capacity: The most rows that the whole buffer holds. Memory is allocated as rows arrive.
        hierarchy_depth: The number of levels, and so of the keys that name a bucket. With 0 there is one
            bucket.
        seed: The seed of `sample` and `sample_with_info`; `None` for a random one.
        eviction: Which row a full buffer drops: 'fullest' or 'oldest', as in `HierarchicalReplayBuffer`.
        priority_exponent: If set, a bucket's rows are sampled in proportion to
            `priority ** priority_exponent`, and a new row gets the largest priority seen. `None` samples them
            uniformly.
        directory: A folder on the actor's node in which to keep the rows in scratch files; `None` keeps them
            in memory.
        memory_limit: With `directory`, the rows stay in memory until they exceed this many bytes.
        compression: 'lz4' compresses, in memory, each leaf that takes 256 bytes a row or more, such as a
            picture. `None` compresses nothing.
        min_size: Sampling waits until this many rows have been added. With 0, sampling an empty buffer raises
            an error.
        samples_per_insert: If set, adding and sampling wait as needed to keep the rows sampled near this many
            for each row added beyond `min_size`. It needs a `tolerance`.
        tolerance: How far the number of rows sampled may stray from that ratio. `samples_per_insert` times
            the rows of a few long episodes is a good start.
        timeout: The seconds that a call waits for the limiter before it raises `LimiterTimeoutError`. A
            service that is silent for as long, and at least 20 s, gives a `ServiceGoneError`.
        name: The name under which other programs find the service with `ReplayService.attach`.
        address: The address of the Ray cluster. `None` uses the cluster that is connected, or else starts a
            local one.
        actor_options: Ray's options for the actor, such as `{'resources': {'big_memory': 1}}`. By default the
            actor runs on this node and reserves no CPU.

    Attributes:
        timeout: The timeout in seconds. It can be set at any time, and applies to this handle only.
    """

    _archive_kind = HierarchicalReplayBuffer._archive_kind

    def __init__(
        self,
        datapoint_signature: PyTree = None,
        capacity: int = 1_000_000,
        hierarchy_depth: int = 0,
        seed: int | None = None,
        *,
        eviction: str = 'fullest',
        priority_exponent: float | None = None,
        directory: Path | None = None,
        memory_limit: int = 0,
        compression: str | None = None,
        min_size: int = 0,
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
        timeout: float = 60.0,
        name: str | None = None,
        address: str | None = None,
        actor_options: dict[str, Any] | None = None,
    ) -> None:
        options = BufferOptions(capacity, eviction, priority_exponent, directory, memory_limit, compression)
        options.directory = directory and os.path.abspath(directory)
        arguments: dict[str, Any] = dict(
            vars(options), datapoint_signature=datapoint_signature, hierarchy_depth=hierarchy_depth, seed=seed
        )
        HierarchicalReplayBuffer(**arguments)  # Refuses bad ones before the seconds that Ray takes to start.
        limiter = Limiter(min_size, samples_per_insert, tolerance)
        if limiter.min_size > capacity:
            raise UsageError(
                f'A buffer with a capacity of {capacity} never reaches min_size={min_size}. Lower min_size, '
                'or raise capacity.'
            )
        if not isinstance(actor_options, dict | None):
            raise UsageError(f'actor_options must be a dict, but it is {actor_options!r:.80}.')
        self.timeout = check_range('timeout', timeout)
        self._link(RemoteServer.start(name, address, actor_options or {}, arguments, limiter))

    @classmethod
    def attach(cls, name: str, address: str | None = None, *, timeout: float = 60.0) -> Self:
        """Returns a handle to a running service, which another program may have started.

        Args:
            name: The `name` that the service was started with.
            address: The address of its Ray cluster; `None` for the cluster that is connected.
            timeout: The seconds that this handle's calls wait for the limiter.
        """
        handle = cls.__new__(cls)
        handle.timeout = check_range('timeout', timeout)
        handle._link(RemoteServer.find(name, address))
        return handle

    def _link(self, server: RemoteServer) -> None:
        self._server, self.name, self.address = server, server.name, str(server.address)
        self._outboxes: dict[int, Outbox] = {}  # By the thread that is inside `batched`.
        settings = self._call('settings')
        self.capacity, self.hierarchy_depth, self.priority_exponent, self._ratio, self._tolerance = settings

    def close(self) -> None:
        """Ends the service if this handle started it, and otherwise only disconnects from it."""
        with contextlib.closing(self._server):
            self._flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # Closing a copy must not end the service.

    def __getstate__(self) -> dict[str, Any]:
        self._flush()
        return vars(self) | {'_outboxes': {}}

    def __repr__(self) -> str:
        return f'<ReplayService {self.name!r} at {self.address}>'

    def __len__(self) -> int:
        return self._call('forward', '__len__')

    @property
    def n_added(self) -> int:
        """The rows ever added."""
        return self._call('forward', 'n_added')

    @property
    def datapoint_signature(self) -> PyTree:
        """The signature of one row."""
        return self._call('forward', 'datapoint_signature')

    @property
    def row_bytes(self) -> int:
        """The size of one row, uncompressed."""
        return self._call('forward', 'row_bytes')

    def bucket_sizes(self) -> dict[tuple[Any, ...], int]:
        """Returns the number of rows in each bucket, by its keys."""
        return self._call('forward', 'bucket_sizes')

    def statistics(self) -> dict[str, int]:
        """Returns the numbers of rows held, added and sampled, and of the calls waiting on each side.

        All are read at the same instant.
        """
        return self._call('statistics')

    def check(self, *additions: PyTree) -> int:
        """Checks rows as `add` would, without adding them, and returns how many there are.

        Args:
            *additions: Pytrees of `[N, ...]` arrays, each as it would be given to `add`.
        """
        return self._call('forward', 'check', *additions)

    def add(self, stacked: PyTree, buckets: Sequence[Any] = ()) -> None:
        """Copies in rows, once the limiter allows it.

        Args:
            stacked: The N rows, as a pytree of `[N, ...]` arrays.
            buckets: The keys of their bucket, one for each level. A key is a number, a string, `None` or a
                tuple of them.
        """
        self.add_all([(stacked, buckets)])

    def add_all(self, additions: Sequence[tuple[PyTree, Sequence[Any]]]) -> None:
        """Adds a list of `additions`, each a `(stacked, buckets)` pair, in one call: all of them or none."""
        additions = list(additions)
        if not all(isinstance(each, tuple | list) and len(each) == 2 for each in additions):
            raise UsageError('add_all takes a list of (stacked, buckets) pairs. For one stack, call add.')
        outbox = self._outboxes.get(threading.get_ident())
        if not additions or (outbox and outbox.put(additions)):
            return
        self._call('add', additions)
        if outbox and not outbox.layout.signatures:  # The first rows may be what decides it.
            outbox.layout = RowLayout(self.datapoint_signature)

    @contextlib.contextmanager
    def batched(self) -> Iterator[None]:
        """Returns a context in which this thread's additions are sent in the background, several at a time.

        Inside it, `add` returns once the rows are checked and copied. The thread's other calls, and the end
        of the block, first wait for those rows to arrive and raise any errors from them.
        """
        thread = threading.get_ident()
        if thread in self._outboxes:
            try:
                yield
            finally:
                self._flush()
            return
        max_rows = self._tolerance / (self._ratio or 1)
        outbox = Outbox(functools.partial(self._call_now, 'add_each'), self.hierarchy_depth, max_rows)
        self._outboxes[thread] = outbox
        try:
            yield
        finally:
            del self._outboxes[thread]
            outbox.close()

    def _flush(self) -> None:
        """Under a ratio, another thread's rows may be waiting for the very draw that is to follow."""
        for thread, outbox in self._outboxes.copy().items():
            if self._ratio is None or thread == threading.get_ident():
                outbox.flush()

    def _call(self, method: str, *arguments: Any) -> Any:
        self._flush()
        return self._call_now(method, *arguments)

    def _call_now(self, method: str, *arguments: Any) -> Any:
        return self._server.call(method, *arguments, timeout=check_range('timeout', self.timeout))

    def _sample(self, method: str, n_batches: int, /, **arguments: Any) -> Any:
        n_rows = n_batches * check_count('batch_size', arguments['batch_size'])
        drawn, rng_state = self._call('sample', n_rows, method, arguments)
        if rng_state is not None:
            arguments['rng'].bit_generator.state = rng_state
        return _writable(drawn)

    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> ReplaySample:
        return self._sample('draw', n_batches, n_batches=n_batches, batch_size=batch_size, rng=rng)

    def draw_rows(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> PyTree:
        return self._sample('draw_rows', n_batches, n_batches=n_batches, batch_size=batch_size, rng=rng)

    def sample(self, batch_size: int) -> PyTree:
        # The random state is the actor's, so copies of a handle draw different rows and checkpoints hold it.
        return self._sample('sample', 1, batch_size=batch_size)

    def sample_with_info(self, batch_size: int, *, n_steps: int | None = None) -> ReplaySample:
        n_batches = 1 if n_steps is None else check_count('n_steps', n_steps)
        return self._sample('sample_with_info', n_batches, batch_size=batch_size, n_steps=n_steps)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets the priorities of sampled rows. The keys of rows that have since been evicted are ignored.

        Args:
            keys: The rows' `SampleInfo.key`.
            priorities: The new priority for each key, or one for all. They must be finite and not negative.
        """
        self._call('forward', 'update_priorities', *flat_priorities(keys, priorities))

    def wait_for_rows(self) -> None:
        """Returns once `min_size` rows have been added."""
        self._call('await_rows')

    def batches_within_tolerance(self, batch_size: int) -> float:
        """Returns how many batches of `batch_size` rows fit in the `tolerance`: at least 1, or infinity."""
        return math.inf if math.isinf(self._tolerance) else max(1, self._tolerance // batch_size)

    def snapshot(self, max_rows: int, since: int = 0) -> tuple[int, Iterator[PyTree]]:
        """Returns `n_added`, and a `scan` of the rows at that instant. The limiter does not count them.

        Args:
            max_rows: The most rows in one stack.
            since: An earlier value of `n_added`. Only the rows that were added since then are included.
        """
        n_added, parts = self._call('snapshot', check_count('max_rows', max_rows), since)
        return n_added, (_writable(self._server.fetch(part, self.timeout)) for part in parts)

    def scan(self, max_rows: int, since: int = 0) -> Iterator[PyTree]:
        """Yields each stored row once, in stacks that are each spread evenly over the buffer.

        Args:
            max_rows: The most rows in one stack.
            since: An earlier value of `n_added`. Only the rows that were added since then are included.
        """
        return self.snapshot(max_rows, since)[1]

    def get_state(self) -> dict[str, Any]:
        """Returns the buffer's state at one instant, read-only, with the limiter's under 'limiter'."""
        return self._call('get_state')

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores the `state` of a service or of a plain buffer. Every handle sees the change."""
        self._call('set_state', state)


def _writable(tree: PyTree) -> PyTree:
    """Copies arrays out of Ray's memory, which is read-only."""
    return pytree.tree_map(np.array, tree)
