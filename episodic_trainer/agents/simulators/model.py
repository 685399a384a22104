"""What planners imagine the future with, and the first such model: the environment itself."""

import inspect
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from episodic_trainer.agents.simulators.env_copies import Simulator, can_rewind, detached
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.envs.spaces import as_reward


class Outcome(NamedTuple):
    """A simulated step: the state that it leads to, what `env.step` would return, and whether it was random.

    Attributes:
        state: The next state, to give to the model's `step`. Only the model knows what it holds.
        observation: The observation in that state.
        reward: The step's reward, for the player who moved.
        terminated: Whether the task ended on this step.
        truncated: Whether a time limit cut the episode off on this step.
        info: The step's info dict, with any legal moves and the 'player' to move.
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
    """A planning model, which simulates steps. A state never changes, so it can be stepped from many times.

    Its outcomes' observations may be inputs for one of the network's entry points, and not for the network as
    a whole. It then names that entry point in its attribute `entry_point`.
    """

    def start(self, situation: Situation) -> Any:
        """Returns the model's state for the real `situation`. It may be a generator that yields requests."""

    def step(
        self, situation: Situation, states: Sequence[Any], actions: Sequence[PyTree]
    ) -> Generator[Request, PyTree, list[Outcome]]:
        """Returns an `Outcome` for each state and action. It is a generator, and may yield requests.

        Args:
            situation: The real situation that the search began from.
            states: States from `start` or from earlier outcomes. They must be left unchanged.
            actions: One action for each state.
        """


def first_state(model: Model, situation: Situation) -> Generator[Request, PyTree, Any]:
    """Returns what a model's `start` does, after passing on any requests."""
    state = model.start(situation)
    return (yield from state) if inspect.isgenerator(state) else state


def entry_point_of(model: Model, signature: NetworkSignature | None) -> str | None:
    """Returns the name of the entry point that judges a model's outcomes, or `None` for the whole network."""
    name = getattr(model, 'entry_point', None)
    if name is None or signature is None:
        return None
    if name not in signature.entry_points or signature.is_recurrent:
        raise UsageError(
            f'{type(model).__name__} needs the entry point {name!r}, in a network that is not recurrent. '
            f'This one has {list(signature.entry_points)}.'
        )
    return name


def check_model(model: Model | None, *, may_be_latent: bool = False) -> Model:
    """Returns a planner's `model` argument, or the default one.

    A planner that takes `may_be_latent` models goes through `first_state` and `entry_point_of`.
    """
    if model is None:
        return EnvModel()
    if isinstance(model, type) or not (hasattr(model, 'start') and hasattr(model, 'step')):
        raise UsageError(
            f'model must be an object with start and step methods, but it is {model!r:.80}. '
            'In gin, write @LearnedModel() with parentheses.'
        )
    if not may_be_latent and (inspect.isgeneratorfunction(model.start) or hasattr(model, 'entry_point')):
        raise UsageError(
            f'This planner needs observations, and {type(model).__name__} plans in states that come from '
            'the network. Use GumbelAgent, PUCTAgent or ShootingAgent.'
        )
    return model


@configurable
class EnvModel:
    """A planning model that steps copies of the environment, which have random numbers of their own.

    If the environment has `clone_state()` and `restore_state(state)`, and no wrapper but a time limit changes
    its steps, one copy serves a whole search. Otherwise each step makes a new copy, with `copy_env`.
    """

    def start(self, situation: Situation) -> Any:
        memory, rng = situation.memory, situation.rng
        if 'model_rngs' not in memory and can_rewind(situation.env):
            memory['model_rngs'] = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=2)]
        simulator = Simulator(situation.env, *memory.get('model_rngs', [rng]))
        if simulator.rewinds:  # A reused subtree has older simulators, which draw from the same generator.
            simulator.luck = memory.setdefault('model_luck', [None])
            simulator.luck[0] = None
        return simulator, simulator.root, simulator.steps_left

    def step(
        self, situation: Situation, states: Sequence[Any], actions: Sequence[PyTree]
    ) -> Generator[Request, PyTree, list[Outcome]]:
        yield from ()
        return [
            Outcome(state, detached(observation), reward, terminated, truncated, detached(info), is_random)
            for state, observation, reward, terminated, truncated, info, is_random in map(
                imagine, states, actions
            )
        ]


def imagine(state: tuple[Simulator, Any, float], action: PyTree) -> tuple[Any, ...]:
    """Returns the fields of an `EnvModel`'s `Outcome`, whose arrays the next step may write over."""
    simulator, saved, steps_left = state
    bits = simulator.rng.bit_generator
    before = simulator.luck[0] or bits.state  # Reading it is slow, and those that rewind have their own.
    saved, (observation, reward, terminated, truncated, info) = simulator.step(saved, action)
    after = bits.state
    if simulator.rewinds:
        simulator.luck[0] = after
    reward = reward if type(reward) is float else as_reward(reward)
    truncated = truncated or steps_left <= 1
    return (
        (simulator, saved, steps_left - 1),
        observation,
        reward,
        terminated,
        truncated,
        info,
        after != before,
    )


def quick_outcomes(
    states: Sequence[tuple[Simulator, Any, float]], actions: Sequence[PyTree]
) -> Iterator[tuple[Any, ...]]:
    """Is `imagine` for many steps, but quicker, by looking out for neither luck nor a time limit."""
    for (simulator, saved, _), action in zip(states, actions, strict=True):
        after, (observation, reward, terminated, truncated, info) = simulator.step(saved, action)
        reward = reward if type(reward) is float else as_reward(reward)
        yield (simulator, after, math.inf), observation, reward, terminated, truncated, info, False
