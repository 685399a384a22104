"""Copies of an environment for a planner to step, from any state that they have reached.

`copy.deepcopy` is slow, and it copies random generators, so that its clones foresee the real
environment's luck. Here the common kinds of attribute are copied directly, and the rest are
deep-copied and then reseeded.
"""

import copy
import functools
import math
import random
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree, is_container, map_children
from episodic_trainer.envs import gym_internals
from episodic_trainer.envs.legal_moves import mask_owner, with_asked_mask
from episodic_trainer.envs.spaces import spare_action
from episodic_trainer.support.imports import gym

_Memo: TypeAlias = dict[int, Any]
_Copier: TypeAlias = Callable[[Any, np.random.Generator, _Memo], Any]

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type, types.FunctionType, types.ModuleType}
    | {np.dtype(code).type for code in '?bhilqBHILQefd'}
)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Simulator:
    """Steps copies of `real`, which draw from `rng`. A state never changes, and neither does `real`.

    `decoy` stands in for `rng` during `restore_state`. Without one, an environment whose saved state
    holds its generator's draws the same numbers each time.

    Attributes:
        rewinds: Whether states come from `clone_state()`, so that one copy serves for all. That misses
            a wrapper's own state, so with any wrapper but a time limit each state is a copy.
        root: The present state.
        steps_left: The steps until a time limit that `step` does not report.
    """

    def __init__(self, real: Any, rng: np.random.Generator, decoy: np.random.Generator | None = None) -> None:
        # States are saved from a copy, since those of the real environment might hold its generator.
        env = bare = copy_env(real, rng)
        steps_left = math.inf
        while type(bare) is gym.wrappers.TimeLimit:
            steps_left = min(steps_left, gym_internals.steps_left(bare))
            bare = bare.env
        self.rewinds = can_rewind(bare) and getattr(bare, 'unwrapped', bare) is bare
        self.root = bare.clone_state() if self.rewinds else env
        self.steps_left = steps_left if self.rewinds else math.inf
        self.rng, self._env = rng, bare
        self._asks_mask = mask_owner(env) is not None
        self._decoy = decoy if isinstance(bare, gym.Env) else None

    def step(self, state: Any, action: PyTree) -> tuple[Any, tuple[Any, ...]]:
        """Returns the next state and the result of `env.step`. If it `rewinds`, keep that `detached`."""
        env = self._env
        if not self.rewinds:
            env = copy_env(state, self.rng)
        elif self._decoy is None:
            env.restore_state(state)
        else:
            env.np_random = self._decoy
            env.restore_state(state)
            env.np_random = self.rng
        result = env.step(action if type(action) is int else spare_action(action))
        if self._asks_mask:
            result = with_asked_mask(env, result)
        return env.clone_state() if self.rewinds else env, result


def can_rewind(env: Any) -> bool:
    """Says whether the environment within any wrappers has `clone_state()` and `restore_state(state)`."""
    bare = getattr(env, 'unwrapped', env)
    return hasattr(bare, 'clone_state') and hasattr(bare, 'restore_state')


def detached(value: Any) -> Any:
    """Copies the arrays in an observation or an info, which the environment's next step may write over."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: detached(child) for key, child in value.items()}
    return map_children(detached, value) if is_container(value) else value


def copy_env(env: Any, rng: np.random.Generator) -> Any:
    """Returns a copy of `env` in its present state, which draws from `rng` and never renders.

    Stepping the copy leaves `env` as it was. Wrappers that only check or render are left out. A class
    that defines `__deepcopy__` is copied by it, and its generators are replaced afterwards.

    Raises:
        UsageError: If the state cannot be copied, as in Box2D, MuJoCo and Atari environments.
    """
    return _copy(env, rng, {})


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
    if kind.__module__.partition('.')[0] == 'pygame':  # Windows, clocks and sprites.
        return lambda value, rng, memo: None
    if issubclass(kind, gym.Space):
        return _copy_space
    if issubclass(kind, gym.Env) and _state_is_in_attributes(kind):
        shared = gym_internals.CONSTANT_ATTRIBUTES
        if any(base.__module__.startswith('gymnasium.envs.toy_text') for base in kind.__mro__):
            shared |= {'P'}  # Their transition table is large and constant. Elsewhere a P may be state.
        return functools.partial(_copy_attributes, shared)
    _check_keeps_state(kind)
    return _deep_copy


def _state_is_in_attributes(kind: type) -> bool:
    """Says whether a class leaves copying to Python's default, which reads only `__dict__`."""
    hooks = ('__deepcopy__', '__getstate__', '__setstate__', '__reduce__', '__reduce_ex__')
    return not any(
        vars(base).get('__slots__') or any(hook in vars(base) for hook in hooks) for base in kind.__mro__[:-1]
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
    if 'render_mode' in attributes:
        attributes['render_mode'] = None
    return clone


def _copy_space(space: Any, rng: np.random.Generator, memo: _Memo) -> Any:
    """Shares a space, unless it has been seeded or sampled and so holds a generator."""
    return _copy_attributes(frozenset(), space, rng, memo) if gym_internals.holds_generator(space) else space


def _copy_array(array: np.ndarray, rng: np.random.Generator, memo: _Memo) -> np.ndarray:
    return _deep_copy(array, rng, memo) if array.dtype.hasobject else array.copy('K')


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
    known = len(memo)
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
            if type(value) in _GENERATORS:
                attributes[name] = _copy(value, rng, {})
        if 'render_mode' in attributes:
            attributes['render_mode'] = None


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))
