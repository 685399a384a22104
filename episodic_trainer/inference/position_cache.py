"""Remembering a frozen network's outputs. Importing this module imports Numba."""

import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from episodic_trainer.core.protocols import Predicts
from episodic_trainer.inference.predictor import Predictor
from episodic_trainer.support.compiled import compiled
from episodic_trainer.support.row_keys import row_keys

_OVERHEAD = 32  # The most bytes that a position takes besides its outputs: its key, and places in the table.
_threads = threading.local()


class PositionCache:
    """A network's float32 outputs for the rows that it has been given. Once full, it starts again empty.

    Args:
        widths: The numbers in a row of each output.
        n_bytes: The most memory that it takes.
    """

    def __init__(self, widths: Sequence[int], n_bytes: int) -> None:
        self._capacity = min(1 << 29, n_bytes // (_OVERHEAD + 4 * sum(widths)))
        self._outputs = [np.empty((self._capacity, width), np.float32) for width in widths]
        self._keys = np.empty((self._capacity, 2), np.uint64)
        self._table = np.zeros(2 << self._capacity.bit_length(), np.int32)
        self._size = 0

    def look_up(
        self,
        arrays: list[np.ndarray],
        rows: np.ndarray,
        predict: Callable[[list[np.ndarray]], Sequence[np.ndarray]],
    ) -> tuple[Sequence[np.ndarray], np.ndarray]:
        """Returns outputs, and the entry of each of the `rows` of `arrays` in them, until the next call.

        `predict` gives the outputs for a batch of the arrays' rows. It gets only those that are new.
        """
        if len(rows) > self._capacity:
            return predict([each.take(rows, 0) for each in arrays]), np.arange(len(rows))
        if self._size + len(rows) > self._capacity:
            self._table[:], self._size = 0, 0
        start, places = self._size, np.empty((2, len(rows)), np.int64)
        end = _find(row_keys(arrays, rows), rows, self._table, self._keys, start, places)
        if end > start:
            self._size = self._capacity  # If `predict` fails, the next call empties the table.
            new = places[1, : end - start]
            for kept, output in zip(
                self._outputs, predict([each.take(new, 0) for each in arrays]), strict=True
            ):
                kept[start:end] = output
            self._size = end
        return self._outputs, places[0]


def cache_for(predictor: Predicts, widths: tuple[int, ...], n_bytes: int) -> PositionCache:
    """Returns an empty cache; or for a `Predictor`, which never changes, this thread's lasting one."""
    if type(predictor) is not Predictor:
        return PositionCache(widths, n_bytes)
    caches = vars(_threads).setdefault('caches', weakref.WeakKeyDictionary()).setdefault(predictor, {})
    if (widths, n_bytes) not in caches:
        caches[widths, n_bytes] = PositionCache(widths, n_bytes)
    return caches[widths, n_bytes]


@compiled
def _find(
    keys: np.ndarray, rows: np.ndarray, table: np.ndarray, known: np.ndarray, size: int, places: np.ndarray
) -> int:
    """Fills `places` with each key's entry, and the rows that needed new ones. Returns the number of entries.

    The table is open-addressed, and holds an entry's index plus 1, or 0.
    """
    start, last = size, len(table) - 1
    for row in range(len(keys)):
        place = np.int64(keys[row, 0] & np.uint64(last))
        while table[place]:
            entry = table[place] - 1
            if known[entry, 0] == keys[row, 0] and known[entry, 1] == keys[row, 1]:
                break
            place = (place + 1) & last
        if not table[place]:
            known[size, 0], known[size, 1] = keys[row, 0], keys[row, 1]
            places[1, size - start] = rows[row]
            size += 1
            table[place] = size
        places[0, row] = table[place] - 1
    return size
