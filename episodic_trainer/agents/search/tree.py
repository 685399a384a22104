"""The search tree that PUCT and Gumbel search share. They differ only in which action they try next.

A search handles one node at a time, where NumPy's overhead would outweigh its work, so the tree keeps
its statistics in lists of floats. Every value is from the side of the player to move at its node.
"""

import dataclasses
import math
import pickle
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.simulators.model import Model, Outcome
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import HeadKind
from episodic_trainer.core.players import mover, signed_discount
from episodic_trainer.core.protocols import Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs import legal_moves

_RULE_KEYS = ('player', *legal_moves.KEYS)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class TreeNode:
    """A state. Once it is open, its lists have an entry for each legal action.

    Attributes:
        state: The model's.
        reward: What the step into this state earned for the player who took it.
        discount: What carries this state's value back over that step: signed, and 0 if it is terminal.
        player: Who is to move; `None` if there is only one player, or if the state is terminal.
        value: The network's estimate; 0 if the state is terminal.
        actions: The indices of the legal actions; none if the episode ends here.
        policy: The network's `[A]` probabilities, until `open` makes the lists below; then empty.
        priors: Those of the legal actions, scaled to sum to 1.
        visits: How many simulations took each action.
        qualities: Their mean discounted returns.
        children: Where each action leads: a node, a `_Chance`, or `None` if it is untried.
    """

    state: Any
    reward: float
    discount: float = 0.0
    player: Any = None
    value: float = 0.0
    actions: Sequence[int] = ()
    policy: Sequence[float] = ()
    priors: list[float] = dataclasses.field(init=False)
    visits: list[int] = dataclasses.field(init=False)
    qualities: list[float] = dataclasses.field(init=False)
    children: 'list[TreeNode | _Chance | None]' = dataclasses.field(init=False)

    def open(self) -> None:
        """Makes the lists. Most nodes are never descended from, and so never need them."""
        actions, policy, self.policy = self.actions, self.policy, ()
        if len(actions) < len(policy):
            policy = [policy[action] for action in actions]
        total = sum(policy)
        self.priors = [p / total for p in policy] if total else [1 / len(policy)] * len(policy)
        self.visits = [0] * len(actions)
        self.qualities = [0.0] * len(actions)
        self.children = [None] * len(actions)


class _Chance:
    """The outcomes seen of an action whose step drew random numbers: each once, and as often as sampled."""

    def __init__(self) -> None:
        self.distinct: dict[bytes, TreeNode] = {}
        self.samples: list[TreeNode] = []


class Tree:
    """The search for one move: `yield from tree.start()`, then `yield from tree.simulate(...)` repeatedly.

    Attributes:
        root: The present state.
        first_action: The environment's action that has the index 0.
        low, high: The extremes of all qualities so far.
    """

    def __init__(self, situation: Situation, model: Model, discount: float, agent: str) -> None:
        if 'tree_setup' not in situation.memory:
            situation.memory['tree_setup'] = _set_up(situation, agent)
        self._n_actions, self._kind = situation.memory['tree_setup']
        self._situation, self._model, self._discount, self._agent = situation, model, discount, agent
        self._moves = choices.legal_moves(situation)
        self.first_action = self._moves.start
        self._players: set[Any] = set()
        self.root = TreeNode(model.start(situation), reward=0.0)
        self.low, self.high = math.inf, -math.inf

    def start(self) -> Generator[Request, PyTree, None]:
        """Evaluates the root."""
        situation = self._situation
        legal = choices.legal_actions(situation)
        yield from self._evaluate(self.root, situation.observation, situation.info, legal, truncated=False)
        self.root.open()

    def simulate(
        self, select: Callable[[TreeNode], int], first: int | None = None
    ) -> Generator[Request, PyTree, None]:
        """Descends to a new or final state, and credits the actions on the way with its value.

        Args:
            select: Returns the index of the action to take at a node.
            first: The index to take at the root, if it is not for `select` to say.
        """
        node = self.root
        path: list[tuple[TreeNode, int, TreeNode]] = []
        while node.actions:
            if node.policy:
                node.open()
            index = select(node) if path or first is None else first
            child, is_new = node.children[index], False
            if type(child) is not TreeNode and (child := self._revisit(node, index)) is None:
                action = self.first_action + node.actions[index]
                (outcome,) = yield from self._model.step(self._situation, [node.state], [action])
                child, is_new = _attach(node, index, outcome)
            path.append((node, index, child))
            if is_new and not outcome.terminated:
                legal = self._moves.read(outcome.observation, outcome.info)
                yield from self._evaluate(child, outcome.observation, outcome.info, legal, outcome.truncated)
                child.discount = signed_discount(self._discount, node.player, child.player)
            node = child
            if is_new:
                break
        return_ = node.value
        for node, index, child in reversed(path):
            return_ = child.reward + child.discount * return_
            visits = node.visits[index] = node.visits[index] + 1
            quality = node.qualities[index]
            quality = node.qualities[index] = quality + (return_ - quality) / visits
            if quality < self.low:
                self.low = quality
            if quality > self.high:
                self.high = quality

    def agent_info(self, value: float, qualities: list[float], histogram: list[float]) -> dict[str, PyTree]:
        """Returns what the target functions read, from lists that follow the root's actions."""
        return choices.search_info(value, qualities, histogram, self.root.actions, self._n_actions)

    def _revisit(self, node: TreeNode, index: int) -> TreeNode | None:
        """Where outcomes seldom repeat, most visits must go to known ones, or the tree would never deepen."""
        chance = node.children[index]
        if isinstance(chance, _Chance) and len(chance.distinct) ** 2 > 4 * node.visits[index]:
            return chance.samples[int(self._situation.rng.random() * len(chance.samples))]
        return None

    def _evaluate(
        self,
        node: TreeNode,
        observation: PyTree,
        info: dict[str, Any],
        legal: np.ndarray | None,
        truncated: bool,
    ) -> Generator[Request, PyTree, None]:
        """Gives a state that is not terminal its value and, unless time is up, its actions."""
        node.player = mover(info, self._players)
        signature = self._situation.signature
        if signature is None:
            policy = [1.0] * self._n_actions
        else:
            outputs = yield Request(observation, choices.head_masks(signature, legal))
            node.value = outputs['value'].item()
            policy = choices.priors(self._kind, outputs['policy'], None if truncated else legal)
            if not math.isfinite(node.value + sum(policy)):
                symptom = f'{self._agent} cannot plan with the value {node.value} and the policy {policy}'
                raise choices.diverged(symptom)
            if min(policy) < 0:
                raise UsageError(
                    f"{self._agent} needs probabilities from head 'policy', but got {policy}. Give it a "
                    "softmax activation, or for logits state kinds=ValueKind() in the network's signature."
                )
        if not truncated:
            node.actions, node.policy = choices.allowed_actions(legal, self._n_actions), policy


def _attach(node: TreeNode, index: int, outcome: Outcome) -> tuple[TreeNode, bool]:
    """Returns the child that stands for an outcome of an action, and whether it is new."""
    new, chance = TreeNode(outcome.state, outcome.reward), node.children[index]
    if chance is None and not outcome.random:
        node.children[index] = new
        return new, True
    if not isinstance(chance, _Chance):
        chance = node.children[index] = _Chance()
    rules = [np.asarray(outcome.info[key]).tolist() for key in _RULE_KEYS if key in outcome.info]
    key = pickle.dumps((outcome.observation, outcome.reward, outcome.terminated, rules))
    child = chance.distinct.setdefault(key, new)
    chance.samples.append(child)
    return child, child is new


def _set_up(situation: Situation, agent: str) -> tuple[int, HeadKind | None]:
    """Returns the number of actions and the policy head's kind, having checked that a search suits them."""
    n_actions, signature = choices.count_actions(situation.env.action_space, agent), situation.signature
    if signature is None:
        return n_actions, None
    choices.check_head(signature, 'value', agent, (1,), ())
    return n_actions, choices.guess_kind(choices.check_head(signature, 'policy', agent, (n_actions,)), None)
