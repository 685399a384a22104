"""The graph of states that a best-first search has found."""

import inspect
import math
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.simulators.array_model import ArrayModel
from episodic_trainer.agents.simulators.env_copies import Simulator, can_rewind, detached
from episodic_trainer.agents.simulators.model import EnvModel, Model, Outcome, quick_outcomes
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, wrong_value
from episodic_trainer.core.protocols import Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.array_steps import array_step_of
from episodic_trainer.envs.make import says_solved

GoalFn: TypeAlias = Callable[[Outcome], bool]
"""Says whether an imagined step reaches a goal."""

Edge: TypeAlias = tuple['StateNode', int, float, 'StateNode']
"""A step: where it starts, its action's index, its reward, and where it leads."""

NO_GOAL = (
    "{agent} found endings, but none of them counts as a goal: they have no info['solved'] or "
    "info['is_success'], and no positive reward. If any ending will do, set is_goal=goal_terminated (in gin, "
    "{agent}.is_goal = @goal_terminated). Otherwise write an is_goal, or give info['solved']."
)

_ROUNDING = 1e-5  # The share of a loop's rewards that float32 arithmetic may leave over.
_N_REPEATS = 3


@configurable
def goal_terminated(outcome: Outcome) -> bool:
    """An `is_goal` for `BestFirstAgent`: any `outcome` that terminates is a goal. A time limit is not one."""
    return outcome.terminated


def check_goal_fn(is_goal: GoalFn | None) -> GoalFn | None:
    """Returns a search's `is_goal` argument."""
    if is_goal is not None and not callable(is_goal):
        fix = ' In gin, write @goal_terminated without parentheses.'
        raise wrong_value('is_goal', 'a function of an Outcome', is_goal, fix)
    return is_goal


def quick_model(situation: Situation, model: Model, is_goal: GoalFn | None) -> Model:
    """Returns an `ArrayModel` in place of an `EnvModel` where it can, unless `is_goal` may need an info."""
    needs_info = is_goal is not None and inspect.unwrap(is_goal) is not inspect.unwrap(goal_terminated)
    if type(model) is not EnvModel or needs_info or (step := array_step_of(situation.env)) is None:
        return model
    return ArrayModel(situation, step)


class StateNode:
    """A state.

    Attributes:
        state: The model's; `None` at a goal, or if the episode ends there.
        legal: Its `[A]` legal moves, if the environment gives them.
        edges: The steps that leave it; `None` until it is expanded.
        estimate: What the network made of it; `None` until it is asked.
        cost, entry: The cost and the last step of the cheapest way here that `relax` has been shown.
    """

    __slots__ = ('cost', 'edges', 'entry', 'estimate', 'is_goal', 'legal', 'observation', 'state')

    def __init__(
        self, state: Any, observation: PyTree, legal: np.ndarray | None, is_goal: bool = False
    ) -> None:
        self.state, self.observation, self.is_goal = state, detached(observation), is_goal
        self.legal = None if legal is None else legal.copy()
        self.edges: list[Edge] | None = None
        self.estimate: Any = None
        self.cost = math.inf
        self.entry: Edge | None = None


class StateGraph:
    """The states reached from the present one, each held once.

    Attributes:
        root: The present state.
        goals: The goals that have been generated.
        expanded: The nodes whose children have been generated, in order.
        has_unmarked_ending: Whether an ending was judged by its reward, for want of anything better.
        has_gains: Whether `relax` has seen a positive reward.
    """

    def __init__(self, situation: Situation, model: Model, is_goal: GoalFn | None, n_actions: int) -> None:
        self._situation, self._model, self._is_goal, self._n_actions = situation, model, is_goal, n_actions
        self._moves = choices.legal_moves(situation)
        luck = situation.rng.bit_generator.state
        state = model.start(situation)
        if isinstance(model, EnvModel):  # It seeds its generators once, which must not move the dead ends.
            situation.rng.bit_generator.state = luck
        self._key = _array_key if isinstance(model, ArrayModel) else key_function(state, situation.env)
        key = self._key(state, situation.observation)
        self.root = StateNode(state, situation.observation, choices.legal_actions(situation))
        self.root.cost = 0.0
        self.goals: list[StateNode] = []
        self.expanded: list[StateNode] = []
        self.has_unmarked_ending = self.has_gains = False
        try:
            self._nodes = {key: self.root}
        except TypeError as error:
            bare = getattr(situation.env, 'unwrapped', situation.env)
            raise UsageError(
                f'{type(bare).__name__}.clone_state() must return a hashable value, such as a tuple, '
                f'but it returned {key!r:.60}.'
            ) from error

    def expand(self, parents: Sequence[StateNode]) -> Generator[Request, PyTree, None]:
        """Generates some nodes' children, with one call of the model."""
        nodes, is_goal, first = self._nodes, self._is_goal, self._moves.start
        moves = [(x, action) for x in parents for action in choices.allowed_actions(x.legal, self._n_actions)]
        actions = [first + action for _, action in moves]
        outcomes: Iterable[tuple[Any, ...]]  # Naming the fields of every step would cost a tenth of the time.
        if type(self._model) is EnvModel:
            outcomes = quick_outcomes([node.state for node, _ in moves], actions)
        else:
            outcomes = yield from self._model.step(self._situation, [x.state for x, _ in moves], actions)
        for node in parents:
            node.edges = []
        for (node, action), outcome in zip(moves, outcomes, strict=True):
            state, observation, reward, terminated, _, info, _ = outcome
            # Goals and endings are not merged, because they may look like other states.
            if is_goal(Outcome(*outcome)) if is_goal else terminated and self._solves(reward, info):
                child = StateNode(None, observation, None, is_goal=True)
                self.goals.append(child)
            elif terminated:
                child = StateNode(None, observation, None)
            elif (child := nodes.get(key := self._key(state, observation))) is None:  # type: ignore[assignment]
                legal = self._moves.read(observation, info)
                child = nodes[key] = StateNode(state, observation, legal)
            node.edges.append((node, action, reward, child))  # type: ignore[union-attr]
        self.expanded += parents

    def _solves(self, reward: float, info: dict[str, Any]) -> bool:
        solved = says_solved(info)
        if solved is None:
            self.has_unmarked_ending = True
            return reward > 0
        return solved

    def relax(self, edge: Edge) -> bool:
        """Makes a step its child's `entry` if it ends a cheaper way there, and says whether it does."""
        node, _, reward, child = edge
        if not math.isfinite(reward):
            raise UsageError(f"cost='reward' needs finite rewards, but a step earns {reward}.")
        self.has_gains = self.has_gains or reward > 0
        cost = node.cost - reward
        if cost >= child.cost or (self.has_gains and child.edges and _closes_loop(edge)):
            return False
        child.cost, child.entry = cost, edge
        return True

    def path(self, by_cost: bool) -> list[Edge]:
        """Returns the shortest or the cheapest known way to a goal, or else to a far node."""
        entries: dict[StateNode, Edge | None] = {self.root: None}
        order = [self.root]
        for node in order:
            for edge in node.edges or ():
                if (child := edge[3]) not in entries:
                    entries[child] = child.entry if by_cost else edge
                    order.append(child)
        node = min(self.goals[::-1], key=lambda goal: goal.cost) if self.goals else self._farthest(order[1:])
        steps = []
        while node and (entry := entries[node]):
            steps.append(entry)
            node = entry[0]
        return steps[::-1] or [max(self.root.edges or (), key=lambda edge: edge[2] if by_cost else 0)]

    def varies(self, path: list[Edge]) -> Generator[Request, PyTree, bool]:
        """Says whether a step turns out otherwise when repeated. Many draw numbers to no effect."""
        for _ in range(_N_REPEATS):
            states, actions = [edge[0].state for edge in path], [self._moves.start + edge[1] for edge in path]
            outcomes = (yield from self._model.step(self._situation, states, actions)) if path else []
            drawn = [(edge, outcome) for edge, outcome in zip(path, outcomes, strict=True) if outcome.random]
            for (_, _, reward, child), outcome in drawn:
                if (reward, fingerprint(child.observation)) != (
                    outcome.reward,
                    fingerprint(outcome.observation),
                ):
                    return True
            path = [edge for edge, _ in drawn]
        return False

    def _farthest(self, nodes: list[StateNode]) -> Any:
        """Returns the last of the nodes whose observations differ from the root's in the most elements."""
        nodes = [node for node in nodes if node.edges] or [node for node in nodes if node.state is not None]
        if not nodes:
            return None
        observations = [node.observation for node in (self.root, *nodes[::-1])]
        is_array = isinstance(self.root.observation, np.ndarray)
        columns = [observations] if is_array else zip(*map(pytree.leaves, observations), strict=True)
        arrays = (np.array(column).reshape(len(observations), -1) for column in columns)
        return nodes[-1 - int(np.argmax(sum((array[1:] != array[0]).sum(1) for array in arrays)))]

    def dead_ends(self, end: StateNode) -> list[StateNode]:
        """Returns the expanded nodes from which no way to `end` or to a goal is known."""
        sources: dict[StateNode, list[StateNode]] = {}
        for node in self.expanded:
            for _, _, _, child in node.edges or ():
                sources.setdefault(child, []).append(node)
        pending = [end, *self.goals]
        reaching = set(pending)
        while pending:
            for node in sources.get(pending.pop(), ()):
                if node not in reaching:
                    reaching.add(node)
                    pending.append(node)
        return [node for node in self.expanded if node not in reaching]

    def release(self) -> None:
        """Breaks the cycles, so that memory is freed now and not by the garbage collector."""
        for node in self.expanded:
            node.edges = None


def key_function(root: Any, env: Any) -> Callable[[Any, PyTree], Hashable]:
    """Returns what tells states apart: `clone_state()` if they are `EnvModel`'s, or else the observation."""
    simulator = root[0] if isinstance(root, tuple) and root else None
    if not (isinstance(simulator, Simulator) and can_rewind(env)):
        return lambda _, observation: fingerprint(observation)
    if simulator.rewinds:
        return lambda state, _: state[1]
    return lambda state, _: state[1].unwrapped.clone_state()


def _array_key(state: np.ndarray, observation: PyTree) -> Hashable:
    return state.tobytes()


def _closes_loop(edge: Edge) -> bool:
    """Says whether a step leads back to a state on the way to it. Such a loop may earn only by rounding."""
    node, _, reward, child = edge
    rewards = [reward]
    while node is not child:
        if node.entry is None:
            return False
        node, _, reward, _ = node.entry
        rewards.append(reward)
    if sum(rewards) > _ROUNDING * sum(map(abs, rewards)):
        raise UsageError(
            f"With cost='reward' no way is the cheapest, because a loop of length {len(rewards)} earns "
            f"{sum(rewards):g} each time round. Use cost='steps' or PUCTAgent, or lower the rewards."
        )
    return True


def fingerprint(observation: PyTree) -> bytes:
    """Returns a value that is equal for equal observations."""
    if type(observation) is np.ndarray:
        return observation.tobytes()
    return b''.join(np.asarray(leaf).tobytes() for leaf in pytree.leaves(observation))
