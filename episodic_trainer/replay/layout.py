"""How a row's pytree maps to storage columns."""

from typing import Any

import numpy as np

from episodic_trainer.data import pytree
from episodic_trainer.data.errors import UsageError
from episodic_trainer.data.pytree import PyTree, Structure
from episodic_trainer.data.signatures import TensorSignature, as_numbers


class RowLayout:
    """A pytree of `TensorSignature`s, with a column for each. A `None` leaf takes no column."""

    def __init__(self, tree: PyTree) -> None:
        self.tree = tree
        self._structure = Structure(tree)
        self._leaves = self._structure.flatten(tree)
        if not all(leaf is None or isinstance(leaf, TensorSignature) for leaf in self._leaves):
            raise UsageError(f'datapoint_signature must be a pytree of TensorSignatures, but it is {tree!r}.')
        self._labels = [self._structure.label('rows', index) for index in range(len(self._leaves))]
        self.signatures = [leaf for leaf in self._leaves if leaf is not None]

    @classmethod
    def of_rows(cls, rows: PyTree) -> 'RowLayout':
        """Returns the layout that stacked `rows` have."""
        layout = cls(pytree.tree_map(lambda leaf: TensorSignature.of_rows(as_numbers(leaf, 'A leaf')), rows))
        if not layout.signatures:
            raise UsageError(f'Rows must hold at least one array, but they are {rows!r}.')
        return layout

    def describe(self) -> dict[str, str]:
        """Returns each column's signature as text, by its name."""
        pairs = zip(self._labels, self._leaves, strict=True)
        return {label: str(leaf) for label, leaf in pairs if leaf is not None}

    def reorder(self, other: 'RowLayout', columns: list[Any]) -> list[Any]:
        """Takes columns in the order of `other`, which has the same names, and returns them in ours."""
        by_name = dict(zip(other.describe(), columns, strict=True))
        return [by_name[name] for name in self.describe()]

    def flatten(self, rows: PyTree) -> list[np.ndarray]:
        """Checks stacked rows, and returns their columns."""
        columns: list[np.ndarray] = []
        for index, given in enumerate(self._structure.flatten(rows, 'rows')):
            leaf, label = self._leaves[index], self._labels[index]
            if leaf is not None:
                columns.append(leaf.conform(given, label))
            elif given is not None:
                raise UsageError(f'{label} is given, but the rows of this buffer have nothing there.')
        if len(set(map(len, columns))) > 1:
            lengths = ', '.join(
                f'{name} has {len(c)}' for name, c in zip(self.describe(), columns, strict=True)
            )
            raise UsageError(f'Every leaf must have the same number of rows, but {lengths}.')
        return columns

    def unflatten(self, columns: list[np.ndarray]) -> PyTree:
        """Puts columns back into the row's nesting."""
        remaining = iter(columns)
        return self._structure.unflatten([leaf and next(remaining) for leaf in self._leaves])
