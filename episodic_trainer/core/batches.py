"""Rows on their way from episodes to a network."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, NetworkSignature


class SampleInfo(NamedTuple):
    """Where sampled rows came from. Each field has one value per row.

    Attributes:
        key: An integer that identifies the row in `update_priorities`. In a `Mixer`, demonstration rows have
            negative keys.
        probability: The row's chance of being sampled, within its bucket.
        table_size: The number of rows in that bucket.
        priority: The row's priority; 1 without prioritized replay.
    """

    key: np.ndarray
    probability: np.ndarray
    table_size: np.ndarray
    priority: np.ndarray


class ReplaySample(NamedTuple):
    """Sampled rows, with where they came from.

    Attributes:
        info: The key, sampling probability and priority of each row.
        data: The rows, as a pytree of arrays stacked on axis 0.
    """

    info: SampleInfo
    data: PyTree


@dataclasses.dataclass
class Batch:
    """B rows stacked on axis 0. Rows that are windows of L steps have time as axis 1.

    Attributes:
        input: The network's inputs, nested like the signature's input.
        target: The heads' targets, nested like the signature's output; `None` for a head that is not trained.
        mask: The heads' masks, nested like the output. `None` stands for the mask that changes nothing.
        weight: `[B]` factors on the loss, for all heads or nested like the output. `None` stands for ones.
        extras: Whatever the trainer's `extras` functions made.
        info: The rows' keys and probabilities if they were sampled by priority, and otherwise `None`.
        valid: For windows, `[B, L]`: true on the steps that count in the loss, and false on padding and
            burn-in. `None` for rows that are single steps.
    """

    input: PyTree
    target: PyTree
    mask: PyTree
    weight: PyTree = None
    extras: PyTree = None
    info: SampleInfo | None = None
    valid: np.ndarray | None = None

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(pytree.leaves(self.input)[0])

    @property
    def has_state(self) -> bool:
        """Whether the input has a recurrent state.

        An input named 'state' counts as one, unless `for_signature` has found it to be an observation.
        """
        return isinstance(self.input, dict) and STATE in self.input

    def for_signature(self, signature: NetworkSignature) -> 'Batch':
        """Returns these rows, with `has_state` false if `signature` shows 'state' to be an observation."""
        if not self.has_state or signature.is_recurrent or self._has_initial_state(signature):
            return self
        return _StatelessBatch(**vars(self))

    def _has_initial_state(self, signature: NetworkSignature) -> bool:
        """Says whether the signature has a time axis of its own, which its input 'state' lacks."""
        state = pytree.leaves(self.input[STATE])[0]
        if self.valid is not None:
            return np.shape(state)[:2] != np.shape(self.valid)
        inputs = zip(signature.input_structure.flatten(self.input, 'input'), signature.inputs, strict=True)
        lacks_time = any(np.ndim(rows) == len(leaf.shape) for rows, leaf in inputs)
        return lacks_time and np.ndim(state) > len(pytree.leaves(signature.input[STATE])[0].shape)

    def map(self, function: Callable[..., Any], *others: 'Batch') -> 'Batch':
        """Returns the batch that results from applying a function to every array.

        Args:
            function: Takes an array of this batch, followed by the matching array of each of `others`.
            *others: Batches with the same nesting as this one.
        """
        return type(self)(**pytree.tree_map(function, vars(self), *map(vars, others)))

    def replace(self, **changes: Any) -> 'Batch':
        """Returns a copy with `changes` to its fields, as in `batch.replace(weight=None)`."""
        return dataclasses.replace(self, **changes)


class _StatelessBatch(Batch):
    """Rows whose input 'state' is an ordinary observation. A class says so, since every field holds rows."""

    has_state = False


def chunk_length(batch_bytes: int) -> int:
    """Returns how many batches to hand to a compiled loop at once: up to 256, and about 8 MiB."""
    return min(256, 1 + (1 << 23) // (1 + batch_bytes))
