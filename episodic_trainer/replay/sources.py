"""What rows can be drawn from: buffers, mixers and fixed offline rows."""

import abc
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import ReplaySample, SampleInfo
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.protocols import PrioritizedStore, ReplayStore, provides
from episodic_trainer.core.pytree import PyTree


class Source(abc.ABC):
    """Something to sample rows from, such as a buffer. A subclass defines `draw`.

    Args:
        seed: The seed of `sample` and `sample_with_info`; `None` for a random one.
    """

    def __init__(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed if seed is None else check_count('seed', seed, 0))

    @abc.abstractmethod
    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> ReplaySample:
        """Returns `n_batches * batch_size` sampled rows, stacked on axis 0, with their `SampleInfo`.

        Args:
            n_batches: How many batches to sample. They follow one another in the result.
            batch_size: The number of rows in each batch.
            rng: The source of all the randomness, in place of the source's own seed.
        """

    def draw_rows(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> PyTree:
        """Returns the `data` of `draw`, which some sources can do more cheaply.

        Args:
            n_batches: How many batches to sample. They follow one another in the result.
            batch_size: The number of rows in each batch.
            rng: The source of all the randomness, in place of the source's own seed.
        """
        return self.draw(n_batches, batch_size, rng).data

    def sample(self, batch_size: int) -> PyTree:
        """Returns `batch_size` sampled rows, stacked on axis 0. They are copies, which you may change."""
        return self.draw_rows(1, check_count('batch_size', batch_size), self._rng)

    def sample_with_info(self, batch_size: int, *, n_steps: int | None = None) -> ReplaySample:
        """Returns sampled rows with their `SampleInfo`.

        Args:
            batch_size: The number of rows in a batch.
            n_steps: If set, this many batches are sampled, and each array is `[n_steps, batch_size, ...]` in
                place of `[batch_size, ...]`.
        """
        batch_size = check_count('batch_size', batch_size)
        if n_steps is None:
            return self.draw(1, batch_size, self._rng)
        n_steps = check_count('n_steps', n_steps)
        sample = self.draw(n_steps, batch_size, self._rng)
        return pytree.tree_map(lambda rows: rows.reshape(n_steps, batch_size, *rows.shape[1:]), sample)

    def update_priorities(self, keys: Any, priorities: Any) -> None:  # noqa: B027
        """Sets the priorities of sampled rows. A source without priorities ignores them.

        Args:
            keys: The rows' `SampleInfo.key`.
            priorities: The new priority for each key, or one for all. They must be finite and not negative.
        """


class StoreSource(Source):
    """Makes a source of a user's `ReplayStore`. Without priorities, its sample info is neutral."""

    def __init__(self, store: ReplayStore, seed: int | None) -> None:
        super().__init__(seed)
        self._store: Any = store
        self._is_prioritized = priority_exponent_of(store) is not None

    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> ReplaySample:
        if self._is_prioritized:
            return self._store.draw(n_batches, batch_size, rng)
        return neutral_sample(self._store.draw_rows(n_batches, batch_size, rng))

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        if self._is_prioritized:
            self._store.update_priorities(*flat_priorities(keys, priorities))


def priority_exponent_of(store: ReplayStore) -> float | None:
    """Returns a store's priority exponent; `None` if it samples without priorities."""
    return store.priority_exponent if provides(store, PrioritizedStore) else None


def flat_priorities(keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
    """Checks the arguments of `update_priorities`, and returns them as flat arrays."""
    keys, priorities = paired_priorities(keys, priorities)
    if priorities.size and not 0 <= priorities.min() <= priorities.max() < np.inf:
        raise invalid_priorities(priorities)
    return keys.copy(), priorities


def paired_priorities(keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
    """Is `flat_priorities` without a look at their values."""
    keys, priorities = np.asarray(keys), np.asarray(priorities, np.float64)
    if keys.size and keys.dtype.kind not in 'iu':
        raise UsageError(f'keys must be the integers of SampleInfo.key, but their dtype is {keys.dtype}.')
    if priorities.ndim and priorities.size != keys.size:
        raise UsageError(f'There are {keys.size} keys but {priorities.size} priorities; give one for each.')
    priorities = priorities.ravel() if priorities.ndim else priorities.repeat(keys.size)
    return keys.astype(np.int64, copy=False).ravel(), priorities


def invalid_priorities(priorities: np.ndarray) -> UsageError:
    """Returns the error for priorities that are negative or not finite."""
    return UsageError(
        f'Priorities must be finite and not negative, but they range from {priorities.min()} to '
        f'{priorities.max()}. Pass the absolute value of an error.'
    )


@configurable
def neutral_sample(rows: PyTree, keys: np.ndarray | None = None) -> ReplaySample:
    """Returns rows of your own as a `ReplaySample`, with info that gives importance weights of 1.

    Args:
        rows: A pytree of `[N, ...]` arrays.
        keys: `[N]` integers to use as `SampleInfo.key`; `None` gives zeros.
    """
    n = _count_rows(rows)
    info = SampleInfo(
        np.zeros(n, np.int64) if keys is None else keys, np.ones(n), np.ones(n, np.int64), np.ones(n)
    )
    return ReplaySample(info, rows)


def _count_rows(rows: PyTree) -> int:
    lengths = {path: len(leaf) if np.ndim(leaf) else 0 for path, leaf in pytree.named_leaves(rows).items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise UsageError(
            f'Rows must be arrays of one length, and not empty, but their lengths are {lengths}.'
        )
    return max(lengths.values())


@configurable
class OfflineRows(Source):
    """A fixed set of rows as a source. A row's key is its index, and its importance weight is 1.

    Args:
        rows: A pytree of `[N, ...]` arrays.
        shuffle: True samples uniformly, with replacement. False goes through the rows in order, over and
            over.
        seed: The seed of `sample` and `sample_with_info`; `None` for a random one.
    """

    def __init__(self, rows: PyTree, *, shuffle: bool = True, seed: int | None = None) -> None:
        super().__init__(seed)
        self._length = _count_rows(rows)
        self._rows, self._shuffle, self._next = rows, shuffle, 0

    def __len__(self) -> int:
        return self._length

    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> ReplaySample:
        n = n_batches * batch_size
        if self._shuffle:
            index = rng.integers(self._length, size=n)
        else:
            index = (self._next + np.arange(n)) % self._length
            self._next += n
        return neutral_sample(pytree.take(self._rows, index), index)
