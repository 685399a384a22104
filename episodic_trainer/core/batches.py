"""Rows on their way from episodes to a network."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, NetworkSignature


class SampleInfo(NamedTuple):
    """Where drawn rows came from. Each field has one value per row.

    Attributes:
        key: Names the row in `update_priorities`.
        probability: The row's chance of being drawn, within its leaf of the hierarchy.
        table_size: The number of rows in that leaf.
        priority: The row's priority; 1 without prioritized replay.
    """

    key: np.ndarray
    probability: np.ndarray
    table_size: np.ndarray
    priority: np.ndarray


class ReplaySample(NamedTuple):
    """Drawn rows, with where they came from."""

    info: SampleInfo
    data: PyTree


@dataclasses.dataclass
class Batch:
    """Rows stacked on axis 0. Rows that are windows have time as axis 1.

    Attributes:
        input: Nested like the signature's input.
        target: Nested like its output; `None` for a head that is not trained.
        mask: Nested like its output; `None` stands for the neutral mask.
        weight: `[B]` factors on the loss, for all heads or nested like the output.
        extras: Whatever the trainer's `extras` functions made.
        info: Set when the rows were drawn by priority.
        valid: For windows, `[B, L]`: true on the steps that count in the loss, and false on padding
            and burn-in.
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
        """Whether the input has a recurrent state. Until `for_signature` says, any key 'state' is one."""
        return isinstance(self.input, dict) and STATE in self.input

    def for_signature(self, signature: NetworkSignature) -> 'Batch':
        """Returns these rows, knowing from `signature` whether an input 'state' is recurrent or observed."""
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
        """Applies `function` to every array of this batch, with the matching arrays of `others`."""
        return type(self)(**pytree.tree_map(function, vars(self), *map(vars, others)))

    def replace(self, **changes: Any) -> 'Batch':
        """Returns a copy with the given fields replaced."""
        return dataclasses.replace(self, **changes)


class _StatelessBatch(Batch):
    """Rows whose input 'state' is an ordinary observation. A class says so, since every field holds rows."""

    has_state = False


def chunk_length(batch_bytes: int) -> int:
    """Returns how many batches to hand to a compiled loop at once: up to 256, and about 8 MiB."""
    return min(256, 1 + (1 << 23) // (1 + batch_bytes))
