"""Compiling functions with Numba. Importing this module imports Numba, so do that only when it is needed."""

import functools
import pathlib
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar('Function', bound=Callable[..., Any])

# Without Numba's runtime, passing arrays around costs no counting of references.
_OPTIONS: dict[str, Any] = {'error_model': 'numpy', '_nrt': False}
_INNER: dict[str, Any] = _OPTIONS | {
    'no_cpython_wrapper': True,
    'no_cfunc_wrapper': True,
    'forceinline': True,
}


@functools.cache
def _checksum(folder: pathlib.Path) -> int:
    sources = (path.read_bytes() for path in sorted(folder.glob('*.py')))
    return zlib.crc32(b''.join(source for source in sources if b'support.compiled' in source))


def compiled(function: Function) -> Function:
    """Compiles a function at its first call, and keeps the result on disk if any cache folder is writable.

    The function cannot make arrays, so its caller passes in those to fill. It may call compiled functions
    of its own folder.
    """
    # Numba notices a change only in the function's own file. It names the cache after the function.
    function.__qualname__ += f'_{_checksum(pathlib.Path(function.__code__.co_filename).parent):08x}'
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def inner(function: Function) -> Function:
    """Marks a function that only compiled ones call, which is quicker to compile."""
    return numba.njit(**_INNER)(function)


def inlined(function: Function) -> Function:
    """Marks one that is written out wherever it is called, and so may return part of an array."""
    return numba.njit(inline='always', **_OPTIONS)(function)
