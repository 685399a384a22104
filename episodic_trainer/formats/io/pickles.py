"""Reads pickled NumPy arrays without unpickling.

The opcodes are interpreted here, and only those that build plain data. Nothing is imported or called
by name, and nothing is allocated beyond the bytes that the pickle really holds.
"""

import contextlib
import dataclasses
import itertools
import pickletools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.io import limits

_LITERAL = re.compile(r'(SHORT_)?BIN(UNICODE|BYTES|STRING)8?|BYTEARRAY8|BININT[12]?|INT|LONG1|BINFLOAT')
_LITERALS = {opcode.name for opcode in pickletools.opcodes if _LITERAL.fullmatch(opcode.name)}
_CONSTANTS = {'NONE': None, 'NEWTRUE': True, 'NEWFALSE': False, 'EMPTY_TUPLE': ()}
_NUMPY_MODULE = re.compile(r'numpy(\._?core\.(multiarray|numeric))?')
_NUMPY_NAMES = ('dtype', 'ndarray', '_reconstruct', '_frombuffer', 'scalar')
_OTHER_NAMES = {
    ('collections', 'OrderedDict'),
    ('_codecs', 'encode'),  # Protocol 2 has no bytes, and spells them as calls.
    ('__builtin__', 'bytes'),
    ('imitation.data.types', 'Trajectory'),  # Plain records, whose state is a dict.
    ('imitation.data.types', 'TrajectoryWithRew'),
}
_MAX_NODES = 100_000


@dataclasses.dataclass(eq=False, repr=False)
class _Call:
    """A call that the pickle asks for, noted down and never made."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None


def plain_dtype(code: Any) -> np.dtype:
    """Returns the dtype that a code such as '<f4' names, which must be one of plain numbers."""
    if not isinstance(code, str) or not re.fullmatch(r'[<>|=]?(b1|[iu][1248]|f[248])', code):
        raise DataError(f'It holds an array of the dtype {code!r:.40}, but only arrays of numbers are read.')
    return np.dtype(code)


def load_arrays(pickled: bytes) -> PyTree:
    """Returns the arrays and numbers in a pickle, in their dicts and tuples. Anything else is refused."""
    budget = iter(range(_MAX_NODES))  # Shared references can make a short pickle stand for a vast tree.

    def build(node: Any, depth: int) -> PyTree:
        limits.check_nesting(depth, 'A pickled value')
        if next(budget, None) is None:
            raise DataError(f'A pickled value has more parts than the limit of {_MAX_NODES:,}.')
        if isinstance(node, dict):
            return {key: build(child, depth + 1) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(build(child, depth + 1) for child in node)
        if isinstance(node, int | float):
            return node
        if not isinstance(node, _Call):
            raise _refusal(f'a {type(node).__name__}')
        return _array(node)

    return build(_interpret(pickled), 0)


def load_data(pickled: bytes) -> Any:
    """Like `load_arrays`, for a whole file. An array of objects becomes a list, and text becomes `None`."""
    n_nodes = n_bytes = 0

    def build(node: Any, depth: int) -> Any:
        nonlocal n_nodes, n_bytes
        limits.check_nesting(depth, 'A pickled value')
        n_nodes += 1
        if n_nodes > max(_MAX_NODES, len(pickled)) or n_bytes > max(64 << 20, 16 * len(pickled)):
            raise DataError('It repeats its parts so often that they far outgrow the file. Use np.savez.')
        match node:
            case dict():
                return {key: build(child, depth + 1) for key, child in node.items()}
            case list() | tuple():
                return [build(child, depth + 1) for child in node]
            case int() | float():
                return node
            case _Call('Trajectory' | 'TrajectoryWithRew', _, dict() as fields):
                return build(fields, depth + 1)
            case _Call('_reconstruct', _, (_, shape, _, _, list() as items)):
                return build(items, depth + 1) if len(shape) == 1 else None
            case _Call() if not _is_text(node):
                array = _array(node)
                n_bytes += limits.check_array(array.shape, array.itemsize, 'A pickled array')
                return array
        return None

    return build(_interpret(pickled), 0)


def first_texts(file: BinaryIO) -> Iterator[str]:
    """Yields the short strings near the start of a pickle, among which are its first keys."""
    with contextlib.suppress(ValueError, MemoryError, OverflowError):
        for _, argument, _ in itertools.islice(pickletools.genops(file), 5 * _MAX_NODES):
            if isinstance(argument, str) and len(argument) < 80:
                yield argument


def _is_text(call: _Call) -> bool:
    parts = (*call.arguments[:2], *(call.state[:3] if isinstance(call.state, tuple) else ()))
    dtypes = (part for part in parts if isinstance(part, _Call) and part.name == 'dtype')
    return call.name in ('encode', 'bytes') or any(dtype.arguments[0][0] in 'SUM' for dtype in dtypes)


def _interpret(pickled: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        items = stack[start:]
        del stack[start:]
        return items

    argument: Any
    for opcode, argument, _ in pickletools.genops(pickled):
        match name := opcode.name:
            case 'MEMOIZE' | 'BINPUT' | 'LONG_BINPUT':
                memo[len(memo) if argument is None else argument] = stack[-1]
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case 'BINGET' | 'LONG_BINGET':
                stack.append(memo[argument])
            case 'MARK':
                marks.append(len(stack))
            case 'TUPLE' | 'TUPLE1' | 'TUPLE2' | 'TUPLE3':
                stack.append(tuple(pop(None if name == 'TUPLE' else int(name[-1]))))
            case 'EMPTY_DICT' | 'EMPTY_LIST':
                stack.append({} if name == 'EMPTY_DICT' else [])
            case 'APPEND' | 'APPENDS':
                items = pop(1 if name == 'APPEND' else None)
                stack[-1].extend(items)
            case 'SETITEM' | 'SETITEMS':
                items = pop(2 if name == 'SETITEM' else None)
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise _refusal('a dict whose keys are not text')
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case 'GLOBAL' | 'STACK_GLOBAL':
                stack.append(_named(*(argument.split(' ') if name == 'GLOBAL' else pop(2))))
            case 'REDUCE' | 'NEWOBJ':
                callee, arguments = pop(2)
                stack.append({} if callee.name == 'OrderedDict' else _Call(callee.name, arguments))
            case 'BUILD':
                state = stack.pop()
                stack[-1].state = state
            case 'PROTO' | 'FRAME' | 'STOP' | 'READONLY_BUFFER':
                pass
            case _:
                raise _refusal(f'the opcode {name}')
    return stack.pop()


def _named(module: str, name: str) -> _Call:
    is_numpy = _NUMPY_MODULE.fullmatch(module) and name in _NUMPY_NAMES
    if not is_numpy and (module, name) not in _OTHER_NAMES:
        raise _refusal(f'{f"{module}.{name}"!r:.80}')
    return _Call(name)


def _array(call: _Call) -> np.ndarray:
    match call:
        case _Call('_frombuffer', (data, dtype, shape, 'C' | 'F' as order, *axes)) if not any(axes):
            pass
        case _Call('_frombuffer', (data, dtype, shape, 'K', axes)):
            return _array(_Call('_frombuffer', (data, dtype, shape, 'C'))).transpose(axes)
        case _Call('_reconstruct', _, (_, shape, dtype, is_fortran, data)):
            order = 'F' if is_fortran else 'C'
        case _Call('scalar', (dtype, data)):
            shape, order = (), 'C'
        case _:
            raise _refusal(f'numpy.{call.name}')
    dtype = plain_dtype(dtype.state[1] + dtype.arguments[0])
    return np.frombuffer(_bytes(data), dtype).reshape(shape, order=order)


def _bytes(data: Any) -> Any:
    match data:
        case _Call('bytes', ()):
            return b''
        case _Call('encode', (str() as text, 'latin1')) | (str() as text):  # The latter is Python 2's.
            return text.encode('latin1')
    return data


def _refusal(what: str) -> DataError:
    return DataError(
        f'It holds a pickle of {what}. Only NumPy arrays of numbers are read, as other pickles can run code.'
    )
