"""Which of gin's bindings are a run's, as opposed to those of the program around it.

A run's are those of this package's configurables, those that `load_config` made, those of configurables
that this package has called or been given, and whatever any of these refers to. Callbacks are the program's:
they may change at a resume, and often hold a logger's credentials.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

from episodic_trainer.config import gin_internals
from episodic_trainer.config.gin_internals import Bindings
from episodic_trainer.support.imports import is_users_code

Key: TypeAlias = tuple[str, str, str]
"""The scope, the selector and the parameter of a binding."""

_PACKAGE = 'episodic_trainer.'
_MAX_ITEMS = 1000  # A longer container holds data.


@dataclasses.dataclass
class Ledger:
    """Where gin's present bindings have come from and gone to.

    Attributes:
        used: The selectors of the configurables that this package has called or been given.
        loaded: The bindings that `load_config` has made, each with the name of its config.
        imports: The modules that it has imported.
        inherited: Those of `loaded` that the latest config has inherited without being told to.
    """

    used: set[str] = dataclasses.field(default_factory=set)
    loaded: dict[Key, str] = dataclasses.field(default_factory=dict)
    imports: set[str] = dataclasses.field(default_factory=set)
    inherited: dict[Key, str] = dataclasses.field(default_factory=dict)


def ledger() -> Ledger:
    return gin_internals.kept_until_cleared(Ledger)


def _note_call(selector: str) -> None:
    if selector.startswith((_PACKAGE, 'gin.')) or selector in ledger().used:
        return
    frame: Any = sys._getframe(1)
    while (frame := frame.f_back) is not None:
        if str(frame.f_globals.get('__name__')).startswith(_PACKAGE):
            ledger().used.add(selector)
            return


@contextlib.contextmanager
def calls_unnoted() -> Iterator[None]:
    """Leaves to the program the configurables that are called only inside it."""
    used = set(ledger().used)
    try:
        yield
    finally:
        ledger().used &= used


def _is_ours(selector: str) -> bool:
    return selector.startswith(_PACKAGE) or _module_of(selector).startswith(_PACKAGE)


def _module_of(selector: str) -> str:
    return str(getattr(gin_internals.configurable_of(selector), '__module__', ''))


def note_given(*roots: object) -> None:
    """Counts as used the configurables that these hold, such as an agent that was made before the run."""
    selectors, seen, stack = gin_internals.selectors_by_id(), {}, list(roots)
    while stack:
        if id(each := stack.pop()) not in seen:
            seen[id(each)] = each
            owners = (each, *type(each).__mro__)
            ledger().used.update(selectors[id(owner)] for owner in owners if id(owner) in selectors)
            stack.extend(itertools.islice(_held_by(each), _MAX_ITEMS))


def _held_by(holder: Any) -> Iterator[Any]:
    """Looks into containers, the user's functions and this package's objects, but not into the user's."""
    kind = type(holder)
    if issubclass(kind, dict | list | tuple):
        yield from holder.values() if issubclass(kind, dict) else holder
    elif kind is functools.partial:
        yield from (holder.func, holder.args, holder.keywords)
    elif kind is types.MethodType:
        yield holder.__self__
    elif kind is types.FunctionType and is_users_code(holder.__code__.co_filename):
        with contextlib.suppress(ValueError):  # A variable has no value yet.
            variables = inspect.getclosurevars(holder)
            yield from (variables.nonlocals, variables.globals, holder.__defaults__)
    elif str(kind.__module__).startswith(_PACKAGE):
        yield from getattr(holder, '__dict__', {}).values()


def used_names(also: Collection[str] = ()) -> set[str]:
    """Returns the names of the user's configurables among those that were used and the selectors `also`."""
    selectors = {*ledger().used, *also}
    foreign = [each for each in selectors if gin_internals.is_registered(each) and not _is_ours(each)]
    return {each.rpartition('.')[2] for each in foreign if not each.startswith('gin.')}


def own_bindings(names: Collection[str] = ()) -> Bindings:
    """Returns a run's bindings, among them those of the configurables, modules and macros in `names`."""
    bindings, loaded, wanted = gin_internals.bindings(), ledger().loaded, {*names, *used_names()}
    own: Bindings = {}
    while True:
        before = own
        own = {}
        for (scope, selector), table in bindings.items():
            name = scope if selector == 'gin.macro' else selector.rpartition('.')[2]
            is_whole = _is_ours(selector) or name in wanted or _module_of(selector) in wanted
            if kept := {k: v for k, v in table.items() if is_whole or (scope, selector, k) in loaded}:
                own[scope, selector] = kept
        if sum(map(len, own.values())) == sum(map(len, before.values())):
            return own
        for reference in gin_internals.references_in(own):
            is_macro = reference.selector == 'gin.macro'
            wanted.add('/'.join(reference.scopes) if is_macro else reference.configurable.name)


def foreign_imports(own: Bindings) -> set[str]:
    """Returns the modules that the program's own config imported for configurables that the run lacks."""

    def modules(bindings: Bindings) -> set[str]:
        selectors = [selector for _, selector in bindings]
        selectors += [each.configurable.selector for each in gin_internals.references_in(bindings)]
        paths = [f'{_module_of(each)}.' for each in selectors]
        return {path[: dot.start()] for path in paths for dot in re.finditer(r'\.', path)}

    return modules(gin_internals.bindings()) - modules(own) - ledger().imports


gin_internals.watch_calls(_note_call)
