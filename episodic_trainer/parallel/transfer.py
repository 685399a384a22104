"""Sending functions, and the gin bindings that they run under, to our own worker processes.

These pickles never reach a file. `gin.config_str` would not do, because it leaves out the values that
it cannot write and needs every module of the config imported, TensorFlow included. gin has no public
way to list its bindings, so this module reaches into `gin.config`.
"""

import copy
import dataclasses
import functools
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import gin

from episodic_trainer.core.errors import UsageError

_PLAIN = (type(None), bool, int, float, str, bytes)


def dumps(value: Any, what: str) -> bytes:
    """Pickles `value`, lambdas and gin's wrappers included. `what` names it in the error."""
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception as error:
        raise UsageError(
            f'Cannot send {what} to another process: {error}. Nothing sent may hold an open file, a lock, a '
            'generator, a trainer or a run. Make such things where they are used, or use no workers.'
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is gin.REQUIRED:
            return getattr, (gin, 'REQUIRED')
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, gin.config.ConfigurableReference):
            if value.selector == 'gin.constant':
                return _Reference, (copy.deepcopy(value), False)
            return _Reference, (value.scoped_configurable_fn, value.evaluate)
        if _is_gins_closure(value) and not _is_importable(value):
            # cloudpickle would copy gin's globals, and so cut the wrapper off from the worker's bindings.
            names = {name: getattr(value, name) for name in ('__module__', '__name__', '__qualname__')}
            state = [cell.cell_contents for cell in value.__closure__], names | vars(value)
            return _empty_closure, (value.__code__,), state, None, None, _fill_closure
        return super().reducer_override(value)


def _is_gins_closure(value: Any) -> bool:
    return (
        type(value) is types.FunctionType
        and value.__globals__ is vars(gin.config)
        and bool(value.__closure__)
    )


def _is_importable(function: Any) -> bool:
    module = None if function.__module__ == '__main__' else sys.modules.get(function.__module__)
    parts = function.__qualname__.split('.')
    return functools.reduce(lambda owner, name: getattr(owner, name, None), parts, module) is function


def _empty_closure(code: types.CodeType) -> Callable[..., Any]:
    return types.FunctionType(
        code, vars(gin.config), closure=tuple(types.CellType() for _ in code.co_freevars)
    )


def _fill_closure(function: Any, state: tuple[list[Any], dict[str, Any]]) -> None:
    for cell, content in zip(function.__closure__, state[0], strict=True):
        cell.cell_contents = content
    for name, value in state[1].items():
        setattr(function, name, value)


@dataclasses.dataclass
class _Reference:
    """`@name` or `@name()` in a worker. gin resolves a binding by copying it deeply."""

    target: Any
    is_called: bool

    def __deepcopy__(self, memo: Any) -> Any:
        return self.target() if self.is_called else self.target


class Deferred:
    """A value that is unpickled when it is first used, so that what a worker never uses imports nothing."""

    def __init__(self, value: Any, what: str) -> None:
        self._content = self._obstacle = None
        try:
            self._content = dumps(value, what)
        except UsageError as error:
            self._obstacle = str(error)

    @functools.cached_property
    def value(self) -> Any:
        if self._content is None:
            raise UsageError(self._obstacle)
        return pickle.loads(self._content)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.value, memo)


def dump_bindings() -> bytes:
    """Returns this process's gin bindings and its present scope, for `load_bindings` in another."""
    bindings = {
        (scope, selector): {
            name: value if _is_plain(value) else Deferred(value, f'the binding {selector}.{name}')
            for name, value in parameters.items()
        }
        for (scope, selector), parameters in gin.config._CONFIG.items()
    }
    return pickle.dumps((bindings, gin.current_scope()))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in _PLAIN


def load_bindings(content: bytes) -> list[str]:
    """Replaces this process's gin bindings, and returns the scope to work in."""
    bindings, scope = pickle.loads(content)
    gin.config._CONFIG.clear()
    gin.config._CONFIG.update(bindings)
    return scope


def imported_by_configs() -> list[str]:
    """Returns the modules that configs have named in `import` lines."""
    return sorted({statement.module for statement in gin.config._IMPORTS})
