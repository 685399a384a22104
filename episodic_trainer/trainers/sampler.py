"""From stored rows to the batches that a network, or a user's hook, is given."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import hooks, pytree
from episodic_trainer.core.batches import Batch, chunk_length
from episodic_trainer.core.errors import UsageError, check_count, check_range, function_name
from episodic_trainer.core.protocols import ReplayStore, SharedStore, provides
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.replay.priorities import importance_weights
from episodic_trainer.replay.sources import Source
from episodic_trainer.trainers.row_maker import call

_PRIORITY_CHUNK = 8
_SCAN_BYTES = 1 << 25


class Sampler:
    """Samples, weighs and transforms chunks of batches. See `SupervisedTrainer` for the arguments."""

    def __init__(
        self,
        signature: NetworkSignature,
        batch_transform: Callable[[Batch, Any], Batch] | None,
        max_chunk_steps: int | None,
        is_prioritized: bool,
        importance_exponent: float | Callable[[int], float],
    ) -> None:
        self._signature, self._batch_transform = signature, batch_transform
        self.is_prioritized, self._beta = is_prioritized, importance_exponent
        if not callable(importance_exponent):
            check_range('importance_exponent', importance_exponent, 0, 1)
        self._max_chunk_steps = _PRIORITY_CHUNK if is_prioritized else math.inf
        if max_chunk_steps is not None:
            self._max_chunk_steps = check_count('max_chunk_steps', max_chunk_steps)

    def chunk_steps(self, store: ReplayStore, batch_size: int, n_steps: int) -> int:
        """Returns the steps in a chunk: a length that splits `n_steps` evenly, within every limit."""
        limit = min(
            chunk_length(batch_size * store.row_bytes),
            self._max_chunk_steps,
            hooks.max_chunk_steps(self._batch_transform),
            store.batches_within_tolerance(batch_size) if provides(store, SharedStore) else math.inf,
        )
        return math.ceil(n_steps / math.ceil(n_steps / limit))

    def sample(self, source: Source, shape: tuple[int, int], step: int, rng: np.random.Generator) -> Batch:
        """Samples `shape`, which is (batches, rows in each), with the importance weights of that `step`."""
        if not self.is_prioritized:
            return Batch(**source.draw_rows(*shape, rng))
        beta = self._beta(step) if callable(self._beta) else self._beta
        info, data = source.draw(*shape, rng)
        by_batch = pytree.tree_map(lambda field: field.reshape(shape), info)
        importance = importance_weights(by_batch, beta).ravel()

        def weigh(own: np.ndarray | None) -> np.ndarray:
            return importance if own is None else (own.T * importance).T

        heads, own = self._signature.output_structure, data['weight']
        weight = heads.unflatten(map(weigh, heads.flatten(own))) if pytree.is_container(own) else weigh(own)
        return Batch(**data | {'weight': weight, 'info': info})

    def transformed(self, batch: Batch, network: Any) -> Batch:
        """Applies the `batch_transform`, if there is one."""
        if self._batch_transform is None:
            return batch
        label = f'batch_transform ({function_name(self._batch_transform)})'
        result = call(self._batch_transform, label, self.with_masks(batch), network)
        if not isinstance(result, Batch) or result.size != batch.size:
            raise UsageError(
                f'{label} must return a Batch of the {batch.size} rows that it was given, in order.'
            )
        return result

    def with_masks(self, batch: Batch) -> Batch:
        """Writes out the neutral masks, which are neither stored nor given to the compiled loop."""
        signature = self._signature
        heads = signature.output_structure
        leading = signature.leading_axes(signature.input_structure.flatten(batch.input), batch.valid)
        pairs = zip(signature.heads, heads.broadcast(batch.mask, 'mask', default=None), strict=True)
        masks = [head.neutral_mask(leading) if mask is None else mask for head, mask in pairs]
        return batch.replace(mask=heads.unflatten(masks)).for_signature(signature)


def scan(store: Any, since: int = 0) -> tuple[int, Iterator[Batch]]:
    """Returns a store's `n_added`, and each row that followed the first `since`, in bounded batches."""
    n_added, stacks = store.snapshot(1 + _SCAN_BYTES // (1 + store.row_bytes), since)
    return n_added, (Batch(**rows) for rows in stacks)


def spread(store: Any, n_rows: int) -> Iterator[Batch]:
    """Yields a store's rows as `scan` does; of more than `n_rows`, an even sample of at most so many."""
    if len(store) <= n_rows:
        return scan(store)[1]
    n_batches = 1 + n_rows * store.row_bytes // _SCAN_BYTES
    size = max(1, n_rows // n_batches)
    parts = itertools.islice(store.snapshot(size)[1], min(n_batches, n_rows))
    return (Batch(**rows) for rows in parts)


def cut(chunk: Batch, batch_size: int) -> Iterator[Batch]:
    """Yields a chunk's rows in batches, of which the last may be smaller."""
    for start in range(0, chunk.size, batch_size):
        yield Batch(**pytree.take(vars(chunk), slice(start, start + batch_size)))


def counted_inputs(batch: Batch) -> Any:
    """Returns the inputs of the steps that count, so that windows show each step once and no padding."""
    valid = batch.valid
    if valid is None:
        return batch.input
    return pytree.tree_map(lambda x: x[valid] if x.shape[: valid.ndim] == valid.shape else x, batch.input)
