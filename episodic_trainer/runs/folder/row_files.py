"""A run's `checkpoints/rows/`, whose files its checkpoints share, so that a row is written once.

A file never changes, and its name is never used again. It holds rows with their slots and numbers. A
checkpoint lists files, and takes from them the rows whose numbers are still those of their slots.
"""

import dataclasses
import os
import pathlib
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError
from episodic_trainer.replay.row_layout import RowLayout
from episodic_trainer.replay.saved_rows import APART_VERSION, StoredRows, TracedCount, packed, unpacked
from episodic_trainer.replay.storage import CompressedRows
from episodic_trainer.support.archive import read_archive, write_archive

_KIND = 'file of rows'
_NAME = r'\d+-[0-9a-f]{16}\.rows'
_FILES = 'replay_row_files'  # The key that marks a buffer's state whose rows are here.
_SMALL_BYTES = 1 << 20  # A smaller buffer stays inside its checkpoint, and smaller files get merged.
_MAX_SMALL_FILES = 16
_MAX_FILE_BYTES = 1 << 26  # It bounds the memory that saving and loading take.

Place = tuple[Any, ...]
"""The keys that lead to a buffer's state within a checkpoint's."""


class _File(NamedTuple):
    name: str
    n_rows: int
    size: int


class _Rows(NamedTuple):
    """The rows in a buffer's state: whole columns, and where the slots to be saved start and stop."""

    columns: list[Any]
    stretches: list[tuple[int, int]]
    n_rows: int
    row_bytes: float


@dataclasses.dataclass
class _Saved:
    """A buffer as the files have it.

    Attributes:
        homes: By slot, which of the `files` has the row, counting from 1; 0 for none.
    """

    token: int
    n_added: int
    files: list[_File]
    homes: np.ndarray


class RowFiles:
    """Moves the rows of the buffers in a checkpoint's state into files, and finds them again."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self._written: dict[Place, _Saved] = {}
        self._read: dict[int | None, _Saved] = {}  # By token.

    def sizes(self) -> dict[str, int]:
        """Returns the size of each file of ours in the folder, whole or not."""
        if not self._folder.is_dir():
            return {}
        with os.scandir(self._folder) as entries:
            ours = (each for each in entries if re.fullmatch(rf'{_NAME}|\.{_NAME}\.partial', each.name))
            return {each.name: each.stat().st_size for each in ours}

    def count_bytes(self, state: dict[str, Any]) -> tuple[float, float]:
        """Returns about how many bytes of rows `write` would write, and how many the state has."""
        sizes, counts = self.sizes(), np.zeros(2)

        def count(place: Place, buffer: dict[str, Any]) -> None:
            if rows := _large_rows(buffer):
                n_unsaved = len(self._plan(place, buffer, rows, sizes)[1])
                counts[:] += n_unsaved * rows.row_bytes, rows.n_rows * rows.row_bytes

        _map_buffers(count, state)
        return counts[0], counts[1]

    def write(self, state: dict[str, Any]) -> tuple[dict[str, Any], float, float]:
        """Writes the rows that no file has. Returns the state without rows, and what `count_bytes` did.

        Under 'row_files', that state lists all the files that it needs, if any.
        """
        sizes, counts, written, needed = self.sizes(), np.zeros(2), {}, []

        def write_rows(place: Place, buffer: dict[str, Any]) -> dict[str, Any]:
            if 'stored' in buffer:  # A part has kept what `read` gave it, to use later.
                needed.extend(buffer[_FILES])
                return {key: value for key, value in buffer.items() if key != 'stored'}
            if not (rows := _large_rows(buffer)):
                return buffer
            saved, unsaved = self._plan(place, buffer, rows, sizes)
            counts[:] += len(unsaved) * rows.row_bytes, rows.n_rows * rows.row_bytes
            serial, names = _numbers(buffer['serial']), RowLayout(buffer['signature']).describe()
            step = 1 + int(_MAX_FILE_BYTES / rows.row_bytes)
            for start in range(0, len(unsaved), step):
                slots = unsaved[start : start + step]
                name = f'{state["epoch"]:06d}-{secrets.token_hex(8)}.rows'
                index = slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] < len(slots) else slots
                columns = {label: column[index] for label, column in zip(names, rows.columns, strict=True)}
                places = {'slots': packed(slots.astype(np.int32)), 'serial': packed(serial[slots])}
                write_archive(self._folder / name, _KIND, {'name': name, 'columns': columns} | places)
                saved.files.append(_File(name, len(slots), (self._folder / name).stat().st_size))
                saved.homes[slots] = len(saved.files)
            written[place] = _compact(saved)
            apart = {key: value for key, value in buffer.items() if key not in ('columns', 'pieces')}
            apart |= {key: packed(buffer[key]) for key in ('serial', 'slots') if buffer[key].ndim == 1}
            needed.extend(files := [each.name for each in saved.files])
            return apart | {'version': APART_VERSION, 'stretches': rows.stretches, _FILES: files}

        state = _map_buffers(write_rows, state)
        self._written, self._read = written, {}
        return state | ({'row_files': needed} if needed else {}), counts[0], counts[1]

    def _plan(
        self, place: Place, buffer: dict[str, Any], rows: _Rows, sizes: dict[str, int]
    ) -> tuple[_Saved, np.ndarray]:
        """Returns the buffer in the files that it will go on using, and the slots that are to be written."""
        serial, before = _numbers(buffer['serial']), self._written.get(place)
        lineage = buffer['n_added'].lineage
        if before is None or before.token != lineage.token:
            before = self._read.get(lineage.parent)
        is_wanted, homes, files = np.zeros(len(serial), bool), np.zeros(len(serial), np.int32), []
        for start, stop in rows.stretches:
            is_wanted[start:stop] = True
        if before is not None and before.n_added <= buffer['n_added']:
            homes[: len(before.homes)] = before.homes
            homes *= is_wanted & (serial < before.n_added)
            n_live = np.bincount(homes, minlength=1 + len(before.files))[1:]
            n_live *= [sizes.get(each.name) == each.size for each in before.files]  # Any that is lost.
            n_stored = np.array([each.n_rows for each in before.files])
            is_kept = _worth_keeping(n_live, n_stored, rows.n_rows, rows.row_bytes)
            homes = np.append(0, np.cumsum(is_kept) * is_kept)[homes]
            files = [each for each, kept in zip(before.files, is_kept, strict=True) if kept]
        saved = _Saved(lineage.token, int(buffer['n_added']), files, homes)
        return saved, np.flatnonzero(is_wanted & (homes == 0))

    def read(self, state: Any) -> Any:
        """Checks the files that a checkpoint's state, or a part of it, needs. Returns it for `set_state`."""
        found: dict[int | None, _Saved] = {}

        def find_rows(place: Place, buffer: dict[str, Any]) -> dict[str, Any]:
            if _FILES not in buffer:
                return buffer
            serial = unpacked(buffer['serial'])
            saved = _Saved(secrets.randbits(63), buffer['n_added'], [], np.zeros(len(serial), np.int32))
            for name in buffer[_FILES]:
                slots, _, _, n_rows = _read_file(self._folder, name, serial)
                saved.files.append(_File(name, n_rows, (self._folder / name).stat().st_size))
                saved.homes[slots] = len(saved.files)
            if not all(saved.homes[start:stop].all() for start, stop in buffer['stretches']):
                raise DataError(f'Its files in {self._folder} lack some of them')
            found[saved.token] = _compact(saved)
            stored = StoredRows(saved.token, _Lots(self._folder, buffer[_FILES], serial))
            return buffer | {'serial': serial, 'slots': unpacked(buffer['slots']), 'stored': stored}

        try:
            state = _map_buffers(find_rows, state)
        except (LookupError, TypeError, ValueError, AttributeError, MemoryError) as error:
            if isinstance(error, DataError):
                raise
            raise DataError(f'They do not fit the files in {self._folder}: {error!r}') from error
        self._read = found or self._read
        return state


@dataclasses.dataclass
class _Lots:
    """Reads one file at a time, so that a buffer on disk may be larger than memory."""

    folder: pathlib.Path
    names: list[str]
    serial: np.ndarray

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, Any]]]:
        return (_read_file(self.folder, name, self.serial)[:3] for name in self.names)


def _read_file(
    folder: pathlib.Path, name: str, serial: np.ndarray
) -> tuple[np.ndarray, np.ndarray, dict[str, Any], int]:
    """Returns the slots of the rows that are still held, their indices, and all the rows and their count."""
    if not re.fullmatch(_NAME, name):
        raise DataError(f'{name!r:.80} is not the name of a file of rows')
    file = read_archive(folder / name, _KIND)
    if file['name'] != name:
        raise DataError(f'{folder / name} is a copy of another file, {file["name"]!r:.80}')
    slots = unpacked(file['slots'])
    index = np.flatnonzero(serial[slots] == unpacked(file['serial']))
    return slots[index], index, file['columns'], len(slots)


def _worth_keeping(n_live: np.ndarray, n_stored: np.ndarray, n_rows: int, row_bytes: float) -> np.ndarray:
    """Says which files to go on using. The live rows of the others are written again.

    The emptiest go until there are no more dead rows than the `n_rows` in all. Each of those is over half
    dead, so in the long run this writes fewer rows than are added.
    """
    is_kept, order = n_live > 0, np.argsort(-n_live / n_stored, kind='stable')
    is_kept[order] &= np.cumsum((n_stored - n_live)[order]) <= n_rows
    is_small = is_kept & (n_live * row_bytes < _SMALL_BYTES)
    return is_kept & ~is_small if is_small.sum() >= _MAX_SMALL_FILES else is_kept


def _compact(saved: _Saved) -> _Saved:
    """Returns it with a byte or two for each slot."""
    return dataclasses.replace(saved, homes=saved.homes.astype(np.min_scalar_type(len(saved.files))))


def _numbers(serial: np.ndarray) -> np.ndarray:
    return serial if serial.ndim == 1 else unpacked(serial)


def _large_rows(buffer: dict[str, Any]) -> _Rows | None:
    """Returns the rows in a buffer's state, if they are worth files of their own."""
    if 'pieces' in buffer:
        columns, stretches = buffer['n_added'].columns, [piece[:2] for piece in buffer['pieces']]
    elif 'columns' in buffer:
        columns, stretches = buffer['columns'], [(0, len(buffer['serial']))]
    else:
        return None
    if not (n_rows := sum(stop - start for start, stop in stretches)):
        return None
    columns = [CompressedRows.unpacked(each) if isinstance(each, dict) else each for each in columns]
    sample = [column[:: 1 + len(column) // 256] for column in columns]  # Compressed rows differ in size.
    row_bytes = sum(column.nbytes / len(column) for column in sample)
    return _Rows(columns, stretches, n_rows, row_bytes) if n_rows * row_bytes >= _SMALL_BYTES else None


def _map_buffers(function: Callable[[Place, dict[str, Any]], Any], node: Any, place: Place = ()) -> Any:
    """Applies `function` to the state of each buffer within `node`."""
    if (
        isinstance(node, dict)
        and 'serial' in node
        and (_FILES in node or type(node.get('n_added')) is TracedCount)
    ):
        return function(place, node)
    if not pytree.is_container(node):
        return node
    children = pytree.children(node).items()
    return pytree.rebuild(node, [_map_buffers(function, child, (*place, key)) for key, child in children])
