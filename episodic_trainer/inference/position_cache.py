"""Remembering a frozen network's outputs. Importing this module imports Numba."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core.protocols import Predicts
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.inference.predictor import Predictor
from episodic_trainer.support.compiled import compiled
from episodic_trainer.support.row_keys import row_keys

_OVERHEAD = 32  # The most bytes that a position takes besides its outputs: its key, and places in the table.
_threads = threading.local()


class PositionCache:
    """The outputs for the rows that a network has been given. Once it is full, it starts again empty.

    Args:
        signature: The network's.
        n_bytes: The most memory that it takes.
    """

    def __init__(self, signature: NetworkSignature, n_bytes: int) -> None:
        shapes = [head.output.shape for head in signature.heads]
        self._capacity = min(1 << 29, n_bytes // (_OVERHEAD + 4 * sum(int(np.prod(x)) for x in shapes)))
        self._outputs = [np.empty((self._capacity, *shape), np.float32) for shape in shapes]
        self._keys = np.empty((self._capacity, 2), np.uint64)
        self._table = np.zeros(2 << self._capacity.bit_length(), np.int32)
        self._size = 0

    def outputs(self, rows: list[np.ndarray], predict: Callable[[list[np.ndarray]], list[Any]]) -> list[Any]:
        """Returns `predict(rows)`, a list of the heads' outputs, but gives it only rows that are new."""
        count = len(rows[0])
        if count > self._capacity:
            return predict(rows)
        if self._size + count > self._capacity:
            self._table[:], self._size = 0, 0
        entries, new = np.empty(count, np.int64), np.empty(count, np.int64)
        start = self._size
        end = _find(row_keys(rows), self._table, self._keys, start, entries, new)
        self._size = self._capacity  # If `predict` fails, the next call empties the table.
        if end > start:
            new = new[: end - start]
            outputs = predict(rows if len(new) == count else [leaf.take(new, 0) for leaf in rows])
            for kept, output in zip(self._outputs, outputs, strict=True):
                kept[start:end] = np.asarray(output).reshape(len(new), *kept.shape[1:])
        self._size = end
        return [kept.take(entries, 0) for kept in self._outputs]


def cache_for(predictor: Predicts, n_bytes: int) -> PositionCache:
    """Returns an empty cache; or for a `Predictor`, which never changes, this thread's lasting one."""
    if type(predictor) is not Predictor:
        return PositionCache(predictor.signature, n_bytes)
    caches = vars(_threads).setdefault('caches', weakref.WeakKeyDictionary()).setdefault(predictor, {})
    if n_bytes not in caches:
        caches[n_bytes] = PositionCache(predictor.signature, n_bytes)
    return caches[n_bytes]


@compiled
def _find(
    keys: np.ndarray, table: np.ndarray, known: np.ndarray, size: int, entries: np.ndarray, new: np.ndarray
) -> int:
    """Gives each key its entry, lists the rows that needed a `new` one, and returns the number of entries.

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
            new[size - start] = row
            size += 1
            table[place] = size
        entries[row] = table[place] - 1
    return size
