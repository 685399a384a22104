"""Sending functions, and the gin bindings that they run under, to our own worker processes.

These pickles never reach a file. A config's text would not do, because it leaves out the values that it
cannot hold and needs every module of the config imported, TensorFlow included.
"""

import copy
import functools
import io
import marshal
import pickle
import types
from typing import Any

import cloudpickle

from episodic_trainer.config import gin_internals
from episodic_trainer.config.scopes import current_scope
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
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        return gin_internals.pickle_recipe(value) or super().reducer_override(value)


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

    def __call__(self, **options: Any) -> Any:
        return self.value(**options)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.value, memo)


def dump_bindings() -> bytes:
    """Returns this process's gin bindings and its present scope, for `load_bindings` in another."""
    bindings = {
        (scope, selector): {
            name: value if _is_plain(value) else Deferred(value, f'the binding {selector}.{name}')
            for name, value in parameters.items()
        }
        for (scope, selector), parameters in gin_internals.bindings().items()
    }
    return pickle.dumps((bindings, current_scope()))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in _PLAIN


def load_bindings(content: bytes) -> list[str]:
    """Replaces this process's gin bindings, and returns the scope to work in."""
    bindings, scope = pickle.loads(content)
    gin_internals.bindings().clear()
    gin_internals.bindings().update(bindings)
    return scope
