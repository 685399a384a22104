"""Copies of an environment for a planner to step, from any state that they have reached."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree, is_container, map_children
from episodic_trainer.envs import gym_internals, variables
from episodic_trainer.envs.copies import copy_env
from episodic_trainer.envs.legal_moves import mask_owner, with_asked_mask
from episodic_trainer.envs.make import check_step
from episodic_trainer.envs.spaces import spare_action
from episodic_trainer.support.imports import gym

_CHECKED_STEPS = 24
_NOT_STEPS = ('reset', 'render', 'seed')
_GLOBALS = {id(each): each for each in variables.GLOBAL_GENERATORS.values()}


@dataclasses.dataclass
class _Habits:
    """What is known about a kind of environment.

    Attributes:
        n_checked: The imagined steps that have been checked.
        global_generators: Those of NumPy and Python that its steps may draw from, by id.
        has_other_generators: Whether a copy has any others that do not draw from the planner's.
        is_repeatable: Whether each step that was repeated turned out the same.
        warning: What looked wrong but may be harmless.
    """

    n_checked: int = 0
    global_generators: dict[int, Any] = dataclasses.field(default_factory=dict)
    has_other_generators: bool = False
    is_repeatable: bool = True
    warning: str = ''


@functools.lru_cache(256)
def _habits(kind: tuple[Any, ...]) -> _Habits:
    return _Habits()


def is_predictable(env: Any) -> bool:
    """Says whether a planner has stepped copies of this kind of environment, and could repeat the steps."""
    habits = _habits(variables.env_kind(env))
    return habits.n_checked > 0 and habits.is_repeatable


class Simulator:
    """Steps copies of `real`, which draw from `rng`. A state never changes, and neither does `real`.

    `decoy` stands in for `rng` during `restore_state`. Without one, an environment whose saved state
    holds its generator's draws the same numbers each time.

    The first steps in a kind of environment are repeated, to check that its copies are independent.

    Attributes:
        rewinds: Whether states come from `clone_state()`, so that one copy serves for all. That misses
            a wrapper's own state, so with any wrapper but a time limit each state is a copy.
        root: The present state.
        luck: A place for the caller to keep the state of `rng`, if nothing else draws from it.
        steps_left: The steps until a time limit that `step` does not report.
    """

    def __init__(self, real: Any, rng: np.random.Generator, decoy: np.random.Generator | None = None) -> None:
        # States are saved from a copy, since those of the real environment might hold its generator.
        env = bare = copy_env(real, rng)
        inner = getattr(env, 'unwrapped', env)
        gym_internals.set_default_generator(inner, rng)
        steps_left = math.inf
        has_states = can_rewind(inner)
        while has_states and type(bare) is gym.wrappers.TimeLimit:
            steps_left = min(steps_left, gym_internals.steps_left(bare))
            bare = bare.env
        self.rewinds = has_states and bare is inner
        self.root = bare.clone_state() if self.rewinds else env
        self.steps_left = steps_left if self.rewinds else math.inf
        self.rng, self._env, self._real = rng, bare, real
        self._asks_mask = mask_owner(env) is not None
        self._decoy = decoy if self.rewinds and isinstance(bare, gym.Env) else None
        self._habits = habits = _habits(variables.env_kind(real))
        self.luck: list[Any] = [None]
        self._first_step: Any = None
        self._generators: list[Any] = []
        if habits.n_checked < _CHECKED_STEPS or habits.has_other_generators:
            self._find_generators(env)
        if habits.warning:
            warnings.warn(habits.warning, stacklevel=1)

    def _find_generators(self, env: Any) -> None:
        """Finds those that copies share with the real environment or, if it `rewinds`, with each other."""
        real, copied = (
            {id(each.value): each.value for each in variables.Variables(one, _NOT_STEPS).generators()}
            for one in (self._real, env)
        )
        for key, generator in copied.items():
            if key in _GLOBALS:
                self._habits.global_generators[key] = generator
            elif generator is not self.rng and (self.rewinds or key in real):
                self._generators.append(generator)
                self._habits.has_other_generators = True

    def step(self, state: Any, action: PyTree) -> tuple[Any, tuple[Any, ...]]:
        """Returns the next state and the result of `env.step`. If it `rewinds`, keep that `detached`."""
        habits = self._habits
        if habits.n_checked < _CHECKED_STEPS:
            return self._checked_step(state, action)
        if habits.global_generators or self._generators:
            return self._step(state, action, habits.global_generators)
        return self._advance(self._env_at(state) if self.rewinds else copy_env(state, self.rng), action)

    def _step(self, state: Any, action: PyTree, shared: dict[int, Any]) -> tuple[Any, tuple[Any, ...]]:
        if self.rewinds:  # It comes first, since a state may hold a generator's.
            env = self._env_at(state)
            return self._with_own_luck(lambda: self._advance(env, action), shared)
        return self._with_own_luck(lambda: self._advance(copy_env(state, self.rng), action), shared)

    def _env_at(self, state: Any) -> Any:
        if self._decoy is None:
            self._env.restore_state(state)
        else:
            gym_internals.restore_with_decoy(self._env, state, self._decoy, self.rng)
        return self._env

    def _advance(self, env: Any, action: PyTree) -> tuple[Any, tuple[Any, ...]]:
        result = env.step(action if type(action) is int else spare_action(action))
        if self._asks_mask:
            result = with_asked_mask(env, check_step(env, result))
        return env.clone_state() if self.rewinds else env, result

    def _with_own_luck(self, step: Callable[[], Any], shared: dict[int, Any]) -> Any:
        """Seeds the generators from `rng` for one step. `rng` moves on only if the step draws from them."""
        unused = self.rng.bit_generator.state
        seed = int(self.rng.integers(2**63))
        self.rng.bit_generator.state = unused
        # Each has the same number in checked and unchecked steps, so that checking changes no result.
        numbered = enumerate([*map(shared.get, _GLOBALS), *self._generators], seed)
        seeds = {each: number % 2**32 for number, each in numbered if each is not None}
        saved = {each: variables.generator_state(each) for each in seeds}
        try:
            seeded = {each: _seed(each, number) for each, number in seeds.items()}
            result = step()
            drawn = [each for each, state in seeded.items() if variables.has_drawn(each, state)]
        finally:
            for generator, state in saved.items():
                variables.set_generator_state(generator, state)
        if drawn:
            self.rng.integers(2**63)
            self._habits.global_generators |= {id(each): each for each in drawn if id(each) in _GLOBALS}
        return result

    def _checked_step(self, state: Any, action: PyTree) -> tuple[Any, Any]:
        """Steps, and then repeats that step and the first one, which should turn out as they did."""

        def repeat(state: Any, action: PyTree, luck: Any) -> list[bytes]:
            self.rng.bit_generator.state = luck
            return variables.digest(self._step(state, action, _GLOBALS)[1][:4])

        before = variables.EnvSnapshot(self._real)
        step = state, spare_action(action), self.rng.bit_generator.state
        following, result = self._step(state, action, _GLOBALS)
        result = detached(check_step(self._real, result))
        latest = step, variables.digest(result[:4])
        self._first_step = self._first_step or latest
        luck, after = self.rng.bit_generator.state, variables.EnvSnapshot(self._real)
        if any(repeat(*step) != seen for step, seen in (latest, self._first_step)):
            self._report_unrepeatable(before.restore())
        elif moved := before.moved():
            self._warn(f'{_sharing(moved)} That is harmless only if it is a log or a scratch array.')
        after.restore()
        self.rng.bit_generator.state = luck
        self._habits.n_checked += 1
        return following, result

    def _report_unrepeatable(self, changed: list[variables.Variable]) -> None:
        """Raises an error if a variable is the cause. Otherwise it may be luck, so it only warns."""
        refusal = f'{variables.env_name(self._real)} cannot be copied for planning'
        if changed:
            raise UsageError(f'{refusal}. {_sharing(changed)}')
        if self.rewinds:
            fresh = variables.layers(copy_env(self._real, self.rng))[-1]
            values = (variables.EnvSnapshot(env).values() for env in (fresh, self._env_at(self.root)))
            if missed := variables.differences(*values):
                raise UsageError(f'{refusal}: clone_state() leaves out {", ".join(missed[:3])}. Save it too.')
        self._habits.is_repeatable = False
        self._warn(
            'The same step of a copy gave two results, which a search does not expect. It depends on a '
            'clock, an unseeded generator, or state outside Python that copies share. Keep all state where '
            'it is copied, and draw from self.np_random.'
        )

    def _warn(self, cause: str) -> None:
        if not self._habits.warning:
            self._habits.warning = f'Plans in {variables.env_name(self._real)} may be wrong. {cause}'
            warnings.warn(self._habits.warning, stacklevel=1)


def _sharing(changed: list[variables.Variable]) -> str:
    return (
        f'A step of a copy changes {", ".join(dict.fromkeys(each.name for each in changed[:3]))}, which the '
        'real environment shares. Keep its state in attributes of the instance, and not in the class, a '
        'global or a closure. If it has a __deepcopy__ method, copy that there too.'
    )


def _seed(generator: Any, seed: int) -> Any:
    """Seeds any kind of generator, and returns its state."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState) and _algorithm(generator) != 'MT19937':
        generator.set_state(getattr(np.random, _algorithm(generator))(seed).state)
    else:
        generator.seed(seed)
    return variables.generator_state(generator)


def _algorithm(generator: Any) -> str:
    return generator.get_state(legacy=False)['bit_generator']


def can_rewind(env: Any) -> bool:
    """Says whether the environment within any wrappers has `clone_state()` and `restore_state(state)`."""
    bare = getattr(env, 'unwrapped', env)
    return hasattr(bare, 'clone_state') and hasattr(bare, 'restore_state')


def detached(value: Any) -> Any:
    """Copies the arrays in an observation or an info, which the environment's next step may write over."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        value = dict(value)
        for key, child in value.items():  # Every imagined step pays for this, so the usual kinds are direct.
            if type(child) is np.ndarray:
                value[key] = child.copy()
            elif type(child) not in (int, bool, float):
                value[key] = detached(child)
        return value
    return map_children(detached, value) if is_container(value) else value
