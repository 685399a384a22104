"""Everything that an environment's step can reach: its attributes, its classes', closures and globals."""

import collections
import copy
import dis
import functools
import itertools
import random
import sys
import textwrap
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.envs.gym_internals import NO_STATE, constant_attributes, own_generator
from episodic_trainer.support.imports import gym, is_users_code

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
GLOBAL_GENERATORS = {'np.random': np.random.rand.__self__, 'random': random.random.__self__}  # type: ignore[attr-defined]

_SCALARS = (bool, int, float, complex, str, bytes, np.generic, type(None))
# So that a look costs little, however much data an environment holds.
_MAX_VARIABLES, _MAX_ENTERED_ITEMS = 500, 64
_MAX_HELD_ITEMS, _MAX_HELD_BYTES = 10_000, 1 << 22


class Variable(NamedTuple):
    """A value, what to call it in a message, and whether it is the instance's own rather than shared."""

    name: str
    value: Any
    is_own: bool


def layers(env: Any) -> list[Any]:
    """Returns the wrappers from the outermost inwards, and then the environment."""
    found, wrapper = [env], gym.Wrapper
    while isinstance(found[-1], wrapper):
        found.append(found[-1].env)
    return found


def env_name(env: Any) -> str:
    """Returns what to call an environment in a message."""
    return type(layers(env)[-1]).__name__


def space_text(space: Any, width: int = 100) -> str:
    """Returns a space as one short line for a message."""
    return textwrap.shorten(str(space), width)


def env_kind(env: Any) -> tuple[Any, ...]:
    """Returns a key that environments share if they have the same classes, and attributes of like types."""
    return tuple([(type(each), *map(type, getattr(each, '__dict__', {}).values())) for each in layers(env)])


@functools.lru_cache(4096)
def global_names(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Returns the globals that code uses, each followed by the attributes read from it."""
    chains: list[list[str]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ('LOAD_GLOBAL', 'STORE_GLOBAL'):
            chains.append([instruction.argval])
            is_open = True
        elif is_open and instruction.opname in ('LOAD_ATTR', 'LOAD_METHOD'):
            chains[-1].append(instruction.argval)
        else:
            is_open = False
    nested = (global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(map(tuple, chains), *nested)))


class Variables:
    """The variables nearest to an environment, as they are now. Other libraries' objects are not entered.

    Args:
        skipped: Methods whose globals are of no interest.
    """

    def __init__(self, env: Any, skipped: Collection[str] = ()) -> None:
        self._skipped = skipped
        self._packages = {_package(base) for each in layers(env) for base in type(each).__mro__[:-1]}
        self._packages -= {'typing', 'abc'}
        self._bindings: list[tuple[str, Any, str, Any]] = []  # A name, its class or globals, a key, a value.
        self.found: list[Variable] = []
        seen: set[int] = set()
        pending = collections.deque(Variable(type(each).__name__, each, True) for each in layers(env))
        shared: collections.deque[Variable] = collections.deque()
        while (pending or shared) and len(self.found) < 2 * _MAX_VARIABLES:
            if len(self.found) == _MAX_VARIABLES and shared:
                pending.clear()  # A large table must not crowd out the globals.
            variable = (pending or shared).popleft()
            if id(variable.value) not in seen:
                seen.add(id(variable.value))
                self.found.append(variable)
                for part in self._parts(variable):
                    if not isinstance(part.value, _SCALARS):
                        (pending if part.is_own else shared).append(part)

    def generators(self) -> list[Variable]:
        """Returns the random generators among them."""
        return [each for each in self.found if has_state(each.value)]

    def _is_entered(self, definition: Any) -> bool:
        file = getattr(sys.modules.get(definition.__module__), '__file__', None)
        return _package(definition) in self._packages | {'__main__'} or bool(file and _is_users(file))

    def _parts(self, variable: Variable) -> Iterator[Variable]:
        name, value, is_own = variable
        if isinstance(value, dict):
            for key, item in list(itertools.islice(value.items(), _MAX_ENTERED_ITEMS)):
                if not isinstance(item, _SCALARS):
                    yield Variable(_item_name(name, key), item, is_own)
        elif isinstance(value, list | tuple | collections.deque):
            for index, item in enumerate(list(itertools.islice(value, _MAX_ENTERED_ITEMS))):
                if not isinstance(item, _SCALARS):
                    yield Variable(_item_name(name, index), item, is_own)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            yield Variable(name, value.__self__, is_own)
            yield Variable(name, getattr(value, '__func__', None), False)
        elif value is random or value is np.random:
            yield Variable(name, value.random.__self__, False)
        elif isinstance(value, gym.Space):
            yield Variable(f'{name}.np_random', own_generator(value), is_own)
            yield Variable(name, getattr(value, 'spaces', None), is_own)
        elif isinstance(value, functools.partial):
            yield Variable(name, (value.func, value.args, value.keywords), is_own)
        elif isinstance(value, types.CellType):
            yield from (Variable(name, item, is_own) for item in _contents(value) or ())
        elif isinstance(value, type | types.FunctionType):
            if self._is_entered(value) and _package(value) not in ('gymnasium', 'episodic_trainer'):
                yield from self._of_class(value) if isinstance(value, type) else self._of_function(value)
        elif self._has_attributes(value):
            constant = constant_attributes(type(value)) if isinstance(value, gym.Env) else ()
            for key, item in list(vars(value).items()):
                if not isinstance(item, _SCALARS) and key not in constant:
                    yield Variable(f'{name}.{key}', item, is_own)
            yield Variable(name, type(value), False)

    def _has_attributes(self, value: Any) -> bool:
        if isinstance(value, (type, types.ModuleType, gym.Space, *GENERATORS)):
            return False
        is_entered = isinstance(value, types.SimpleNamespace) or self._is_entered(type(value))
        return is_entered and hasattr(value, '__dict__')

    def _of_class(self, kind: type) -> Iterator[Variable]:
        yield from (Variable(base.__name__, base, False) for base in kind.__bases__)
        for key, value in vars(kind).items():
            if key not in self._skipped and (key == '__call__' or not key.startswith('__')):
                name = f'{kind.__name__}.{key}'
                self._bindings.append((name, kind, key, value))
                is_wrapped = isinstance(value, staticmethod | classmethod)
                yield Variable(name, value.__func__ if is_wrapped else value, False)

    def _of_function(self, function: types.FunctionType) -> Iterator[Variable]:
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield Variable(key, cell, False)
        for key, *attributes in global_names(function.__code__):
            name, scope = key, function.__globals__
            while attributes and isinstance(scope.get(key), types.ModuleType):
                scope, key = vars(scope[key]), attributes.pop(0)
                name += f'.{key}'
            if key in scope:
                self._bindings.append((name, scope, key, scope[key]))
                yield Variable(name, scope[key], False)


class EnvSnapshot:
    """What an environment's variables hold, to tell later which have changed and to put them back."""

    def __init__(self, env: Any) -> None:
        variables = Variables(env)
        self._bindings = variables._bindings
        holders = (
            each._replace(value=vars(each.value), name=f'{each.name}.')
            if not isinstance(each.value, dict) and variables._has_attributes(each.value)
            else each
            for each in variables.found
        )
        self._held: list[tuple[Variable, Any]] = []
        room = 1.0
        for holder in holders:
            share = _share(holder.value)
            if share <= max(room, 0.01) and (held := _contents(holder.value)) is not None:
                self._held.append((holder, held))
                room -= share

    def values(self) -> dict[str, Any]:
        """Returns the instance's own numbers and arrays by name."""
        found: dict[str, Any] = {}
        for (name, _, is_own), held in self._held:
            if is_own and isinstance(held, dict):
                found |= {_item_name(name, key): x for key, x in held.items() if isinstance(x, _SCALARS)}
            elif is_own and (isinstance(held, np.ndarray) or all(isinstance(x, _SCALARS) for x in held)):
                found[name] = held
        return found

    def _changes(self) -> Iterator[tuple[Variable, Any]]:
        """Yields what has changed, with what it held. A dict that only grew, as caches do, is not own."""
        for variable, held in self._held:
            name, value, is_own = variable
            if isinstance(value, dict):
                keys = [key for key in held if key not in value or value[key] is not held[key]]
                if keys or len(value) != len(held):
                    name = _item_name(name, keys[0]) if keys else name.rstrip('.')
                    yield Variable(name, value, is_own and bool(keys)), held
            elif not _holds(value, held):
                yield variable, held

    def moved(self) -> list[Variable]:
        """Returns those of the instance's own variables that have changed."""
        return [variable for variable, _ in self._changes() if variable.is_own]

    def restore(self) -> list[Variable]:
        """Puts back what has changed, and returns that."""
        changed = []
        for variable, held in self._changes():
            changed.append(variable)
            _refill(variable.value, held)
        for name, owner, key, value in self._bindings:
            is_class = isinstance(owner, type)
            if (vars(owner) if is_class else owner).get(key) is not value:
                changed.append(Variable(name, value, False))
                (functools.partial(setattr, owner) if is_class else owner.__setitem__)(key, value)
        return changed


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Returns the names in one snapshot's `values` that have another value, or none, in a second's."""
    names = [name for name in first if not name.endswith(NO_STATE)]
    return [name for name in names if digest([first[name]]) != digest([second.get(name)])]


def _item_name(holder: str, key: Any) -> str:
    return f'{holder}{key}' if holder.endswith('.') else f'{holder}[{key!r:.20}]'


def _share(value: Any) -> float:
    """Returns the part of a snapshot's room that a container takes."""
    if isinstance(value, np.ndarray):
        return value.nbytes / _MAX_HELD_BYTES
    return len(value) / _MAX_HELD_ITEMS if isinstance(value, dict | list | set | collections.deque) else 0


def _contents(value: Any) -> Any:
    """Returns a shallow copy of what a mutable container holds, and `None` for anything else."""
    if isinstance(value, np.ndarray):
        return np.array(value) if value.flags.writeable and not value.dtype.hasobject else None
    if isinstance(value, types.CellType):
        return None if value == types.CellType() else [value.cell_contents]
    if isinstance(value, dict):
        return dict(value)
    return list(value) if isinstance(value, list | set | collections.deque) else None


def _holds(value: Any, held: Any) -> bool:
    now = _contents(value)
    if isinstance(held, np.ndarray):
        return now is None or now.tobytes() == held.tobytes()
    return list(map(id, now or ())) == list(map(id, held))


def _refill(value: Any, held: Any) -> None:
    if isinstance(value, np.ndarray):
        value[...] = held
    elif isinstance(value, types.CellType):
        (value.cell_contents,) = held
    else:
        value.clear()
        (value.update if isinstance(value, set | dict) else value.extend)(held)


def _package(definition: Any) -> str:
    return str(definition.__module__).partition('.')[0]


_is_users = functools.cache(is_users_code)


def has_state(value: Any) -> bool:
    """Says whether a value is a random generator whose state can be read."""
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def next_bytes(generator: Any, count: int = 16) -> bytes:
    """Returns the bytes that a generator would give next, without drawing them."""
    twin = copy.deepcopy(generator)
    return twin.randbytes(count) if isinstance(twin, random.Random) else twin.bytes(count)


def generator_state(generator: Any) -> Any:
    """Returns a state for `set_generator_state`. `has_drawn` takes it too."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_generator_state(generator: Any, state: Any) -> None:
    """Puts a generator back."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def has_drawn(generator: Any, state: Any) -> bool:
    """Says whether a generator is anywhere but in `state`."""
    return not _same_state(state, generator_state(generator))


def _same_state(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return isinstance(second, dict) and all(_same_state(first[key], second[key]) for key in first)
    return first.tobytes() == second.tobytes() if isinstance(first, np.ndarray) else first == second


def digest(values: Iterable[Any]) -> list[bytes]:
    """Returns something that is equal for equal numbers and words, nested or not. Objects count for none."""
    arrays = map(np.asarray, pytree.leaves(tuple(values)))
    return [array.tobytes() for array in arrays if not array.dtype.hasobject]
