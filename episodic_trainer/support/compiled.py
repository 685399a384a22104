"""Compiling functions with Numba. Importing this module imports Numba, so do that only when it is needed."""

import contextlib
import ctypes
import functools
import pathlib
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils

Function = TypeVar('Function', bound=Callable[..., Any])

# Without Numba's runtime, passing arrays around costs no counting of references.
_OPTIONS: dict[str, Any] = {'error_model': 'numpy', '_nrt': False}
_INNER: dict[str, Any] = _OPTIONS | {
    'no_cpython_wrapper': True,
    'no_cfunc_wrapper': True,
    'forceinline': True,
}
_intrinsic: Any = numba.extending.intrinsic

int64: Any = np.int64
"""Converts to an `int`. Numba would compile a function again for each constant that it is given bare."""


@functools.cache
def _checksum(folder: pathlib.Path) -> int:
    sources = (path.read_bytes() for path in sorted(folder.glob('*.py')))
    return zlib.crc32(b''.join(source for source in sources if b'support.compiled' in source))


class _Cache(caching.FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Skips Numba's import of all that it can compile, SciPy's BLAS included. Compiling still does it."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def compiled(function: Function, **options: Any) -> Function:
    """Compiles a function at its first call, and keeps the result on disk if any cache folder is writable.

    The function cannot make arrays, so its caller passes in those to fill. It may call compiled functions
    of its own folder.
    """
    # Numba notices a change only in the function's own file. It names the cache after the function.
    function.__qualname__ += f'_{_checksum(pathlib.Path(function.__code__.co_filename).parent):08x}'
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _Cache(function)
    return dispatcher


def checked(function: Function) -> Function:
    """Is `compiled`, for a function in which an index outside its array raises `IndexError`."""
    return compiled(function, boundscheck=True, no_cfunc_wrapper=True)


def inner(function: Function) -> Function:
    """Marks a function that only compiled ones call, which is quicker to compile."""
    return numba.njit(**_INNER)(function)


def inlined(function: Function) -> Function:
    """Marks one that is written out wherever it is called, and so may return part of an array."""
    return numba.njit(inline='always', **_OPTIONS)(function)


def checked_inner(function: Function) -> Function:
    """Is `inner`, for what `checked` functions call. LLVM decides whether to write it out there."""
    options: dict[str, Any] = _INNER | {'boundscheck': True, 'forceinline': False}
    return numba.njit(**options)(function)


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Starts to load the memory at an address into the cache. No address can do harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = ir.PointerType(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic('llvm.prefetch', [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return numba.void(numba.intp), generate


@_intrinsic
def copy_bytes(_: Any, to: Any, start: Any, length: Any) -> Any:
    """Is C's `memcpy`, on addresses. The caller must have checked them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return numba.void(numba.intp, numba.intp, numba.intp), generate


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.py_object, ctypes.c_char_p)(
    ('PyCapsule_GetPointer', ctypes.pythonapi)
)


def source_of(bits: np.random.BitGenerator) -> int:
    """Returns what `next_chance` takes: the address of NumPy's `bitgen_t`. Hold `bits.lock` to use it."""
    return _capsule_pointer(bits.capsule, b'BitGenerator')


@_intrinsic
def next_chance(_: Any, source: Any) -> Any:
    """Returns what `Generator.random()` would. Numba's own way in takes 20 µs for each new generator."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        state = ir.IntType(8).as_pointer()
        function = ir.FunctionType(ir.DoubleType(), [state]).as_pointer()
        fields = ir.LiteralStructType([state, state, state, function])  # The last is `next_double`.
        bitgen = builder.load(builder.inttoptr(arguments[0], fields.as_pointer()))
        return builder.call(builder.extract_value(bitgen, 3), [builder.extract_value(bitgen, 0)])

    return numba.float64(numba.intp), generate
