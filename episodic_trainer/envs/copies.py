"""Copies of an environment that share no state with it.

`copy.deepcopy` is slow, and it copies random generators, so that its clones foresee the real
environment's luck. It also leaves closures pointing at the original, and parts arrays that share memory.
Here the common kinds of attribute are copied directly, and the rest are deep-copied and then mended.
"""

import contextlib
import copy
import functools
import gc
import random
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs import gym_internals
from episodic_trainer.envs.variables import GENERATORS, global_names
from episodic_trainer.support.imports import gym

_Memo: TypeAlias = dict[int, Any]
_Copier: TypeAlias = Callable[[Any, np.random.Generator, _Memo], Any]

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type, types.ModuleType}
    | {np.dtype(code).type for code in '?bhilqBHILQefd'}
)
_CALLABLES = (types.FunctionType, types.BuiltinMethodType, weakref.ref)  # What deepcopy does not copy.

# Notes in the memo, under keys that are no object's id.
_UNFILLED = 1  # Functions with their copies, whose variables are copied last.
_VIEWS = 2  # Views that were copied apart from the array that they look into.
_MISSED = 3  # Callables that deepcopy left as they were.
_DRAWS = 4  # Present if observations are rendered pictures.

_MAX_CAPTURED_OBJECTS, _MAX_CAPTURED_BYTES = 500, 1 << 16
_is_copied: dict[tuple[types.CodeType, int, type], bool] = {}


def copy_env(env: Any, rng: np.random.Generator) -> Any:
    """Returns a copy of an environment in its present state. The copy opens no window.

    Wrappers that only check or render are left out. A class that defines `__deepcopy__` is copied by it, and
    its generators are replaced afterwards.

    Args:
        env: The environment. Stepping the copy leaves it as it was.
        rng: The generator that the copy uses for its random numbers, in place of the original's.

    Raises:
        UsageError: If the state cannot be copied, as in Box2D, MuJoCo and Atari environments.
    """
    memo: _Memo = {}
    clone = _copy(env, rng, memo)
    if _UNFILLED in memo:
        _fill_functions(rng, memo)
    if _VIEWS in memo or _MISSED in memo:
        shared, missed = _shared_views(memo), memo.get(_MISSED, ())
        if shared or missed:  # They were met too late, so start again with them.
            memo = shared
            for each in missed:
                _copy(each, rng, memo)
            clone = _copy(env, rng, memo)
            _fill_functions(rng, memo)
    return clone


def deepcopy_by_attributes(env: Any, memo: _Memo) -> Any:
    """The `__deepcopy__` of an environment with parts that only `copy_env` can copy."""
    return copy_env(env, copy.deepcopy(env.np_random, memo))


def _copy(value: Any, rng: np.random.Generator, memo: _Memo) -> Any:
    kind: Any = type(value)
    if kind in _IMMUTABLE:
        return value
    key = id(value)
    if key not in memo:  # What is one object in the original stays one in the copy.
        memo[key] = _copier(kind)(value, rng, memo)
    return memo[key]


@functools.cache
def _copier(kind: type) -> _Copier:
    """Chooses how to copy the instances of a class."""
    wrappers = gym.wrappers
    exact: dict[type, _Copier] = {
        np.ndarray: _copy_array,
        list: _copy_list,
        dict: _copy_dict,
        tuple: lambda value, rng, memo: tuple([_copy(item, rng, memo) for item in value]),
        types.FunctionType: _copy_function,
        types.MethodType: _copy_method,
        types.BuiltinMethodType: _copy_method,
        weakref.ref: lambda value, rng, memo: value() and weakref.ref(_copy(value(), rng, memo)),
        np.random.Generator: lambda value, rng, memo: rng,
        np.random.RandomState: lambda value, rng, memo: np.random.RandomState(rng.bit_generator),
        random.Random: lambda value, rng, memo: random.Random(_seed(rng)),
        gym.envs.registration.EnvSpec: lambda value, rng, memo: value,
    }
    if kind in exact:
        return exact[kind]
    if kind in (wrappers.PassiveEnvChecker, wrappers.OrderEnforcing) or issubclass(
        kind, (wrappers.HumanRendering, wrappers.RecordVideo, wrappers.RenderCollection)
    ):
        return lambda wrapper, rng, memo: _copy(wrapper.env, rng, memo)
    if kind.__module__.partition('.')[0] == 'pygame' and not hasattr(kind, '__getitem__'):
        return _copy_drawing_tool  # Rectangles and vectors have items, and are state.
    if issubclass(kind, wrappers.AddRenderObservation):
        return _copy_pixel_wrapper
    if issubclass(kind, gym.Space):
        return _copy_space
    if (issubclass(kind, gym.Env) and _state_is_in_attributes(kind)) or _is_game_of_turns(kind):
        return functools.partial(_copy_attributes, gym_internals.constant_attributes(kind))
    _check_keeps_state(kind)
    return _deep_copy


def _state_is_in_attributes(kind: type) -> bool:
    """Says whether a class leaves copying to Python's default, which reads only `__dict__`."""
    hooks = ('__deepcopy__', '__getstate__', '__setstate__', '__reduce__', '__reduce_ex__')
    return not any(
        vars(base).get('__slots__') or any(hook in vars(base) for hook in hooks) for base in kind.__mro__[:-1]
    )


def _is_game_of_turns(kind: type) -> bool:
    """Says whether it is or holds a PettingZoo game. Their pickles often start afresh, so none is used."""
    if hasattr(kind, '__deepcopy__'):
        return kind.__deepcopy__ is deepcopy_by_attributes
    return any(
        (base.__module__, base.__name__) == ('pettingzoo.utils.env', 'AECEnv') for base in kind.__mro__
    )


def _check_keeps_state(kind: type) -> None:
    ez_pickle = gym.utils.EzPickle
    if getattr(kind, '__setstate__', None) is ez_pickle.__setstate__ and not hasattr(kind, '__deepcopy__'):
        raise UsageError(
            f'{kind.__name__} cannot be copied for planning: it is an EzPickle, so a copy would start afresh '
            'and not from the present state. Give it a __deepcopy__ method, or use an agent that does not '
            'plan, such as PolicyAgent.'
        )


def _copy_attributes(shared: frozenset[str], original: Any, rng: np.random.Generator, memo: _Memo) -> Any:
    clone = memo[id(original)] = object.__new__(type(original))
    attributes = clone.__dict__ = original.__dict__.copy()
    for name, value in attributes.items():
        if type(value) not in _IMMUTABLE and name not in shared:
            attributes[name] = _copy(value, rng, memo)
    if attributes.get('render_mode') == 'human':
        attributes['render_mode'] = None
    return clone


def _copy_pixel_wrapper(wrapper: Any, rng: np.random.Generator, memo: _Memo) -> Any:
    memo[_DRAWS] = True
    return _copy_attributes(gym_internals.CONSTANT_ATTRIBUTES, wrapper, rng, memo)


def _copy_drawing_tool(tool: Any, rng: np.random.Generator, memo: _Memo) -> Any:
    """Leaves out pygame's surfaces, clocks and fonts, unless the copy has to draw."""
    if _DRAWS not in memo:
        return None
    return tool.copy() if hasattr(tool, 'copy') else tool


def _copy_method(method: Any, rng: np.random.Generator, memo: _Memo) -> Any:
    owner = method.__self__
    if isinstance(owner, types.ModuleType | type | None):
        return method
    if isinstance(method, types.MethodType):
        return types.MethodType(_copy(method.__func__, rng, memo), _copy(owner, rng, memo))
    return getattr(_copy(owner, rng, memo), method.__name__)


def _holds_variables(function: Any) -> bool:
    """Says whether a callable may lead to state. Of Gymnasium's own, only those that render do."""
    if not isinstance(function, types.FunctionType):
        return not isinstance(getattr(function, '__self__', function), types.ModuleType | type | None)
    if function.__closure__ is None:
        return _has_defaults_or_envs(function)
    if str(function.__module__).startswith('gymnasium.'):
        return 'render' in function.__code__.co_names
    return function.__code__.co_freevars != ('__class__',)


@functools.lru_cache(128)
def _has_defaults_or_envs(function: types.FunctionType) -> bool:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return not _IMMUTABLE.issuperset(map(type, defaults)) or bool(_envs(function))


def _envs(function: types.FunctionType) -> list[str]:
    """Returns the globals of a function that are environments, as in a lambda at the top of a script."""
    scope = function.__globals__
    names = global_names(function.__code__)
    return [chain[0] for chain in names if isinstance(scope.get(chain[0]), _env_class())]


@functools.cache
def _env_class() -> type:
    return gym.Env  # Reading it from the lazy module each time would cost as much as a copy.


def _copy_function(function: Any, rng: np.random.Generator, memo: _Memo) -> Any:
    if not _holds_variables(function):
        return function
    cells = tuple([memo.setdefault(id(cell), types.CellType()) for cell in function.__closure__ or ()])
    scope = dict(function.__globals__) if _envs(function) else function.__globals__
    clone = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
    clone.__dict__.update(function.__dict__)
    memo.setdefault(_UNFILLED, []).append((function, clone))
    return clone


def _fill_functions(rng: np.random.Generator, memo: _Memo) -> None:
    """Gives copied functions their variables, once the memo shows which are parts of the environment."""

    def captured(code: types.CodeType, index: int, value: Any) -> Any:
        if type(value) in _IMMUTABLE:
            return value
        key = code, index, type(value)
        if id(value) not in memo and key not in _is_copied:
            _is_copied[key] = _may_be_state(value)
        return _copy(value, rng, memo) if id(value) in memo or _is_copied[key] else value

    for function, clone in memo.get(_UNFILLED, ()):  # It grows as functions lead to others.
        code = function.__code__
        for index, cell in enumerate(function.__closure__ or ()):
            if cell != types.CellType():
                clone.__closure__[index].cell_contents = captured(code, index, cell.cell_contents)
        if defaults := function.__defaults__:
            clone.__defaults__ = tuple([captured(code, ~index, x) for index, x in enumerate(defaults)])
        if named := function.__kwdefaults__:
            clone.__kwdefaults__ = {name: captured(code, hash(name), x) for name, x in named.items()}
        if clone.__globals__ is not function.__globals__:
            for name in _envs(function):
                clone.__globals__[name] = memo.get(id(clone.__globals__[name]), clone.__globals__[name])


def _may_be_state(value: Any) -> bool:
    """Says whether to copy what only a closure holds. Large tables, models and connections are shared."""
    found, size = [value], 0
    seen = {id(value)}
    for each in found:
        if isinstance(each, gym.Env):
            return True
        size += each.nbytes if isinstance(each, np.ndarray) else 0
        if len(found) > _MAX_CAPTURED_OBJECTS or size > _MAX_CAPTURED_BYTES:
            return False
        if not isinstance(each, (type, types.ModuleType, types.FunctionType, *GENERATORS)):
            parts = {id(part): part for part in gc.get_referents(each) if id(part) not in seen}
            seen.update(parts)
            found += parts.values()
    with contextlib.suppress(UsageError):
        _copy(value, np.random.default_rng(0), {})
        return True
    return False


def _copy_space(space: Any, rng: np.random.Generator, memo: _Memo) -> Any:
    """Shares a space, unless it has been seeded or sampled and so holds a generator."""
    return _copy_attributes(frozenset(), space, rng, memo) if gym_internals.holds_generator(space) else space


def _copy_array(array: np.ndarray, rng: np.random.Generator, memo: _Memo) -> np.ndarray:
    if array.dtype.hasobject:
        return _deep_copy(array, rng, memo)
    if array.base is not None:
        owner = _owner(array)
        if id(owner) in memo and memo[id(owner)].strides == owner.strides and array.size:
            return _view(array, memo[id(owner)].ravel('K'), _address(owner))
        memo.setdefault(_VIEWS, []).append(array)
    return array.copy('K')


def _owner(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _address(array: np.ndarray) -> int:
    return array.__array_interface__['data'][0]


def _view(array: np.ndarray, memory: np.ndarray, start: int) -> np.ndarray:
    """Returns the like of `array` in `memory`, which is a copy of the bytes from the address `start`."""
    return np.ndarray(array.shape, array.dtype, memory, _address(array) - start, array.strides)


def _shared_views(memo: _Memo) -> _Memo:
    """Returns copies of the arrays that overlap but were copied apart, which overlap in the same way."""
    views = memo.get(_VIEWS, ())
    if len(views) == 1 and id(_owner(views[0])) not in memo:
        return {}
    groups: dict[int, dict[int, np.ndarray]] = {}
    for view in views:
        owner = _owner(view)
        if view.size and view is not owner:
            groups.setdefault(id(owner), {id(owner): owner} if id(owner) in memo else {})[id(view)] = view
    shared: _Memo = {}
    for group in (group for group in groups.values() if len(group) > 1):
        starts, ends = np.sort([np.lib.array_utils.byte_bounds(each) for each in group.values()], axis=0).T
        owner = _owner(next(iter(group.values())))
        if (starts[1:] < ends[:-1]).any() and np.may_share_memory(owner, owner.ravel('K')):
            start, offset = int(starts[0]), _address(owner)
            memory = owner.ravel('K').view(np.uint8)[start - offset : ends[-1] - offset].copy()
            shared |= {key: _view(array, memory, start) for key, array in group.items()}
    return shared


def _copy_list(items: list[Any], rng: np.random.Generator, memo: _Memo) -> list[Any]:
    clone = memo[id(items)] = []
    clone += [_copy(item, rng, memo) for item in items]
    return clone


def _copy_dict(items: dict[Any, Any], rng: np.random.Generator, memo: _Memo) -> dict[Any, Any]:
    clone = memo[id(items)] = {}
    for key, item in items.items():
        clone[_copy(key, rng, memo)] = _copy(item, rng, memo)
    return clone


def _deep_copy(value: Any, rng: np.random.Generator, memo: _Memo) -> Any:
    known, n_originals = len(memo), len(memo.get(id(memo), ()))
    try:
        clone = copy.deepcopy(value, memo)
    except (TypeError, ValueError, RuntimeError, NotImplementedError, copy.Error) as error:
        raise UsageError(
            f'The environment cannot be copied for planning, because of a {type(value).__name__} ({error}). '
            'Give the class that holds it a __deepcopy__ method.'
        ) from error
    # The memo lists everything that deepcopy has just made, however deeply it is nested.
    for made in {id(each): each for each in (*list(memo.values())[known:], clone)}.values():
        _check_keeps_state(type(made))
        _reseed(made, rng)
        if made is clone or isinstance(made, gym.Env):
            _detach(made, rng)
    originals = memo.get(id(memo), [])[n_originals:]  # Where deepcopy keeps them alive.
    for each in originals:
        if type(each) is np.ndarray and each.base is not None and not each.dtype.hasobject:
            memo.setdefault(_VIEWS, []).append(each)
    for part in gc.get_referents(*originals):
        if type(part) in _CALLABLES and id(part) not in memo and _holds_variables(part):
            memo.setdefault(_MISSED, []).append(part)
    return clone


def _reseed(made: Any, rng: np.random.Generator) -> None:
    if isinstance(made, np.random.BitGenerator):
        made.state = type(made)(_seed(rng)).state
    elif isinstance(made, np.random.RandomState):
        made.set_state({**made.get_state(legacy=False), 'has_gauss': 0})  # It keeps one sample in hand.
    elif isinstance(made, random.Random):
        made.seed(_seed(rng))


def _detach(clone: Any, rng: np.random.Generator) -> None:
    """Mends what a class's own `__deepcopy__` may have shared or kept: generators and rendering."""
    attributes = getattr(clone, '__dict__', None)
    if isinstance(attributes, dict):
        for name, value in attributes.items():
            if type(value) in GENERATORS:
                attributes[name] = _copy(value, rng, {})
        if attributes.get('render_mode') == 'human':
            attributes['render_mode'] = None


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))
