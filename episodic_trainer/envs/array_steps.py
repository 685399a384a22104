"""Stepping many states of an environment at once, and checking that against its own `step`."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import without_text
from episodic_trainer.envs import gym_internals
from episodic_trainer.envs.copies import copy_env
from episodic_trainer.envs.legal_moves import LegalMoves
from episodic_trainer.envs.make import check_step, says_solved
from episodic_trainer.envs.variables import env_name, layers
from episodic_trainer.support.imports import gym

NO_LIMIT = 2**31 - 1
"""The steps that are left without a time limit."""

_CHECKED_STEPS = 96
_draws_luck: dict[Any, bool] = {}  # By kind of environment, for those that have passed the check.


class Steps(NamedTuple):
    """The results of one step from each of B states. Leave out what the environment's `step` does not give.

    Attributes:
        states: `[B, ...]`: the next states, each like `array_state()`.
        observations: The observations in those states, as a pytree of `[B, ...]`.
        rewards: `[B]` rewards; or `[B, n_players]` in a game that gives `info['player_rewards']`.
        terminated: `[B]` booleans: whether the task ended.
        legal: `[B, n_actions]` booleans: the legal moves in the next states. `None` allows every move.
        players: `[B]`: who is to move next, counting from 0.
        truncated: `[B]` booleans: whether `step` itself cut the episode off. A `TimeLimit` wrapper is handled
            without them.
        solved: `[B]` booleans, like `info['solved']`.
        random: `[B]` booleans: whether the step used its seed. Give them in every call, or in none.
    """

    states: np.ndarray
    observations: PyTree
    rewards: np.ndarray
    terminated: np.ndarray
    legal: np.ndarray | None = None
    players: np.ndarray | None = None
    truncated: np.ndarray | None = None
    solved: np.ndarray | None = None
    random: np.ndarray | None = None


ArrayStep: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], Steps]


class StepsArrays(Protocol):
    """An environment with `Discrete` actions that lets a search step many states in one call."""

    def array_state(self) -> np.ndarray:
        """Returns the present state: always of one shape and dtype, and with all that a step depends on."""

    @property
    def array_step(self) -> ArrayStep:
        """A function `(states, actions, seeds) -> Steps`, which takes one action in each of B states.

        The `seeds` are `[B]` random integers below `2 ** 63`. Environments share a call if their functions
        are equal, so make it a static method, or a frozen dataclass of the environment's settings.
        """


def array_step_of(env: Any) -> ArrayStep | None:
    """Returns `env.array_step`, unless there is none, or a wrapper or a subclass has steps of its own."""
    *wrappers, bare = layers(env)
    kind: Any = type(bare)
    if not hasattr(kind, 'array_state') or _changes_rules(kind) or 'step' in vars(bare):
        return None
    kinds = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker
    if any(type(each) not in kinds for each in wrappers):
        return None
    if not hasattr(bare, 'array_step'):
        raise UsageError(f'{env_name(env)} has array_state but no array_step. Give it both, or neither.')
    try:
        hash(step := bare.array_step)
    except TypeError as error:
        raise UsageError(
            f'{env_name(env)}.array_step must be hashable, so that equal ones share calls ({error}). Keep '
            'arrays as tuples in it, put them into array_state(), or make it an ordinary method.'
        ) from None
    return step


@functools.lru_cache(256)
def _changes_rules(kind: Any) -> bool:
    """Says whether a class inherits its array steps, but overrides a method that they may stand for."""
    overridden: set[str] = set()
    for base in kind.__mro__:
        if 'array_state' in vars(base) or 'array_step' in vars(base):
            break
        overridden |= {name for name, value in vars(base).items() if inspect.isfunction(value)}
    return any(hasattr(base, name) for name in overridden - {'__init__', 'reset', 'render', 'close'})


def steps_left(env: Any) -> int:
    """Returns how many more steps the `TimeLimit` wrappers of an environment allow."""
    limits = (each for each in layers(env) if type(each) is gym.wrappers.TimeLimit)
    return min([NO_LIMIT, *map(gym_internals.steps_left, limits)])


def draws_luck(env: Any, step: ArrayStep, legal: np.ndarray | None) -> bool:
    """Says whether `step` can be random. The first time, it checks it on random moves in copies of `env`.

    `legal` holds the moves of the present state.
    """
    kind = type(layers(env)[-1]), getattr(step, '__func__', step)
    if kind not in _draws_luck:
        if len(_draws_luck) > 1000:
            _draws_luck.clear()
        _draws_luck[kind] = _check(layers(env)[-1], step, legal)
    return _draws_luck[kind]


def _check(env: Any, step: ArrayStep, legal: np.ndarray | None) -> bool:
    rng = np.random.default_rng(0)
    states, actions, results = zip(*itertools.islice(_walks(env, legal, rng), _CHECKED_STEPS), strict=True)
    steps = step(np.array(states), np.array(actions), rng.integers(2**63, size=len(states)))
    name = f'{env_name(env)}.array_step'
    if not isinstance(steps, Steps):
        raise UsageError(f'{name} must return episodic_trainer.Steps, but it returned {steps!r:.80}.')
    for path, leaf in pytree.named_leaves(steps).items():
        if not isinstance(leaf, np.ndarray) or leaf.shape[:1] != (len(states),):
            raise UsageError(f'{name} must give {path} as an array with a row for each state: {leaf!r:.80}.')
    if steps.states.dtype != states[0].dtype:
        raise UsageError(
            f'{name} gives {steps.states.dtype} states, but array_state {states[0].dtype}. Use one.'
        )
    for row, (state, action, result) in enumerate(zip(states, actions, results, strict=True)):
        given = pytree.take(steps, row)
        for field in () if given.random else result:
            ours, theirs = getattr(given, field), result[field]
            if ours is None and field in ('legal', 'truncated') and np.all(theirs == (field == 'legal')):
                continue
            if not is_close(ours, theirs):
                raise UsageError(
                    f'{name} disagrees with step. For the action {action} in the state {state!s:.200}, its '
                    f'{field} are {ours!s:.200}, and not {theirs!s:.200}. Make them agree, and set '
                    'Steps.random for the steps that luck has a part in.'
                )
    return steps.random is not None


def _walks(env: Any, first: np.ndarray | None, rng: np.random.Generator) -> Iterator[tuple[Any, int, Any]]:
    """Yields states, random actions, and the fields of `Steps` that `step` gave for them."""
    while True:
        copy, legal, is_over = copy_env(env, rng), first, False
        moves = LegalMoves(env.action_space, copy)
        while not is_over:
            state = np.array(copy.array_state())
            action = moves.start + int(
                rng.choice(np.flatnonzero(moves.everything if legal is None else legal))
            )
            observation, reward, terminated, truncated, info = check_step(env, copy.step(action))
            legal = None if terminated else moves.present(observation, info)
            is_over = terminated or truncated or (legal is not None and not legal.any())
            result = {'terminated': terminated, 'truncated': truncated, 'observations': observation}
            result['rewards'] = info.get(PLAYER_REWARDS, reward)
            if is_over:
                result['solved'] = says_solved(info)
            if not terminated:
                result['legal'] = moves.everything if legal is None else legal
                result |= {'players': info.get('player'), 'states': copy.array_state()}
            yield state, action, deepcopy(result)


def is_close(ours: PyTree, theirs: PyTree) -> bool:
    """Says whether two pytrees have the same numbers, but for rounding."""
    ours, theirs = (pytree.named_leaves(without_text(each)) for each in (ours, theirs))
    return ours.keys() == theirs.keys() and all(
        np.shape(ours[path]) == np.shape(leaf) and np.allclose(ours[path], leaf, 1e-4, 1e-6, equal_nan=True)
        for path, leaf in theirs.items()
    )
