"""Batches checked against a signature and flattened for the compiled functions."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch, chunk_length
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import NetworkSignature, conform_weight


class Rows(NamedTuple):
    """A batch as lists in the signature's order, of arrays or of tensors. Absent ones are `None`."""

    inputs: list[Any]
    targets: list[Any]
    masks: list[Any]
    weights: list[Any]
    valid: Any

    @property
    def size(self) -> int:
        return len(self.inputs[0])


def flatten_batch(signature: NetworkSignature, batch: Any) -> Rows:
    """Checks the shapes of a `Batch` or an `(input, target, mask)` triple, and takes it apart."""
    if not isinstance(batch, Batch):
        if not isinstance(batch, tuple | list) or len(batch) != 3:
            raise UsageError(f'A batch is a Batch or an (input, target, mask) triple, but got {batch!r:.80}.')
        batch = Batch(*batch)
    given = signature.input_structure.flatten(batch.input, 'input')
    valid = None if batch.valid is None else np.asarray(batch.valid, bool)
    leading = signature.leading_axes(given, valid)
    inputs = [
        leaf.conform(rows, signature.input_structure.label('input', i), signature.input_axes(i, leading))
        for i, (leaf, rows) in enumerate(zip(signature.inputs, given, strict=True))
    ]
    structure = signature.output_structure
    targets = structure.broadcast(batch.target, 'target')
    masks = structure.broadcast(batch.mask, 'mask', default=None)
    weights = structure.broadcast(batch.weight, 'weight', default=None)
    for index, head in enumerate(signature.heads):
        if targets[index] is not None:
            targets[index] = head.target.conform(targets[index], structure.label('target', index), leading)
        if masks[index] is not None:
            masks[index] = head.conform_mask(masks[index], structure.label('mask', index), leading)
        if weights[index] is not None:
            weights[index] = conform_weight(weights[index], structure.label('weight', index), leading, valid)
    if all(target is None for target in targets):
        raise UsageError('Every target is None, so there is no loss. Give at least one head a target.')
    return Rows(inputs, targets, masks, weights, valid)


def chunk_stream(
    signature: NetworkSignature, batches: Iterable[Any], n_steps: int
) -> Iterator[tuple[Rows, int, int]]:
    """Joins runs of like batches, and yields each chunk with its batch size and its capacity."""
    n_taken = 0
    # Each batch is copied at once, because a stream may reuse its arrays.
    flat = (
        pytree.tree_map(np.array, flatten_batch(signature, batch))
        for batch in itertools.islice(batches, n_steps)
    )
    for _, run in itertools.groupby(flat, lambda rows: pytree.tree_map(lambda x: str(x.shape), rows)):
        for first in run:
            capacity = chunk_length(sum(array.nbytes for array in pytree.leaves(first)))
            chunk = [first, *itertools.islice(run, capacity - 1)]  # noqa: B031  (It reads on.)
            n_taken += len(chunk)
            yield pytree.concatenate(chunk), first.size, capacity
    if n_taken < n_steps:
        raise UsageError(f'data_stream ended after {n_taken} batches, but n_steps is {n_steps}.')
