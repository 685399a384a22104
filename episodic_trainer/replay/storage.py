"""The pool of rows: one column for each leaf of the row's pytree, addressed by slot number."""

import contextlib
import contextvars
import errno
import io
import itertools
import math
import mmap
import os
import pathlib
import sys
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.replay.lazy_kernels import kernels
from episodic_trainer.replay.options import BufferOptions
from episodic_trainer.support.archive import Packable
from episodic_trainer.support.compression import lz4_block
from episodic_trainer.support.locks import try_lock

_MIN_COMPRESSED_ROW_BYTES = 256  # A smaller row would not pay for the bytes object that holds it.
_BLOCK_BYTES = 1 << 24
_MIN_UNMAPPED_ROW_BYTES = 2048  # A shorter row takes far less time to copy than a system call does.

_is_unjoined = contextvars.ContextVar('is_unjoined', default=False)


@contextlib.contextmanager
def unjoined_rows() -> Iterator[None]:
    """Inside it, states have compressed rows as `CompressedRows`, which spares copying them all."""
    before = _is_unjoined.set(True)
    try:
        yield
    finally:
        _is_unjoined.reset(before)


def row_bytes(signature: TensorSignature) -> int:
    """Returns the size of one row."""
    return math.prod(signature.shape) * signature.dtype.itemsize


class MemoryColumn:
    """Rows in an array that grows in place."""

    def __init__(self, signature: TensorSignature) -> None:
        self.signature = signature
        self._row_bytes = row_bytes(signature)
        self._hold(np.empty((0, *signature.shape), signature.dtype))

    def _hold(self, array: np.ndarray) -> None:
        self.array = array
        # NumPy scatters rows three times as fast when each is one opaque element.
        self._records = np.ndarray(len(array), f'V{self._row_bytes}', array)
        self._bytes = np.ndarray((len(array), self._row_bytes), np.uint8, array)

    def grow(self, n_slots: int) -> None:
        shape = (n_slots, *self.signature.shape)
        del self._records, self._bytes
        try:  # Unlike a copy, this never holds the rows twice.
            self.array.resize(shape, refcheck=True)
        except ValueError:  # Someone holds a view, such as the state that is being saved.
            grown = np.empty(shape, self.array.dtype)
            grown[: len(self.array)] = self.array
            self.array = grown
        finally:
            self._hold(self.array)

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        """Stores rows that have the column's own shape and dtype."""
        if self._row_bytes:
            self._records[slots] = rows.ravel().view(self._records.dtype)

    def read(self, slots: np.ndarray) -> np.ndarray:
        rows = np.empty((len(slots), *self.signature.shape), self.signature.dtype)
        if self._row_bytes:
            kernels.draws.gather(self._bytes, slots, rows.ravel().view(np.uint8))
        return rows

    def get_state(self, n_rows: int) -> Any:
        return self.array[:n_rows]


class DiskColumn(MemoryColumn):
    """Rows in a memory-mapped scratch file, which goes when the column does."""

    def __init__(self, signature: TensorSignature, directory: pathlib.Path) -> None:
        super().__init__(signature)
        directory.mkdir(parents=True, exist_ok=True)
        for other in directory.glob('rows-*.scratch'):  # A killed process leaves its files, but no lock.
            with contextlib.suppress(OSError), other.open('rb') as file:
                if other.stat().st_size and try_lock(file.fileno()):
                    other.unlink()
        self._descriptor, name = tempfile.mkstemp('.scratch', 'rows-', directory)
        try_lock(self._descriptor)
        weakref.finalize(self, _remove, self._descriptor, name)

    def grow(self, n_slots: int) -> None:
        size = n_slots * row_bytes(self.signature)
        if hasattr(os, 'posix_fallocate'):  # A full disk is then an error here, not a crash at a later write.
            os.posix_fallocate(self._descriptor, 0, size)
        else:
            os.ftruncate(self._descriptor, size)
        self._hold(self._mapped(n_slots))

    def _mapped(self, n_slots: int) -> np.ndarray:
        mapped = mmap.mmap(self._descriptor, n_slots * self._row_bytes)
        return np.frombuffer(mapped, self.signature.dtype).reshape(n_slots, *self.signature.shape)


class WideDiskColumn(DiskColumn):
    """Long rows, such as pictures, which go to and from their file by calls and so never stay resident."""

    def __init__(self, signature: TensorSignature, directory: pathlib.Path) -> None:
        super().__init__(signature, directory)
        self._file = io.FileIO(self._descriptor, 'r+', closefd=False)

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        for slot, row in zip(slots.tolist(), np.ascontiguousarray(rows), strict=True):
            self._file.seek(slot * self._row_bytes)
            if self._file.write(row.data) != self._row_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def read(self, slots: np.ndarray) -> np.ndarray:
        rows = np.empty((len(slots), *self.signature.shape), self.signature.dtype)
        for slot, row in zip(slots.tolist(), rows, strict=True):
            self._file.seek(slot * self._row_bytes)
            self._file.readinto(row.data)
        return rows

    def get_state(self, n_rows: int) -> Any:
        return self._mapped(len(self.array))[:n_rows]  # Its pages go when the state does.


def _remove(descriptor: int, name: str) -> None:
    os.close(descriptor)
    with contextlib.suppress(OSError):
        os.unlink(name)


class CompressedColumn(MemoryColumn):
    """Rows compressed one by one with LZ4."""

    def __init__(self, signature: TensorSignature) -> None:
        self.signature = signature
        self.array = np.empty(0, object)

    def grow(self, n_slots: int) -> None:
        self.array = with_room(self.array, n_slots, n_slots)

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        compress = lz4_block().compress
        self.array[slots] = np.array([compress(row) for row in np.ascontiguousarray(rows)], object)

    def read(self, slots: np.ndarray) -> np.ndarray:
        return _decompress(self.array[slots], self.signature)

    def get_state(self, n_rows: int) -> Any:
        rows = CompressedRows(self.array[:n_rows].copy())
        return rows if _is_unjoined.get() else rows.packed()


class CompressedRows(Packable):
    """Compressed rows: an array of `bytes`, which are joined only for saving."""

    def __init__(self, blocks: np.ndarray) -> None:
        self.blocks = blocks

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: slice | np.ndarray) -> 'CompressedRows':
        return CompressedRows(self.blocks[index])

    @classmethod
    def unpacked(cls, state: dict[str, np.ndarray]) -> 'CompressedRows':
        """Undoes `packed`."""
        data, edges = state['lz4'].data, itertools.pairwise(state['ends'].tolist())
        return cls(np.array([bytes(data[start:stop]) for start, stop in edges], object))

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.blocks))

    def packed(self) -> dict[str, np.ndarray]:
        ends = np.cumsum([0, *map(len, self.blocks)])
        return {'lz4': np.frombuffer(b''.join(self.blocks), np.uint8), 'ends': ends}


def _decompress(rows: Any, signature: TensorSignature) -> np.ndarray:
    data = bytearray().join(map(lz4_block().decompress, rows))
    return np.frombuffer(data, signature.dtype).reshape(len(rows), *signature.shape)


class Storage:
    """The columns of a buffer. Slots are taken from 0 upwards, and reused once all are taken."""

    def __init__(self, signatures: list[TensorSignature], options: BufferOptions) -> None:
        self._capacity, self._memory_limit = options.capacity, options.memory_limit
        self._directory = None if options.directory is None else pathlib.Path(options.directory)
        self._n_slots = 0
        self.row_bytes = sum(map(row_bytes, signatures))
        self.columns = [
            CompressedColumn(each)
            if options.compression and row_bytes(each) >= _MIN_COMPRESSED_ROW_BYTES
            else MemoryColumn(each)
            for each in signatures
        ]

    def reserve(self, n_slots: int) -> None:
        """Makes room for `n_slots` rows, moving to disk on passing the memory limit."""
        if n_slots <= self._n_slots:
            return
        n_slots = min(self._capacity, max(n_slots, self._n_slots * 5 // 4))
        directory = self._directory if n_slots * self.row_bytes > self._memory_limit else None
        try:
            for index, column in enumerate(self.columns):
                if directory and type(column) is MemoryColumn and row_bytes(column.signature):
                    is_wide = row_bytes(column.signature) >= _MIN_UNMAPPED_ROW_BYTES
                    moved = (WideDiskColumn if is_wide else DiskColumn)(column.signature, directory)
                    moved.grow(n_slots)
                    moved.write(np.arange(len(column.array)), column.array)
                    self.columns[index] = moved
                elif len(column.array) < n_slots:
                    column.grow(n_slots)
        except (MemoryError, OSError) as error:
            where = f'in {directory}' if directory else 'in memory'
            cause = getattr(error, 'strerror', None) or os.strerror(errno.ENOMEM)
            raise UsageError(
                f'The replay buffer cannot keep {n_slots * self.row_bytes / 1e9:.2f} GB {where}: {cause}. '
                'Lower replay_buffer_capacity, set replay_buffer_directory to a disk with room, or set '
                "replay_buffer_compression='lz4'."
            ) from error
        self._n_slots = n_slots

    def load(self, states: list[Any], slots: np.ndarray, index: np.ndarray) -> None:
        """Fills reserved slots with the rows at `index` in what columns of any kind saved, by blocks."""
        step = 1 + _BLOCK_BYTES // (1 + self.row_bytes)
        for column, state in zip(self.columns, states, strict=True):
            for start in range(0, len(slots), step):
                part = slice(start, start + step)
                try:
                    rows = _rows_at(state, index[part], column.signature)
                except (IndexError, ValueError) as error:
                    raise DataError(
                        f'The saved buffer is damaged: its rows do not fit it: {error}'
                    ) from error
                column.write(slots[part], rows)


def _rows_at(state: Any, index: np.ndarray, signature: TensorSignature) -> np.ndarray:
    if isinstance(state, CompressedRows):
        return _decompress(state.blocks[index], signature)
    if isinstance(state, dict):
        edges = zip(state['ends'][index].tolist(), state['ends'][index + 1].tolist(), strict=True)
        return _decompress([state['lz4'][start:stop] for start, stop in edges], signature)
    rows = state[index[0] : index[-1] + 1] if index[-1] - index[0] < len(index) else state[index]
    return np.asarray(rows, signature.dtype).reshape(len(index), *signature.shape)


def with_room(array: np.ndarray, size: int, limit: int = sys.maxsize) -> np.ndarray:
    """Returns `array`, or a longer copy ending in zeros, with from `size` to `limit` rows."""
    if size <= len(array):
        return array
    grown = np.zeros((min(max(size, len(array) * 3 // 2), limit), *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
