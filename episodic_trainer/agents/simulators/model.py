"""What planners imagine the future with, and the first such model: the environment itself."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from episodic_trainer.agents.simulators.env_copies import can_rewind, copy_env
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.support.imports import gym


class Outcome(NamedTuple):
    """An imagined step: what `env.step` returns, between the state it leads to and whether luck had a part.

    Attributes:
        state: To step on from. Only the model knows what it is.
        random: Whether the same step could turn out otherwise, so that a search must sample it again.
    """

    state: Any
    observation: PyTree
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    random: bool = False


class Model(Protocol):
    """Says what would follow. A state never changes, so a planner may step from it many times."""

    def start(self, situation: Situation) -> Any:
        """Returns the present state."""

    def step(
        self, situation: Situation, states: Sequence[Any], actions: Sequence[PyTree]
    ) -> Generator[Request, PyTree, list[Outcome]]:
        """Returns the outcome of each action in its state. It is a generator, and may ask a network."""


def check_model(model: Model | None) -> Model:
    """Returns a planner's `model` argument, or the default one."""
    if model is None:
        return EnvModel()
    if isinstance(model, type) or not (hasattr(model, 'start') and hasattr(model, 'step')):
        raise UsageError(
            f'model must be an object with start and step methods, but it is {model!r:.80}. '
            'In gin, write @LearnedModel() with parentheses.'
        )
    return model


@configurable
class EnvModel:
    """Plans in a copy of the environment, which draws its own random numbers.

    If the environment has `clone_state()` and `restore_state(state)`, and no wrapper but a time limit
    changes its steps, one copy serves a whole search. Otherwise each step makes one, with `copy_env`.
    """

    def start(self, situation: Situation) -> Any:
        if can_rewind(situation.env):
            if 'rewinder' not in situation.memory:
                situation.memory['rewinder'] = _Rewinder(situation.rng)
            if (state := situation.memory['rewinder'].start(situation.env)) is not None:
                return state
        return copy_env(situation.env, situation.rng)

    def step(
        self, situation: Situation, states: Sequence[Any], actions: Sequence[PyTree]
    ) -> Generator[Request, PyTree, list[Outcome]]:
        yield from ()
        if type(states[0]) is tuple:
            return [*map(situation.memory['rewinder'].step, states, actions)]
        return [_step_copy(env, action, situation.rng) for env, action in zip(states, actions, strict=True)]


def _step_copy(env: Any, action: PyTree, rng: np.random.Generator) -> Outcome:
    before = rng.bit_generator.state
    env = copy_env(env, rng)
    observation, reward, terminated, truncated, info = env.step(action)
    return Outcome(
        env, observation, float(reward), terminated, truncated, info, rng.bit_generator.state != before
    )


class _Rewinder:
    """Steps one copy of an environment from saved states: `(copy, its state, the steps left)`."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._decoy = map(np.random.default_rng, rng.integers(2**63, size=2))

    def start(self, real: Any) -> tuple[Any, Any, float] | None:
        """Returns `None` if a wrapper may have state of its own, which `clone_state` would miss."""
        # The state is the copy's, since one saved from the real environment might hold its generator.
        env, steps_left = copy_env(real, self._rng), float('inf')
        while type(env) is gym.wrappers.TimeLimit:
            env, steps_left = env.env, min(steps_left, env._max_episode_steps - env._elapsed_steps)
        if isinstance(env, gym.Wrapper):
            return None
        self._luck = self._rng.bit_generator.state
        return env, env.clone_state(), steps_left

    def step(self, state: tuple[Any, Any, float], action: PyTree) -> Outcome:
        env, saved, steps_left = state
        env._np_random = self._decoy  # If restoring rewinds the generator, every draw would be the same.
        env.restore_state(saved)
        env._np_random = self._rng
        observation, reward, terminated, truncated, info = env.step(action)
        before, self._luck = self._luck, self._rng.bit_generator.state
        return Outcome(
            (env, env.clone_state(), steps_left - 1),
            _detached(observation),
            float(reward),
            terminated,
            truncated or steps_left <= 1,
            _detached(info),
            before != self._luck,
        )


def _detached(value: Any) -> Any:
    """Copies arrays, which the environment may write over in its next step."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if isinstance(value, dict):
        return {key: _detached(child) for key, child in value.items()}
    return kind(map(_detached, value)) if kind is tuple or kind is list else value
