"""The bindings that gin holds in this process."""

import copy
import functools
import inspect
import tokenize
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import gin

from episodic_trainer.config import gin_internals
from episodic_trainer.config.bindings import Config, parse_value, short_key
from episodic_trainer.config.ownership import Key, foreign_imports, own_bindings


def active_config(names: Collection[str] = ()) -> Config:
    """Returns what would bind a run's `own_bindings` in another process, apart from `unwritable_bindings`."""
    own = own_bindings(names)
    return Config.parse(gin_internals.config_text(own, foreign_imports(own)))


def written_values() -> dict[str, Any]:
    """Returns every binding by its `short_key`, with dicts in their order and references unresolved."""
    every = _bindings(gin_internals.bindings())
    return {key: parse_value(repr(value)) if _is_writable(value) else value for key, _, value in every}


def bind(values: Mapping[str, Any]) -> None:
    """Binds values such as a `Config` holds, by 'scope/Name.parameter'."""
    gin.parse_config(str(Config(values=values)))


def unbind(keys: Collection[str]) -> None:
    """Removes the bindings with these `short_key`s."""
    gin_internals.remove([key for text, key, _ in _bindings(gin_internals.bindings()) if text in keys])


def clear_bindings() -> None:
    gin.clear_config()


bindings_set_aside = gin_internals.set_aside


def is_bound(key: str) -> bool:
    """Says whether the config sets 'scope/Name.parameter'."""
    try:
        gin.query_parameter(key)
    except ValueError:
        return False
    return True


def bound_value(key: str) -> Any:
    """Returns the value of 'scope/Name.parameter', or `None`. The macros in it then count as read."""
    return copy.deepcopy(gin.query_parameter(key)) if is_bound(key) else None


class Arguments:
    """What a call of a configurable would be given in the present scope.

    `Arguments(Run).workers` is the value in `given`, or else the bound one with its references resolved, or
    else the parameter's default.
    """

    def __init__(self, target: Callable[..., Any], **given: Any) -> None:
        self._parameters = inspect.signature(target).parameters
        self._bound = gin.get_bindings(target, resolve_references=False)
        self._given = given

    def __getattr__(self, name: str) -> Any:
        if name in self._given:
            return self._given[name]
        return self.maker(name)()

    def maker(self, name: str) -> Callable[[], Any]:
        """Returns a function that makes the bound value, or the default, anew. It can be sent to workers."""
        return functools.partial(copy.deepcopy, self._bound.get(name, self._parameters[name].default))

    def sets_any(self, *names: str) -> bool:
        """Says whether the config sets any of these parameters, even to its default."""
        return any(self._parameters[name].name in self._bound for name in names)

    def from_config(self) -> dict[str, Any]:
        """Returns the arguments that the config sets, with their references resolved."""
        return copy.deepcopy(self._bound)

    def unless_bound(self, **options: Any) -> dict[str, Any]:
        """Returns those of `options` that the config leaves open, for a caller that must not overrule it."""
        return {name: value for name, value in options.items() if name not in self._bound}


def unread_bindings(read_elsewhere: Iterable[tuple[str, str, str]] = ()) -> list[str]:
    """Returns a run's bindings that no call has used so far, here or in the workers."""
    reads = gin_internals.read_bindings().union(read_elsewhere)
    return [
        key
        for key, (scope, selector, parameter), _ in _bindings(own_bindings())
        if not any(
            (called, name) == (selector, parameter) and (not scope or f'{within}/'.startswith(f'{scope}/'))
            for within, called, name in reads
        )
    ]


def unwritable_bindings(names: Collection[str] = ()) -> list[str]:
    """Returns a run's bindings whose values no config file can hold, such as a lambda."""
    return [key for key, _, value in _bindings(own_bindings(names)) if not _is_writable(value)]


def _is_writable(value: Any) -> bool:
    try:
        return repr(parse_value(repr(value))) == repr(value)
    except (SyntaxError, tokenize.TokenError):
        return False


def _bindings(some: gin_internals.Bindings) -> Iterator[tuple[str, Key, Any]]:
    """Yields each binding's short key, its (scope, selector, parameter), and its value."""
    for (scope, selector), parameters in some.items():
        for parameter, value in parameters.items():
            yield key_text((scope, selector, parameter)), (scope, selector, parameter), value


def key_text(key: Key) -> str:
    """Returns a binding's `short_key`."""
    scope, selector, parameter = key
    return short_key(scope if selector == 'gin.macro' else f'{scope}/{selector}.{parameter}'.lstrip('/'))
