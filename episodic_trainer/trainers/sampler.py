"""From stored rows to the batches that a network, or a user's hook, is given."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import UsageError, function_name
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.replay.buffer import HierarchicalReplayBuffer
from episodic_trainer.replay.priorities import importance_weights
from episodic_trainer.replay.sources import Source
from episodic_trainer.trainers.row_maker import call

_SCAN_BYTES = 1 << 25


def draw_prioritized(
    signature: NetworkSignature, source: Source, shape: tuple[int, int], beta: float, rng: np.random.Generator
) -> Batch:
    """Draws `shape`, which is (batches, rows in each), and multiplies the rows' weights by importance."""
    info, data = source.draw(*shape, rng)
    importance = importance_weights(pytree.tree_map(lambda field: field.reshape(shape), info), beta).ravel()

    def weigh(own: np.ndarray | None) -> np.ndarray:
        return importance if own is None else (own.T * importance).T

    heads, own = signature.output_structure, data['weight']
    weight = heads.unflatten(map(weigh, heads.flatten(own))) if pytree.is_container(own) else weigh(own)
    return Batch(**data | {'weight': weight, 'info': info})


def scan_length(row_bytes: int) -> int:
    """Returns how many rows to read at once when going through a whole buffer."""
    return 1 + _SCAN_BYTES // (1 + row_bytes)


def scan(buffer: HierarchicalReplayBuffer) -> Iterator[Batch]:
    """Yields each row once, in batches of bounded size."""
    return (Batch(**rows) for rows in buffer.scan(scan_length(buffer.row_bytes)))


def with_masks(signature: NetworkSignature, batch: Batch) -> Batch:
    """Writes out the neutral masks, which are neither stored nor given to the compiled loop."""
    heads = signature.output_structure
    leading = signature.leading_axes(signature.input_structure.flatten(batch.input), batch.valid)
    pairs = zip(signature.heads, heads.broadcast(batch.mask, 'mask', default=None), strict=True)
    masks = [head.neutral_mask(leading) if mask is None else mask for head, mask in pairs]
    return batch.replace(mask=heads.unflatten(masks))


def transformed(
    signature: NetworkSignature, batch: Batch, hook: Callable[..., Batch] | None, network: Any
) -> Batch:
    """Applies a `batch_transform`, if there is one."""
    if hook is None:
        return batch
    label = f'batch_transform ({function_name(hook)})'
    result = call(hook, label, with_masks(signature, batch), network)
    if not isinstance(result, Batch) or result.size != batch.size:
        raise UsageError(f'{label} must return a Batch of the {batch.size} rows that it was given, in order.')
    return result


def counted_inputs(batch: Batch) -> Any:
    """Returns the inputs of the steps that count, so that windows show each step once and no padding."""
    valid = batch.valid
    if valid is None:
        return batch.input
    return pytree.tree_map(lambda x: x[valid] if x.shape[: valid.ndim] == valid.shape else x, batch.input)
