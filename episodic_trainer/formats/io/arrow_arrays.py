"""Reads Arrow and Parquet files into NumPy arrays, within the limits."""

import contextlib
import functools
import json
import os
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.io import limits, pickles
from episodic_trainer.support.imports import import_extra

_PARQUET_MAGIC = b'PAR1'


@functools.cache
def _import(module: str = 'pyarrow') -> Any:
    return import_extra(module, 'formats', 'Reading Arrow and Parquet')


def is_parquet(path: str | os.PathLike[str]) -> bool:
    """Says whether a file starts as Parquet does, without importing Arrow."""
    with open(path, 'rb') as file:
        return file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def open_parquet(path: str | os.PathLike[str]) -> Any:
    """Returns a `ParquetFile`, having checked the sizes that it declares."""
    file = _import('pyarrow.parquet').ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    limits.check_columns(file.metadata.num_columns)
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        limits.check_decompressed_size(group.total_byte_size, f'Row group {index}')
        limits.check_array((group.num_rows,), 8, f'Row group {index}')
    return file


def parquet_batches(
    file: Any, columns: list[str] | None = None, *, max_bytes: int = 8 << 20, max_rows: int = 4096
) -> Iterator[Any]:
    """Yields the rows of an open Parquet file in checked record batches, of about `max_bytes` at most."""
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        rows = min(max(1, max_bytes * group.num_rows // max(1, group.total_byte_size)), max_rows)
        for batch in file.iter_batches(rows, [index], columns, use_threads=False):
            batch.validate(full=True)
            yield batch


def feather_batches(path: str | os.PathLike[str], *, max_rows: int) -> Iterator[Any]:
    """Yields checked record batches of an Arrow file or stream, after an empty one that shows its schema."""
    arrow = _import()
    options = arrow.ipc.IpcReadOptions(use_threads=False)
    with open(path, 'rb') as file:
        is_stream = not file.peek().startswith(b'ARROW1')
        _check_unpacked_sizes(path, 0 if is_stream else 8)
        reader = (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(file, options=options)
        limits.check_columns(len(reader.schema))
        yield arrow.RecordBatch.from_pylist([], reader.schema)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            limits.check_decompressed_size(max(batch.get_total_buffer_size(), 8 * len(batch)), 'A batch')
            batch.validate(full=True)
            yield from (batch.slice(start, max_rows) for start in range(0, len(batch), max_rows))


def _check_unpacked_sizes(path: str | os.PathLike[str], start: int) -> None:
    """Refuses a compressed batch that is beyond the limit. Arrow tells its size only by unpacking it."""
    arrow = _import()
    # If the messages from byte `start` on cannot be walked, the reader will say whether that matters.
    with arrow.memory_map(os.fspath(path)) as file, contextlib.suppress(arrow.ArrowException, OSError):
        file.seek(start)
        for message in arrow.ipc.MessageReader.open_stream(file):
            limits.check_decompressed_size(_unpacked_size(message), 'A batch')


def _unpacked_size(message: Any) -> int:
    """Adds up the sizes with which compressed buffers begin. The fields are those of Arrow's Message.fbs."""
    content = memoryview(message.metadata)

    def number(format: str, position: int) -> int:
        return struct.unpack_from(format, content, position)[0]

    def field(table: int, index: int) -> int:
        """Follows a field of a FlatBuffers table; returns 0 if it is absent."""
        slots, slot = table - number('<i', table), 4 + 2 * index
        offset = number('<H', slots + slot) if slot < number('<H', slots) else 0
        return offset and table + offset + number('<I', table + offset)

    if message.type not in ('record batch', 'dictionary'):
        return 0
    batch = field(number('<I', 0), 2)
    if message.type == 'dictionary':
        batch = field(batch, 1)
    buffers, compression = field(batch, 2), field(batch, 3)
    if not (buffers and compression):
        return 0
    spans = np.frombuffer(content, '<i8', 2 * number('<I', buffers), buffers + 4).reshape(-1, 2)
    body = memoryview(message.body or b'')
    return sum(max(0, *struct.unpack_from('<q', body, offset)) for offset, size in spans.tolist() if size)


def read_tables(paths: list[str]) -> Any:
    """Returns one table with the rows of all the Arrow or Parquet files, each read whole."""
    arrow, tables = _import(), []
    for path in paths:
        limits.check_decompressed_size(os.path.getsize(path), os.path.basename(path))
        with open(path, 'rb') as file:
            content = file.read()
        if content.startswith(_PARQUET_MAGIC):
            tables.append(open_parquet(arrow.BufferReader(content)).read(use_threads=False))
        else:
            options = arrow.ipc.IpcReadOptions(use_threads=False)
            tables.append(arrow.ipc.open_file(content, options=options).read_all())
        tables[-1].validate(full=True)  # Arrow trusts offsets, and would read beyond a damaged buffer.
    return tables[0] if len(tables) == 1 else arrow.concat_tables(tables)


def to_columns(table: Any) -> dict[str, PyTree]:
    """Returns a table or a record batch as `to_numpy` gives each of its columns."""
    pairs = zip(table.columns, table.schema, strict=True)
    return {field.name: to_numpy(column, field) for column, field in pairs}


def to_numpy(column: Any, field: Any, depth: int = 0) -> PyTree:
    """Returns a column of N rows as a pytree of writable `[N, ...]` arrays.

    Structs become dicts. Lists of one length become an axis, or the shape in the field's metadata.
    Text, bytes, lists of several lengths and columns with gaps become arrays of objects.
    """
    arrow = _import()
    limits.check_nesting(depth, f'The column {field.name!r}')
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    shape = _declared_shape(field)
    column = getattr(column, 'storage', column)
    kind, types = column.type, arrow.types
    if types.is_struct(kind):
        return {
            child.name: to_numpy(array, child, depth + 1)
            for child, array in zip(kind, column.flatten(), strict=True)
        }
    if not column.null_count:
        if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
            return column.to_numpy(zero_copy_only=False, writable=True)
        if (width := _common_length(column)) is not None:
            values = to_numpy(column.flatten(), kind.value_field, depth + 1)
            if isinstance(values, np.ndarray):
                return values.reshape(len(column), *((width, *values.shape[1:]) if shape is None else shape))
    return np.fromiter(column.to_pylist(), object, len(column))


def _common_length(column: Any) -> int | None:
    """Returns the length of every list in `column`, or `None` unless it has lists of one length."""
    if hasattr(column.type, 'list_size'):
        return column.type.list_size
    if not hasattr(column.type, 'value_field') or not len(column):
        return None
    lengths = np.diff(column.offsets.to_numpy())
    return int(lengths[0]) if (lengths == lengths[0]).all() else None


def _declared_shape(field: Any) -> tuple[int, ...] | None:
    """Returns the shape of one row, where Minari, Ray or Arrow's tensor type has stated it."""
    metadata = field.metadata or {}
    if hasattr(field.type, 'shape'):
        return tuple(field.type.shape)
    if b'shape' in metadata:
        return tuple(int(size) for size in metadata[b'shape'].split(b',') if size)
    if metadata.get(b'ARROW:extension:name', b'').startswith(b'ray.data.arrow_tensor'):
        stated = metadata[b'ARROW:extension:metadata']  # Some releases of Ray pickle it.
        return tuple(json.loads(stated) if stated.startswith(b'[') else pickles.load_arrays(stated))
    return None
