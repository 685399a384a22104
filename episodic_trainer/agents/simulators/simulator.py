"""Stepping an environment from any state that it has reached, by rewinding one copy or by making many."""

import math
from typing import Any

import numpy as np

from episodic_trainer.agents.simulators.env_copies import copy_env
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs import gym_internals
from episodic_trainer.support.imports import gym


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
        self._decoy = decoy if isinstance(bare, gym.Env) else None

    def step(self, state: Any, action: PyTree) -> tuple[Any, tuple[Any, ...]]:
        """Returns the next state and the result of `env.step`. If it `rewinds`, keep that `detached`."""
        env = self._env
        if not self.rewinds:
            env = copy_env(state, self.rng)
            return env, env.step(action)
        if self._decoy is None:
            env.restore_state(state)
        else:
            env.np_random = self._decoy
            env.restore_state(state)
            env.np_random = self.rng
        result = env.step(action)
        return env.clone_state(), result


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
    kind = type(value)
    if kind is tuple or kind is list:
        return kind(map(detached, value))
    return kind._make(map(detached, value)) if isinstance(value, tuple) and hasattr(kind, '_make') else value
