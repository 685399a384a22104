"""Batches checked against a signature and flattened for the compiled functions."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import LeafLabels, Rows, conform_rows
from episodic_trainer.core.batches import Batch, chunk_length
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import NetworkSignature


def flatten_batch(signature: NetworkSignature, batch: Any, for_loss_fn: bool = False) -> Rows:
    """Checks a `Batch`, an `(input, target)` pair or an `(input, target, mask)` triple; takes it apart.

    For a `loss_fn` it keeps the extras, needs no target, and lists a weight for all heads only once.
    """
    if not isinstance(batch, Batch):
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise UsageError(
                'A batch is a Batch, an (input, target) pair or an (input, target, mask) triple, but got '
                f'{batch!r:.80}.'
            )
        batch = Batch(batch[0], batch[1], mask=batch[2] if len(batch) == 3 else None)
    inputs, heads = signature.input_structure, signature.output_structure
    rows = Rows(
        inputs.flatten(batch.input, 'input'),
        heads.broadcast(batch.target, 'target'),
        heads.broadcast(batch.mask, 'mask', default=None),
        heads.broadcast(batch.weight, 'weight', default=None),
        None if batch.valid is None else np.asarray(batch.valid, bool),
    )
    labels = LeafLabels(inputs.labels('input'), *map(heads.labels, ('target', 'mask', 'weight')))
    conform_rows(signature, rows, labels)
    if for_loss_fn:
        extras = pytree.tree_map(functools.partial(_conform_extra, size=rows.size), batch.extras)
        weights = rows.weights if pytree.is_container(batch.weight) else rows.weights[:1]
        return rows._replace(weights=weights, extras=extras)
    if all(target is None for target in rows.targets):
        raise UsageError(
            'Every target is None, so there is no loss. Give a head a target, or the network a loss_fn.'
        )
    return rows


def _conform_extra(extra: Any, size: int) -> np.ndarray | None:
    """Gives floats the type of the outputs, and leaves out what no tensor can hold, such as text."""
    array = np.asarray(extra)
    if array.shape[:1] != (size,):
        raise UsageError(
            f'Each of the extras must be an array of {size} rows, but one has shape {array.shape}.'
        )
    if array.dtype.kind == 'f':
        return array.astype(np.float32, copy=False)
    return array if array.dtype.kind in 'biu' else None


def chunk_stream(
    flatten: Callable[[Any], Rows], batches: Iterable[Any], n_steps: int
) -> Iterator[tuple[Rows, int, int]]:
    """Joins runs of like batches, and yields each chunk with its batch size and its capacity."""
    n_taken = 0
    # Each batch is copied at once, because a stream may reuse its arrays.
    flat = (pytree.tree_map(np.array, flatten(batch)) for batch in itertools.islice(batches, n_steps))
    for _, run in itertools.groupby(flat, lambda rows: pytree.tree_map(lambda x: str(x.shape), rows)):
        for first in run:
            capacity = chunk_length(sum(array.nbytes for array in pytree.leaves(first)))
            chunk = [first, *itertools.islice(run, capacity - 1)]  # noqa: B031  (It reads on.)
            n_taken += len(chunk)
            yield pytree.concatenate(chunk), first.size, capacity
    if n_taken < n_steps:
        raise UsageError(f'data_stream ended after {n_taken} batches, but n_steps is {n_steps}.')
