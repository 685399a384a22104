"""How much a file may ask of this machine. Real data stays far below; damaged data is refused quickly."""

import math
import zlib
from collections.abc import Iterable

from episodic_trainer.core.errors import DataError

MAX_RECORD_BYTES = 2 << 30
"""One stored record, line or sidecar file."""

MAX_DECOMPRESSED_BYTES = 4 << 30
"""One array or decompressed value."""

MAX_NESTING = 32
"""Levels of dicts, tuples and groups."""

MAX_COLUMNS = 110_000
"""Of one table. An Atari frame, with a column for each colour of each pixel, fits."""

MAX_MEMBERS = 200_000
"""Files in one zip."""

MAX_EXPANSION = 500
"""How many times its own size a compressed table or a zip may unpack to, beyond the first 64 MiB."""


def check_record_size(size: int, what: str) -> None:
    """Refuses a stored record of `size` bytes, before it is read, if that is beyond the limit."""
    _check_bytes(size, MAX_RECORD_BYTES, what, 'one record')


def check_decompressed_size(size: int, what: str) -> None:
    """Refuses a value that would take `size` bytes in memory if that is beyond the limit."""
    _check_bytes(size, MAX_DECOMPRESSED_BYTES, what, 'one array or decompressed value')


def check_array(shape: Iterable[int], itemsize: int, what: str) -> int:
    """Returns the bytes that an array of a declared shape would take. Call it before allocating."""
    shape = tuple(map(int, shape))
    if len(shape) > MAX_NESTING or any(size < 0 for size in shape):
        raise DataError(f'{what} declares the impossible shape {shape!r:.200}. The file is probably damaged.')
    # An axis of length 0 must not hide a huge one, which a later loop or reshape would act on.
    check_decompressed_size(math.prod(size or 1 for size in shape) * itemsize, f'{what}, of shape {shape},')
    return math.prod(shape) * itemsize


def check_nesting(depth: int, what: str) -> None:
    """Refuses to descend to level `depth` of a nested value if that is beyond the limit."""
    if depth > MAX_NESTING:
        raise nesting_error(what)


def nesting_error(what: str) -> DataError:
    return DataError(f'{what} is nested beyond the limit of {MAX_NESTING} levels. Flatten it.')


def check_columns(count: int) -> None:
    """Refuses a table of `count` columns if that is beyond the limit."""
    if count > MAX_COLUMNS:
        raise DataError(
            f'it has {count:,} columns, but the limit is {MAX_COLUMNS:,}. Write each vector as a list in '
            'one cell, or save arrays with np.savez.'
        )


def check_archive(n_members: int, size: int) -> None:
    """Refuses a zip whose files, of `size` bytes in all, are beyond the limits."""
    if n_members > MAX_MEMBERS or size > MAX_DECOMPRESSED_BYTES:
        raise DataError(
            f'it unpacks to {size:,} bytes in {n_members:,} files, but the limits are '
            f'{MAX_DECOMPRESSED_BYTES:,} and {MAX_MEMBERS:,}. If you trust it, unpack it and give the folder.'
        )


def check_expansion(size: int, packed_size: int) -> None:
    """Refuses a file of `packed_size` bytes that unpacks to `size` or more, if that is beyond the limit."""
    if size > max(64 << 20, MAX_EXPANSION * packed_size):
        raise DataError(
            f'it unpacks to more than the limit of {MAX_EXPANSION} times its size. If you trust it, '
            'unpack it and give what it holds.'
        )


def decompress(data: bytes, what: str, *, limit: int | None = None) -> bytes:
    """Inflates one zlib or gzip stream, stopping as soon as it outgrows the limit.

    Args:
        data: The stream.
        what: Its name in messages.
        limit: A tighter bound in bytes, where the expected size is known.
    """
    limit = MAX_DECOMPRESSED_BYTES if limit is None else min(limit, MAX_DECOMPRESSED_BYTES)
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32 accepts either header.
    try:
        inflated = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise DataError(f'{what} cannot be decompressed ({error}). The file is damaged.') from error
    if len(inflated) > limit:
        raise DataError(f'{what} decompresses to more than its limit of {limit:,} bytes.')
    if not inflater.eof:
        raise DataError(f'{what} is cut off in the middle of its compressed data.')
    return inflated


def _check_bytes(size: int, limit: int, what: str, kind: str) -> None:
    if not 0 <= size <= limit:
        raise DataError(
            f'{what} would take {size:,} bytes, but the limit for {kind} is {limit:,}. '
            'The file is probably damaged; if not, store the data in smaller pieces.'
        )
