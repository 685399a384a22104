"""The graph of states that a best-first search has found."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.simulators.env_copies import Simulator, can_rewind, detached
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Situation
from episodic_trainer.core.pytree import PyTree


class StateNode:
    """A state.

    Attributes:
        state: What the simulator restores it from; `None` if the episode ends there.
        legal: Its `[A]` legal moves, if the environment gives them.
        children: The (action, node) pairs that leave it; `None` until it is expanded.
        estimate: What the network made of it; `None` until it is asked.
    """

    __slots__ = ('children', 'estimate', 'legal', 'observation', 'state')

    def __init__(self, state: Any, observation: PyTree, legal: np.ndarray | None) -> None:
        self.state, self.observation = state, detached(observation)
        self.legal = None if legal is None else legal.copy()
        self.children: list[tuple[int, StateNode]] | None = None
        self.estimate: Any = None


class StateGraph:
    """The states reached from the present one, each held once.

    Attributes:
        root: The present state.
        goal: A state that solves the task, once one is generated.
        expanded: The nodes whose children have been generated, in order.
    """

    def __init__(self, situation: Situation, n_actions: int) -> None:
        self._simulator, self._n_actions = Simulator(situation.env, situation.rng), n_actions
        self._moves = choices.legal_moves(situation)
        self._has_keys = can_rewind(situation.env)
        state = self._simulator.root
        key = self._key(state, situation.observation)
        self.root = StateNode(state, situation.observation, choices.legal_actions(situation))
        self.goal: StateNode | None = None
        self.expanded: list[StateNode] = []
        try:
            self._nodes = {key: self.root}
        except TypeError as error:
            bare = getattr(situation.env, 'unwrapped', situation.env)
            raise UsageError(
                f'{type(bare).__name__}.clone_state() must return a hashable value, such as a tuple, '
                f'but it returned {key!r:.60}.'
            ) from error

    def _key(self, state: Any, observation: PyTree) -> Hashable:
        if self._simulator.rewinds:
            return state
        return state.unwrapped.clone_state() if self._has_keys else fingerprint(observation)

    def expand(self, node: StateNode) -> list[tuple[int, StateNode]]:
        """Generates a node's children, and returns them with their actions."""
        nodes, children, first = self._nodes, [], self._moves.start
        for action in choices.allowed_actions(node.legal, self._n_actions):
            state, (observation, reward, terminated, _, info) = self._simulator.step(
                node.state, first + action
            )
            key = self._key(state, observation)
            if terminated:  # It is not merged, because an ending may look like another state.
                child = StateNode(None, observation, None)
                if info.get('solved', info.get('is_success', reward > 0)):
                    self.goal = child
            elif (child := nodes.get(key)) is None:  # type: ignore[assignment]
                legal = self._moves.read(observation, info)
                child = nodes[key] = StateNode(state, observation, legal)
            children.append((action, child))
        node.children = children
        self.expanded.append(node)
        return children

    def path(self) -> list[tuple[int, StateNode]]:
        """Returns the (action, node) steps of a shortest known way to the goal, or else to a far node."""
        parents: dict[StateNode, tuple[int, StateNode] | None] = {self.root: None}
        order = [self.root]
        for node in order:
            for action, child in node.children or ():
                if child not in parents:
                    parents[child] = action, node
                    order.append(child)
        node, steps = self.goal or self._farthest(order[1:]), []
        while node and (parent := parents[node]):
            steps.append((parent[0], node))
            node = parent[1]
        return steps[::-1] or (self.root.children or [])[:1]

    def _farthest(self, nodes: list[StateNode]) -> Any:
        """Returns the last of the nodes whose observations differ from the root's in the most elements."""
        nodes = [node for node in nodes if node.children] or [
            node for node in nodes if node.state is not None
        ]
        if not nodes:
            return None
        observations = [node.observation for node in (self.root, *nodes[::-1])]
        is_array = isinstance(self.root.observation, np.ndarray)
        columns = [observations] if is_array else zip(*map(pytree.leaves, observations), strict=True)
        arrays = (np.array(column).reshape(len(observations), -1) for column in columns)
        return nodes[-1 - int(np.argmax(sum((array[1:] != array[0]).sum(1) for array in arrays)))]

    def dead_ends(self, end: StateNode) -> list[StateNode]:
        """Returns the expanded nodes from which no way to `end` is known."""
        sources: dict[StateNode, list[StateNode]] = {}
        for node in self.expanded:
            for _, child in node.children or ():
                sources.setdefault(child, []).append(node)
        reaching, pending = {end}, [end]
        while pending:
            for node in sources.get(pending.pop(), ()):
                if node not in reaching:
                    reaching.add(node)
                    pending.append(node)
        return [node for node in self.expanded if node not in reaching]

    def release(self) -> None:
        """Breaks the cycles, so that memory is freed now and not by the garbage collector."""
        for node in self.expanded:
            node.children = None


def fingerprint(observation: PyTree) -> bytes:
    """Returns a value that is equal for equal observations."""
    if type(observation) is np.ndarray:
        return observation.tobytes()
    return b''.join(np.asarray(leaf).tobytes() for leaf in pytree.leaves(observation))
