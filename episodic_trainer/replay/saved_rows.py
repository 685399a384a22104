"""The forms that rows take in a buffer's state, and putting them back into its storage."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.replay.row_layout import RowLayout
from episodic_trainer.replay.storage import Storage

APART_VERSION = 3
"""That of a buffer's state whose rows are in other files. With them it is one of the version before."""


class Lineage(NamedTuple):
    """While a buffer keeps its `token`, a row's number stands for its contents and its slot.

    Attributes:
        token: A random number, drawn anew at each `set_state`.
        parent: The token of the `StoredRows` that the buffer was restored from, if it was.
    """

    token: int
    parent: int | None


class TracedCount(int):
    """A state's 'n_added', by which a run can tell which rows are new. To all others it is a number.

    Attributes:
        columns: If the state has only 'pieces' of its columns, the whole ones.
    """

    lineage: Lineage
    columns: list[Any] | None = None


@dataclasses.dataclass
class StoredRows:
    """What a run puts under 'stored', in a state whose rows it has kept apart.

    Attributes:
        lots: Each has slots, the index of each one's row in some columns, and those columns by name.
    """

    token: int
    lots: Iterable[tuple[np.ndarray, np.ndarray, dict[str, Any]]]

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRows, (self.token, list(self.lots))  # Another machine cannot read the files.


def load_rows(state: dict[str, Any], layout: RowLayout, storage: Storage) -> None:
    """Fills an empty storage with the rows that a state holds, whichever form they have."""
    n_rows, names = len(state['serial']), RowLayout(state['signature']).describe()
    storage.reserve(n_rows)
    if state.get('version') == APART_VERSION:
        if 'stored' not in state:
            raise DataError("The saved buffer's rows are in its run's checkpoints/rows. Resume that run.")
        for slots, index, columns in state['stored'].lots:
            storage.load([columns[name] for name in layout.describe()], slots, index)
    elif n_rows:
        for start, stop, saved in state['pieces'] if 'pieces' in state else [(0, n_rows, state['columns'])]:
            columns, index = dict(zip(names, saved, strict=True)), np.arange(stop - start)
            storage.load([columns[name] for name in layout.describe()], start + index, index)


def packed(numbers: np.ndarray) -> np.ndarray:
    """Returns the first number and the length of each stretch that counts up, or `numbers` if fewer."""
    starts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1].astype(np.int64) + 1)[: len(numbers)])
    if 16 * len(starts) >= numbers.nbytes:
        return numbers
    return np.stack([numbers[starts], np.diff(starts, append=len(numbers))])


def unpacked(numbers: np.ndarray) -> np.ndarray:
    """Undoes `packed`."""
    if numbers.ndim == 1:
        return numbers.astype(np.int64, copy=False)
    firsts, lengths = numbers
    return np.arange(lengths.sum()) + np.repeat(firsts - np.cumsum(lengths) + lengths, lengths)
