"""Copies of an environment for a planner to step, from any state that they have reached."""

import dataclasses
import functools
import math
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
        generators: Those that its steps may draw from and that copies share, by id.
        has_private_generators: Whether a copy has any that do not draw from the planner's.
    """

    n_checked: int = 0
    generators: dict[int, Any] = dataclasses.field(default_factory=dict)
    has_private_generators: bool = False


@functools.lru_cache(256)
def _habits(kind: tuple[Any, ...]) -> _Habits:
    return _Habits()


def is_planned_in(env: Any) -> bool:
    """Says whether a planner has stepped copies of this kind of environment."""
    return _habits(variables.env_kind(env)).n_checked > 0


class Simulator:
    """Steps copies of `real`, which draw from `rng`. A state never changes, and neither does `real`.

    `decoy` stands in for `rng` during `restore_state`. Without one, an environment whose saved state
    holds its generator's draws the same numbers each time.

    The first steps in a kind of environment are repeated, to check that its copies are independent.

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
        self.rng, self._env, self._real = rng, bare, real
        self._asks_mask = mask_owner(env) is not None
        self._decoy = decoy if isinstance(bare, gym.Env) else None
        self._habits = habits = _habits(variables.env_kind(real))
        self._first_step: Any = None
        self._private: list[Any] = []
        if habits.n_checked < _CHECKED_STEPS or habits.has_private_generators:
            self._find_generators(env)

    def _find_generators(self, env: Any) -> None:
        real, copied = (
            {id(each.value): each.value for each in variables.Variables(one, _NOT_STEPS).generators()}
            for one in (self._real, env)
        )
        self._habits.generators |= {key: each for key, each in copied.items() if key in real}
        if self.rewinds:  # Otherwise each step's copy seeds them anew.
            luck = variables.generator_state(self.rng)
            own = [each for key, each in copied.items() if key not in real]
            self._private = [each for each in own if variables.has_drawn(each, luck)]  # Not `rng` itself.
            self._habits.has_private_generators = bool(self._private)

    def step(self, state: Any, action: PyTree) -> tuple[Any, tuple[Any, ...]]:
        """Returns the next state and the result of `env.step`. If it `rewinds`, keep that `detached`."""
        habits = self._habits
        if habits.n_checked < _CHECKED_STEPS:
            return self._checked_step(state, action)
        return self._step(state, action, habits.generators)

    def _step(self, state: Any, action: PyTree, shared: dict[int, Any]) -> tuple[Any, tuple[Any, ...]]:
        env = self._env
        if not self.rewinds:
            env = copy_env(state, self.rng)
        elif self._decoy is None:
            env.restore_state(state)
        else:
            env.np_random = self._decoy
            env.restore_state(state)
            env.np_random = self.rng
        action = action if type(action) is int else spare_action(action)
        if shared or self._private:
            result = self._step_with_own_luck(env, action, [*shared.values(), *self._private])
        else:
            result = env.step(action)
        if self._asks_mask:
            result = with_asked_mask(env, result)
        return env.clone_state() if self.rewinds else env, result

    def _step_with_own_luck(self, env: Any, action: PyTree, generators: list[Any]) -> tuple[Any, ...]:
        """Seeds the generators from `rng` for one step. `rng` moves on only if the step draws from them."""
        unused = self.rng.bit_generator.state
        seed = int(self.rng.integers(2**63))
        self.rng.bit_generator.state = unused
        saved = [variables.generator_state(each) for each in generators]
        try:
            seeded = [_seed(each, (seed + self._place(each)) % 2**32) for each in generators]
            result = env.step(action)
            drawn = [x for x, state in zip(generators, seeded, strict=True) if variables.has_drawn(x, state)]
        finally:
            for generator, state in zip(generators, saved, strict=True):
                variables.set_generator_state(generator, state)
        if drawn:
            self.rng.integers(2**63)
            self._habits.generators |= {id(each): each for each in drawn if id(each) in _GLOBALS}
        return result

    def _place(self, generator: Any) -> int:
        """Numbers a generator alike in checked and unchecked steps, so that checking changes no result."""
        return [*(_GLOBALS | self._habits.generators), *map(id, self._private)].index(id(generator))

    def _checked_step(self, state: Any, action: PyTree) -> tuple[Any, Any]:
        """Steps, and then repeats that step and the first one, which must turn out as they did."""
        generators, before = _GLOBALS | self._habits.generators, variables.Snapshot(self._real)

        def repeat(state: Any, action: PyTree, luck: Any) -> list[bytes]:
            self.rng.bit_generator.state = luck
            return variables.digest(self._step(state, action, generators)[1][:4])

        step = state, spare_action(action), self.rng.bit_generator.state
        following, result = self._step(state, action, generators)
        result = detached(check_step(self._real, result))
        latest = step, variables.digest(result[:4])
        self._first_step = self._first_step or latest
        luck, after = self.rng.bit_generator.state, variables.Snapshot(self._real)
        if before.has_moved() or any(repeat(*step) != seen for step, seen in (latest, self._first_step)):
            raise self._refusal(before.restore())
        after.restore()
        self.rng.bit_generator.state = luck
        self._habits.n_checked += 1
        return following, result

    def _refusal(self, changed: list[variables.Variable]) -> UsageError:
        if changed:
            cause = (
                f'a step of a copy changes {", ".join(dict.fromkeys(each.name for each in changed[:3]))}, '
                'which the real environment shares. Keep its state in attributes of the instance, and not in '
                'the class, a global or a closure. If it has a __deepcopy__ method, copy that there too.'
            )
        else:
            hidden = 'clone_state() leaves out' if self.rewinds else 'is outside Python, such as a device'
            cause = (
                f'the same step of a copy gave two results. It depends on state that {hidden}, or on a clock '
                'or an unseeded generator. Keep all state where it is copied, and draw from self.np_random.'
            )
        return UsageError(f'{variables.env_name(self._real)} cannot be copied for planning: {cause}')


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
        return {key: detached(child) for key, child in value.items()}
    return map_children(detached, value) if is_container(value) else value
