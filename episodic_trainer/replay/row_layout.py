"""How a row's pytree maps to storage columns."""

from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.core.signatures import TensorSignature, as_numbers


class RowMismatchError(UsageError):
    """Rows differ in nesting, shape or dtype from those that a buffer holds."""


class RowLayout:
    """A pytree of `TensorSignature`s, with a column for each. A `None` leaf takes no column."""

    def __init__(self, tree: PyTree) -> None:
        self.tree = tree
        self._structure = Structure(tree)
        leaves = self._structure.flatten(tree)
        if not all(isinstance(leaf, TensorSignature | None) for leaf in leaves):
            raise UsageError(f'datapoint_signature must be a pytree of TensorSignatures, but it is {tree!r}.')
        self._labels = self._structure.labels('rows')
        self._gaps = [index for index, leaf in enumerate(leaves) if leaf is None]
        self._columns = [(i, leaf, self._labels[i]) for i, leaf in enumerate(leaves) if leaf is not None]
        self.signatures = [leaf for _, leaf, _ in self._columns]

    @classmethod
    def of_rows(cls, rows: PyTree) -> 'RowLayout':
        """Returns the layout that stacked `rows` have."""
        layout = cls(pytree.tree_map(lambda leaf: TensorSignature.of_rows(as_numbers(leaf, 'A leaf')), rows))
        if not layout.signatures:
            raise UsageError(f'Rows must hold at least one array, but they are {rows!r}.')
        return layout

    def describe(self) -> dict[str, str]:
        """Returns each column's signature as text, by its name."""
        return {label: str(leaf) for _, leaf, label in self._columns}

    def flatten(self, rows: PyTree) -> list[np.ndarray]:
        """Checks stacked rows, and returns their columns."""
        try:
            given, columns = self._structure.flatten(rows, 'rows'), []
            for index in self._gaps:
                if given[index] is not None:
                    raise UsageError(
                        f'{self._labels[index]} is given, but the rows of this buffer have nothing there.'
                    )
            for index, leaf, label in self._columns:
                columns.append(leaf.conform(given[index], label))
        except UsageError as error:
            raise RowMismatchError(str(error)) from None
        if len(set(map(len, columns))) > 1:
            lengths = ', '.join(
                f'{name} has {len(c)}' for name, c in zip(self.describe(), columns, strict=True)
            )
            raise UsageError(f'Every leaf must have the same number of rows, but {lengths}.')
        return columns

    def unflatten(self, columns: list[Any]) -> PyTree:
        """Puts columns back into the row's nesting."""
        leaves = columns.copy()
        for index in self._gaps:
            leaves.insert(index, None)
        return self._structure.unflatten(leaves)
