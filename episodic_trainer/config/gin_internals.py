"""All that the package uses of gin's private parts.

gin has no public way to list its bindings or its names, to send them to another process, to say how an
included file is found, to watch calls, or to make a call cheap.
"""

import contextlib
import copy
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any, TypeAlias, TypeVar

import gin

T = TypeVar('T')

Bindings: TypeAlias = dict[tuple[str, str], dict[str, Any]]
"""By scope and selector, the value of each bound parameter."""

Reads: TypeAlias = set[tuple[str, str, str]]
"""The (scope, selector, parameter) of each argument that gin has supplied to a call."""


def bindings() -> Bindings:
    """Returns gin's own table of this process's bindings, which the caller may change."""
    return gin.config._CONFIG


def remove(keys: Collection[tuple[str, str, str]]) -> None:
    """Undoes the bindings of these (scope, selector, parameter)."""
    for scope, selector, parameter in keys:
        table = bindings().get((scope, selector), {})
        table.pop(parameter, None)
        if not table:
            bindings().pop((scope, selector), None)


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Inside it gin has no config and no scope. Afterwards it has just what it had before."""
    config = gin.config
    tables = config._CONFIG, config._SINGLETONS, config._IMPORTS, config._OPERATIVE_CONFIG
    before, was_locked = [each.copy() for each in tables], gin.config_is_locked()
    gin.clear_config()
    try:
        with gin.config_scope(None):
            yield
    finally:
        gin.clear_config()
        for table, content in zip(tables, before, strict=True):
            table.update(content)
        config._set_config_is_locked(was_locked)


@dataclasses.dataclass
class Contents:
    """A copy of gin's bindings, of its config's imports, and of which bindings it has supplied to calls."""

    bindings: Bindings
    imports: set[Any]
    reads: Bindings

    @classmethod
    def now(cls) -> 'Contents':
        return cls(_copied(bindings()), set(gin.config._IMPORTS), _copied(gin.config._OPERATIVE_CONFIG))

    def install(self, beneath: Bindings) -> None:
        """Makes these gin's, on top of the bindings `beneath`. What gin has supplied stays on record."""
        for table, content in (
            (bindings(), _copied(beneath | self.bindings)),
            (gin.config._IMPORTS, self.imports),
        ):
            table.clear()
            table.update(content)
        for key, used in self.reads.items():
            gin.config._OPERATIVE_CONFIG.setdefault(key, {}).update(used)


def _copied(some: Bindings) -> Bindings:
    return {key: dict(table) for key, table in some.items()}  # A deep copy would call the references.


unlocked = gin.unlock_config


def bound_references() -> Iterator[Any]:
    """Yields each `@reference` and `%macro` within the bound values."""
    return references_in(bindings())


def references_in(some: Any) -> Iterator[Any]:
    return gin.config.iterate_references(some)


def config_text(some: Bindings, without_imports: Collection[str]) -> str:
    """Is `gin.config_str` for some of the bindings."""
    imports = gin.config._IMPORTS
    if not _needs_dynamic_registration(some):  # It would respell every name, and fails on Keras's.
        without_imports = {*without_imports, '__gin__.dynamic_registration'}
    gin.config._IMPORTS = {each for each in imports if each.module not in without_imports}
    try:
        return gin.config._config_str(some)
    finally:
        gin.config._IMPORTS = imports


def _needs_dynamic_registration(some: Bindings) -> bool:
    registry, references = gin.config._REGISTRY, list(references_in(some))
    entries = [*(registry[selector] for _, selector in some), *(each.configurable for each in references)]
    is_aliased = any(not registry.matching_selectors(each._selector) for each in references)
    return is_aliased or any(entry.import_source for entry in entries)


def is_registered(selector: str) -> bool:
    return selector in gin.config._REGISTRY


def configurable_of(selector: str) -> Any:
    """Returns the function or class that is registered under a full selector."""
    return gin.config._REGISTRY[selector].wrapped


def configurables_named(name: str) -> list[Any]:
    return [entry.wrapped for _, entry in gin.config._REGISTRY.items() if entry.name == name]


def selectors_by_id() -> dict[int, str]:
    """Returns the selector of every configurable, by the `id` of itself and of its wrapper."""
    entries = gin.config._REGISTRY.items()
    return {id(each): selector for selector, entry in entries for each in (entry.wrapped, entry.wrapper)}


def kept_until_cleared(make: Callable[[], T]) -> T:
    """Returns what `make` returned when it was first given since `gin.clear_config`."""
    return gin.config.singleton_value(f'{make.__module__}.{make.__name__}', make)


def watch_calls(note: Callable[[str], None]) -> None:
    """Has `note` called with the selector whenever gin looks up the bindings for a call."""
    original = gin.config._get_bindings

    def get_bindings(selector: str, *args: Any, **kwargs: Any) -> Any:
        note(selector)
        return original(selector, *args, **kwargs)

    gin.config._get_bindings = get_bindings


def read_bindings() -> Reads:
    """Returns what gin has supplied in this process so far."""
    calls = gin.config._OPERATIVE_CONFIG
    return {(scope, selector, name) for (scope, selector), used in calls.items() for name in used}


def imported_by_configs() -> list[str]:
    """Returns the modules that configs have named in `import` lines."""
    return sorted({statement.module for statement in gin.config._IMPORTS})


def registered_names() -> list[str]:
    """Returns the name of every configurable, without its module."""
    return [entry.name for _, entry in gin.config._REGISTRY.items()]


def shorten_references() -> None:
    """Makes gin write each reference under its shortest name, as it does each key."""
    for reference in bound_references():
        reference._selector = gin.config._REGISTRY.minimal_selector(reference.configurable.selector)


def parse_config(source: IO[str], include: Callable[[str], None], on_bind: Callable[[Any], None]) -> None:
    """Binds what `source` says.

    Args:
        include: Is called with the name in each include statement.
        on_bind: Is called after each binding, with its (scope, selector, parameter).
    """
    originals = gin.config.parse_config_file, gin.config.bind_parameter

    def bind_parameter(key: Any, value: Any) -> None:
        originals[1](key, value)
        parsed = gin.config.ParsedBindingKey.parse(key)
        on_bind((*parsed.config_key, parsed.arg_name))

    gin.config.parse_config_file = lambda name, *_: include(name)
    gin.config.bind_parameter = bind_parameter
    try:
        gin.parse_config(source)
    finally:
        gin.config.parse_config_file, gin.config.bind_parameter = originals


def original_type(error: Exception) -> type[Exception]:
    """Returns the error's class. gin raises errors again as proxies, whose class derives from it."""
    return next(
        each for each in type(error).__mro__ if getattr(each.__str__, '__module__', '') != 'gin.utils'
    )


def install_shortcut(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a registered function in a form that skips gin's wrapper where that would change nothing.

    That is outside any scope, when nothing binds the function, and once gin's operative config has recorded
    a call with the same arguments. The wrapper costs more than most targets do, and slows `add_episode` by
    about a third.
    """
    entry = gin.config._INVERSE_REGISTRY[function]
    wrapper, key = entry.wrapper, ('', entry.selector)
    bound, operative, scopes = gin.config._CONFIG, gin.config._OPERATIVE_CONFIG, gin.config._SCOPE_MANAGER
    recorded: dict[Any, Any] = {}  # By the arguments given, the entry of the operative config that saw them.

    @functools.wraps(function)
    def shortcut(*args: Any, **kwargs: Any) -> Any:
        open_scopes = getattr(scopes, '_active_scopes', None)  # gin.current_scope() costs three calls.
        if key in bound or (open_scopes and open_scopes[-1]):
            return wrapper(*args, **kwargs)
        call, values = ((len(args), *kwargs), (*args, *kwargs.values())) if kwargs else (len(args), args)
        for value in values:
            if value is gin.REQUIRED:
                return wrapper(*args, **kwargs)
        if recorded.get(call, False) is not operative.get(key):
            result = wrapper(*args, **kwargs)
            recorded[call] = operative.get(key, False)
            return result
        try:
            return function(*args, **kwargs)
        except Exception as error:
            context = f"\n  In call to configurable '{function.__name__}' ({function})"
            gin.utils.augment_exception_message_and_reraise(error, context)

    # So that `@name` in a config is the very function that the package exports.
    entry = entry._replace(wrapper=shortcut)
    gin.config._REGISTRY[entry.selector] = gin.config._INVERSE_REGISTRY[function] = entry
    return shortcut


def pickle_recipe(value: Any) -> tuple[Any, ...] | None:
    """Returns what `__reduce__` would, if `value` is one of gin's objects that pickle gets wrong."""
    if value is gin.REQUIRED:
        return getattr, (gin, 'REQUIRED')
    if isinstance(value, gin.config.ConfigurableReference):
        if value.selector == 'gin.constant':
            return _SentReference, (copy.deepcopy(value), False)
        return _SentReference, (value.scoped_configurable_fn, value.evaluate)
    is_gins = type(value) is types.FunctionType and value.__globals__ is vars(gin.config)
    if is_gins and value.__closure__ and not _is_importable(value):
        # cloudpickle would copy gin's globals, and so cut the wrapper off from the worker's bindings.
        names = {name: getattr(value, name) for name in ('__module__', '__name__', '__qualname__')}
        state = [cell.cell_contents for cell in value.__closure__], names | vars(value)
        return _empty_closure, (value.__code__,), state, None, None, _fill_closure
    return None


def _is_importable(function: Any) -> bool:
    module = None if function.__module__ == '__main__' else sys.modules.get(function.__module__)
    parts = function.__qualname__.split('.')
    return functools.reduce(lambda owner, name: getattr(owner, name, None), parts, module) is function


def _empty_closure(code: types.CodeType) -> Callable[..., Any]:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(gin.config), closure=cells)


def _fill_closure(function: Any, state: tuple[list[Any], dict[str, Any]]) -> None:
    for cell, content in zip(function.__closure__, state[0], strict=True):
        cell.cell_contents = content
    for name, value in state[1].items():
        setattr(function, name, value)


@dataclasses.dataclass
class _SentReference:
    """`@name` or `@name()` in a worker. gin resolves a binding by copying it deeply."""

    target: Any
    is_called: bool

    def __deepcopy__(self, memo: Any) -> Any:
        return self.target() if self.is_called else self.target
