"""Compiling functions with Numba. Importing this module imports Numba, so do that only when it is needed."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar('Function', bound=Callable[..., Any])

# Counting references to arrays would take a third of a search's time.
_OPTIONS: dict[str, Any] = {'error_model': 'numpy', '_nrt': False}
_INNER = {'no_cpython_wrapper': True, 'no_cfunc_wrapper': True, 'forceinline': True}


def compiled(function: Function) -> Function:
    """Compiles a function at its first call, and keeps the result on disk if any cache folder is writable.

    The function cannot make arrays, so its caller passes in those to fill. Numba renews the cache only when
    the function's own file changes, so it must call no compiled function of another file.
    """
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def inner(function: Function) -> Function:
    """Marks a function that only compiled ones call, which is quicker to compile."""
    return numba.njit(**_OPTIONS | _INNER)(function)


def inlined(function: Function) -> Function:
    """Marks one that is written out wherever it is called, and so may return part of an array."""
    return numba.njit(inline='always', **_OPTIONS)(function)
