"""The states of a deterministic task, whole layers at a time: for beams, walks and tables."""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.state_graph import GoalFn, key_function, quick_model
from episodic_trainer.agents.simulators.array_model import ArrayModel
from episodic_trainer.agents.simulators.model import EnvModel, Model, Outcome
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import without_text
from episodic_trainer.envs.make import says_solved
from episodic_trainer.envs.spaces import in_space_dtypes
from episodic_trainer.envs.variables import env_name
from episodic_trainer.support.imports import LazyModule

Result = TypeVar('Result')

GOAL_OPTIONS = {'goal': True}
"""The options with which `reset` starts at the goal, unless the user names others."""

_keys: Any = LazyModule('episodic_trainer.support.row_keys')


class Layer(NamedTuple):
    """B states, and the steps that led to them.

    Attributes:
        states: `[B, ...]`, or `[B]` objects.
        legal: `[B, A]` booleans.
        keys: `[B]` uint64, which are equal for equal states.
    """

    states: np.ndarray
    observations: PyTree
    legal: np.ndarray
    keys: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    is_goal: np.ndarray

    def take(self, rows: Any) -> 'Layer':
        return pytree.tree_map(lambda leaf: leaf.take(rows, 0), self)


class StateSpace:
    """Steps layers of states by `array_step` where it can, and otherwise by a `Model`. Actions count from 0.

    Args:
        model, is_goal: As in `BestFirstAgent`.
        by_observation: Tells states apart by observation alone, even where the environment shows more.

    Attributes:
        model: The one that is used, which may be an `ArrayModel`.
        has_masks: Whether the environment has given legal moves.
        has_unmarked_ending: Whether an ending was judged by its reward, for want of anything better.
    """

    def __init__(
        self, situation: Situation, model: Model, is_goal: GoalFn | None, *, by_observation: bool = False
    ) -> None:
        self._situation, self._is_goal, self._by_observation = situation, is_goal, by_observation
        self._moves = choices.legal_moves(situation)
        self.model = quick_model(situation, model, is_goal)
        self.has_masks = self.has_unmarked_ending = False

    def start(self, situation: Situation) -> Layer:
        """Returns the present state of a situation, as a layer of one."""
        state, legal = self.model.start(situation), choices.legal_actions(situation)
        self._key = key_function(state, situation.env)
        states = state[None] if isinstance(self.model, ArrayModel) else _objects([state])
        no = np.zeros(1, bool)
        return self._layer(states, [situation.observation], self._masks([legal]), np.zeros(1), no, no)

    def step(self, states: np.ndarray, actions: np.ndarray) -> Generator[Request, PyTree, Layer]:
        """Returns what follows each action in its state. There must be at least one."""
        actions = actions + self._moves.start
        if isinstance(self.model, ArrayModel):
            steps = self.model.steps(self._situation, states, actions)
            self.has_masks |= steps.legal is not None
            legal = np.ones((len(states), len(self._moves.everything)), bool)
            legal = legal if steps.legal is None else steps.legal
            rewards, is_goal = steps.rewards[:, 0], steps.terminated
            if self._is_goal is None:
                self.has_unmarked_ending |= steps.solved is None and bool(is_goal.any())
                is_goal = is_goal & (rewards > 0 if steps.solved is None else steps.solved.astype(bool))
            return self._layer(steps.states, steps.observations, legal, rewards, steps.terminated, is_goal)
        outcomes = yield from self.model.step(self._situation, [*states], actions.tolist())
        if len(outcomes) != len(states):
            raise UsageError(f'{type(self.model).__name__}.step must return an Outcome for each state.')
        following, observations, rewards, terminated, *_ = zip(*outcomes, strict=True)
        masks = [None if x.terminated else self._moves.read(x.observation, x.info) for x in outcomes]
        ends = np.array([terminated, [*map(self._is_goal or self._solves, outcomes)]], bool)
        rewards = np.array(rewards, float)
        return self._layer(_objects(following), [*observations], self._masks(masks), rewards, *ends)

    def children(self, layer: Layer) -> tuple[np.ndarray, np.ndarray, Layer]:
        """Returns the parent, the action and the outcome of every legal move. No network may be needed."""
        parents, actions = np.divmod(np.flatnonzero(layer.legal), layer.legal.shape[1])
        if not len(parents):
            raise choices.no_action()
        return parents, actions, _finish(self.step(layer.states.take(parents, 0), actions))

    def _solves(self, outcome: Outcome) -> bool:
        if not outcome.terminated:
            return False
        solved = says_solved(outcome.info)
        self.has_unmarked_ending |= solved is None
        return outcome.reward > 0 if solved is None else solved

    def _masks(self, masks: list[np.ndarray | None]) -> np.ndarray:
        self.has_masks |= any(mask is not None for mask in masks)
        return np.array([self._moves.everything if mask is None else mask for mask in masks])

    def _layer(self, states: np.ndarray, seen: PyTree, legal: np.ndarray, *outcome: np.ndarray) -> Layer:
        """`seen` is a list of observations, or all of them stacked."""
        observations = seen
        if isinstance(seen, list):
            observations = pytree.stack(seen) if pytree.is_container(seen[0]) else np.array(seen)
        if type(self.model) in (EnvModel, ArrayModel):
            space = self._situation.env.observation_space
            observations = in_space_dtypes(observations, space, 'The observation')
        arrays = pytree.leaves(without_text(observations))
        if not self._by_observation and isinstance(self.model, ArrayModel):
            arrays = [states]
        elif not self._by_observation:  # Python's hash alone would not do: it takes −1 for −2.
            arrays.append(np.array([hash(self._key(*each)) for each in zip(states, seen, strict=True)]))
        keys = _keys.row_keys(arrays, np.arange(len(states)))[:, 0].copy()
        return Layer(states, observations, legal, keys, *outcome)


def at_goal(env: Any, options: dict[str, Any] | None, seed: int) -> Situation:
    """Resets an environment to its goal."""
    observation, info = env.reset(seed=seed, options=dict(GOAL_OPTIONS if options is None else options))
    return Situation(env, observation, info, np.random.default_rng(seed), None)


def not_a_goal(env: Any, options: dict[str, Any] | None, symptom: str) -> UsageError:
    """Returns the refusal of the state that `at_goal` gave."""
    return UsageError(
        f'{env_name(env)}.reset(options={GOAL_OPTIONS if options is None else options}) must start at the '
        f'goal, but {symptom}. Have reset take these options, or name others in goal_options.'
    )


def find(keys: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Says which keys are among some sorted ones, and where. It is quickest if both are sorted."""
    places = np.minimum(np.searchsorted(known, keys), len(known) - 1)
    return known[places] == keys, places


def first_of_new(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns, in order, where each key that is not among some sorted ones first occurs."""
    order = keys.argsort()
    starts = np.flatnonzero(np.diff(ordered := keys[order], prepend=~ordered[:1]))
    return np.sort(np.minimum.reduceat(order, starts)[~find(ordered[starts], known)[0]])


def merged(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Adds keys to some sorted ones."""
    return np.sort(np.concatenate([known, np.sort(keys)]), kind='stable')  # That only merges the two runs.


def _objects(items: Any) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _finish(thinking: Generator[Request, PyTree, Result]) -> Result:
    try:
        next(thinking)
    except StopIteration as stop:
        return stop.value
    raise AssertionError('An environment asks no network.')
