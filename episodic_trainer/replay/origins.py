"""Saving a buffer without the rows that can be made again, and putting those back."""

import collections
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.pytree import PyTree
from episodic_trainer.replay.row_layout import RowLayout
from episodic_trainer.replay.saved_rows import load_rows, packed, unpacked
from episodic_trainer.replay.storage import Storage

_MAX_GAPS = 256  # Each stretch of rows that is saved is an array of its own.


class Origins:
    """A buffer's rows that can be made again, in lots: the rows of one episode.

    Attributes:
        lots: Each has the number of its first row, that of the row after its last, and its `digest`.
        unproven: Lots that are saved like any other rows, until they are moved to `lots`.
    """

    def __init__(self, layout: RowLayout) -> None:
        self._layout = layout
        self.lots: list[list[int]] = []
        self.unproven: list[list[int]] = []

    def digest(self, stacks: Sequence[PyTree]) -> int:
        """Returns 63 bits that depend on these rows as they are stored. Checkpoints hold them."""
        digest, names = hashlib.sha256(), list(self._layout.describe())
        for stacked in stacks:
            columns = dict(zip(names, self._layout.flatten(stacked), strict=True))
            for name in sorted(names):
                digest.update(np.ascontiguousarray(columns[name]).data)
        return int.from_bytes(digest.digest()[:8]) >> 1

    def lean(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """Returns a buffer's `state` without the lots' rows, for `Refill`; `None` if it needs all rows."""
        serial, lots = state['serial'], np.array(self.lots, np.int64).reshape(-1, 3)
        place = np.searchsorted(lots[:, :2].ravel(), serial, 'right')  # It is odd inside a lot.
        gaps = np.flatnonzero(np.diff(place % 2 == 1, prepend=False, append=False)).reshape(-1, 2)
        gaps = gaps[(gaps[:, 1] - gaps[:, 0]) * _MAX_GAPS >= len(serial)]
        if not len(gaps):
            return None
        edges = np.concatenate([[0], gaps.ravel(), [len(serial)]]).reshape(-1, 2).tolist()
        rows = state['n_added'].columns = state.pop('columns')
        return state | {
            'serial': packed(serial),
            'slots': packed(state['slots']),
            'lots': lots[np.bincount(place, minlength=2 * len(lots))[1::2] > 0],
            'pieces': [(start, stop, [x[start:stop] for x in rows]) for start, stop in edges if start < stop],
        }


class Refill:
    """Fills a buffer's empty `storage` from a lean `state`, and from the rows that are made again.

    Attributes:
        state: What the buffer's `set_state` takes, once no lot is `missing`.
        missing: By digest, the number of the first row of each lot that has yet to come.
    """

    def __init__(self, state: dict[str, Any], layout: RowLayout, storage: Storage) -> None:
        serial, self._layout, self.storage = unpacked(state['serial']), layout, storage
        self.origins = Origins(layout)
        self.origins.lots = state['lots'].tolist()
        self.state = state | {'serial': serial, 'slots': unpacked(state['slots']), 'refill': self}
        self._slots = np.argsort(serial, kind='stable')
        self._serial = serial[self._slots]
        self.missing: dict[int, list[int]] = collections.defaultdict(list)
        for first, _, digest in self.origins.lots:
            self.missing[digest].append(first)
        load_rows(self.state, layout, storage)

    def put(self, stacks: Sequence[PyTree], digest: int) -> None:
        """Writes rows, which have this digest, wherever the buffer had them."""
        for first in self.missing.pop(digest, ()):
            for columns in map(self._layout.flatten, stacks):
                n_rows = len(columns[0])
                held = slice(*np.searchsorted(self._serial, [first, first + n_rows]))
                chosen = slice(None) if held.stop - held.start == n_rows else self._serial[held] - first
                for column, rows in zip(self.storage.columns, columns, strict=True):
                    column.write(self._slots[held], rows[chosen])
                first += n_rows
