"""A store for rows that are so cheap to make that none should be trained on twice."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.replay.row_layout import RowMismatchError
from episodic_trainer.support.versions import check_version

_STATE_VERSION = 1


@configurable
class RowQueue:
    """A `replay_buffer` that gives out each row once, in a random order.

    Uniform sampling would miss over a third of the rows and repeat others. If more rows are sampled than were
    added, it goes through them again. Once new rows arrive, those that were already sampled are dropped.

    Args:
        capacity: The most rows that wait to be sampled. Beyond it, the oldest are dropped.
    """

    def __init__(self, capacity: int = 1_000_000) -> None:
        self.capacity = check_count('capacity', capacity)
        self.n_added = self.row_bytes = self._n_rows = self._n_drawn = 0
        self._structure: Any = None
        self._forms: list[Any] = []
        self._new: list[list[Any]] = []  # Stacks of rows, as lists of leaves.
        self._shuffled: PyTree = None

    def __len__(self) -> int:
        return min(self._n_rows - (self._n_drawn if self._new else 0), self.capacity)  # As after `_gather`.

    def add_all(self, additions: Sequence[tuple[PyTree, Sequence[Any]]]) -> None:
        stacks = [self._copied_leaves(rows) for rows, _ in additions]
        for leaves in stacks:
            if size := next(len(leaf) for leaf in leaves if leaf is not None):
                self.n_added, self._n_rows = self.n_added + size, self._n_rows + size
                self._new.append(leaves)
        if self._n_rows > 2 * self.capacity:
            self._gather()

    def _copied_leaves(self, rows: PyTree) -> list[Any]:
        structure = self._structure or pytree.Structure(rows)
        leaves = [None if leaf is None else np.array(leaf) for leaf in structure.flatten(rows, 'The rows')]
        lengths = {leaf.shape[:1] for leaf in leaves if leaf is not None}
        if len(lengths) != 1 or () in lengths:
            shapes = {path: np.shape(leaf) for path, leaf in pytree.named_leaves(rows).items()}
            raise UsageError(f'Every leaf must have the same number of rows, but their shapes are {shapes}.')
        forms = [None if leaf is None else (leaf.dtype, leaf.shape[1:]) for leaf in leaves]
        if self._structure is None:
            self._structure, self._forms = structure, forms
            self.row_bytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in filter(None, forms))
        if forms != self._forms:
            path, new, old = next(
                x for x in zip(structure.paths, forms, self._forms, strict=True) if x[1] != x[2]
            )
            raise RowMismatchError(f'The rows have {new} as {path}, but earlier ones had {old}.')
        return leaves

    def _gather(self) -> None:
        """Makes one new stack of all the rows that wait."""
        if self._shuffled is not None:
            self._new.insert(
                0, self._structure.flatten(pytree.take(self._shuffled, slice(self._n_drawn, None)))
            )
        columns = zip(*self._new, strict=True)
        self._new = [
            [None if each[0] is None else np.concatenate(each)[-self.capacity :] for each in columns]
        ]
        self._shuffled, self._n_drawn, self._n_rows = None, 0, len(pytree.leaves(self._new)[0])

    def draw_rows(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> PyTree:
        if not self._n_rows:
            raise UsageError('Cannot draw from an empty RowQueue. Add rows first.')
        if self._new:
            self._gather()
            self._shuffle(self._structure.unflatten(self._new.pop()), rng)
        parts, n_wanted = [], n_batches * batch_size
        while n_wanted:
            if self._n_drawn == self._n_rows:
                self._shuffle(self._shuffled, rng)
            end = min(self._n_drawn + n_wanted, self._n_rows)
            parts.append(pytree.take(self._shuffled, slice(self._n_drawn, end)))
            n_wanted, self._n_drawn = n_wanted - (end - self._n_drawn), end
        return pytree.concatenate(parts)

    def _shuffle(self, rows: PyTree, rng: np.random.Generator) -> None:
        order = rng.permutation(self._n_rows)
        self._shuffled, self._n_drawn = pytree.tree_map(lambda leaf: leaf.take(order, 0), rows), 0

    def get_state(self) -> dict[str, Any]:
        if self._new:
            self._gather()
        rows = self._structure.unflatten(self._new[0]) if self._new else self._shuffled
        counts = {'n_added': self.n_added, 'n_drawn': self._n_drawn, 'is_shuffled': not self._new}
        return {'version': _STATE_VERSION, 'rows': rows} | counts

    def set_state(self, state: dict[str, Any]) -> None:
        check_version('The saved RowQueue', state['version'], _STATE_VERSION)
        self._structure, self._shuffled, self._new, self._n_rows = None, None, [], 0
        if state['rows'] is not None:
            leaves = self._copied_leaves(state['rows'])
            self._n_rows = len(pytree.leaves(leaves)[0])
            if state['is_shuffled']:
                self._shuffled = self._structure.unflatten(leaves)
            else:
                self._new = [leaves]
        self.n_added, self._n_drawn = int(state['n_added']), int(state['n_drawn'])
