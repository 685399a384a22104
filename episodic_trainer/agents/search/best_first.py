"""Best-first search for a way to solve a deterministic task."""

import heapq
import itertools
import math
import warnings
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.state_graph import (
    NO_GOAL,
    GoalFn,
    StateGraph,
    StateNode,
    check_goal_fn,
    fingerprint,
    quick_model,
)
from episodic_trainer.agents.search.state_graph import goal_terminated as goal_terminated
from episodic_trainer.agents.simulators.model import EnvModel, Model, check_model
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range
from episodic_trainer.core.head_kinds import HeadKind
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature

_NAME = 'BestFirstAgent'
_TINY = 1e-12  # No probability is 0, so that every state is reached in the end.
_RANDOM = (
    "BestFirstAgent's plan may not be the cheapest: it samples each step once, but the same step gave two "
    'results. PUCTAgent and GumbelAgent average over chance.'
)


class _Estimate(NamedTuple):
    policy: list[float]
    to_go: float  # h
    penalty: float  # −log p


class _Step(NamedTuple):
    expected: bytes  # The observation before it.
    action: int
    agent_info: dict[str, PyTree]
    solves: bool


@configurable
class BestFirstAgent:
    """Searches the environment for a solution, and then plays it.

    The node with the lowest priority is expanded next. For a node g steps from the start, π is the product
    of the head 'policy' along its path, h is the head 'steps_to_go', and w is `weight`:

    | `rule`    | Priority                           | Heads                    |
    |-----------|------------------------------------|--------------------------|
    | 'levin'   | log g − log π                      | 'policy'                 |
    | 'phs*'    | log(g + wh) − (1 + wh / g) log π   | 'policy', 'steps_to_go'  |
    | 'astar'   | g + wh                             | 'steps_to_go'            |

    An expansion generates all of a node's children, and no state is expanded twice. The search ends when
    it generates a goal, and takes the shortest way there among the states that it saw. `EnvModel`'s states
    are told apart by the environment's `clone_state()` if it has that and `restore_state(state)`. All others
    are told apart by observation.

    With `cost='reward'`, g is minus the undiscounted rewards so far, and h is minus the head 'value'. A state
    that is reached more cheaply is reopened, and the search ends only when a goal leaves the queue. So
    'astar' finds the cheapest way if wh never overestimates. Without a network, every rule is 'astar' with
    h = 0. That overestimates where rewards are positive, so after seeing one it searches as far as it may.

    A search that fails walks to the state that looks least like the start, which suits `hindsight`. There
    it calls the environment's `give_up()`, or searches again if there is no such method. It also searches
    again whenever an observation is not the one that it foresaw.

    It records 'expansions' (a search's count on its first step, and 0 on the others) and 'legal_actions'.
    Where 'has_dead_end' is true, 'dead_end' is the observation of an expanded state, sampled from
    those with no known way to the end of the path.

    Args:
        max_expansions: The most nodes that one search expands.
        rule: The formula for a node's priority: 'levin', 'phs*' or 'astar', as in the table.
        weight: w, the factor on the heuristic h. A larger one makes the search greedier.
        policy_weight: With 'astar', adds this times −log π to the priority.
        solved_weight: Adds this times −log p to the priority, where p is the head 'solved'.
        lazy: Asks the network about a node only when it is expanded, and until then ranks it by its parent's
            h and p. That takes fewer network calls and more expansions.
        cost: What a step costs: 1 with 'steps', and minus its reward with 'reward'.
        is_goal: A function that says whether the `Outcome` of a simulated step is a goal. By default a goal
            is a terminal state whose info has a true 'solved' or 'is_success' (without either, a positive
            reward).
        model: The planning model; `None` plans in copies of the environment.
        batch_size: How many nodes to expand at once, with one call of the model and of the network. With more
            than 1, an environment's `array_step` is used, unless `is_goal` is a function of your own.
    """

    # An agent that an earlier release pickled has none of these.
    _by_reward, _heuristic, _batch_size = False, 'steps_to_go', 1
    _is_goal: Any = None
    _model: Model = EnvModel()

    def __init__(
        self,
        *,
        max_expansions: int = 1000,
        rule: str = 'phs*',
        weight: float = 1.0,
        policy_weight: float = 0.0,
        solved_weight: float = 0.0,
        lazy: bool = False,
        cost: str = 'steps',
        is_goal: GoalFn | None = None,
        model: Model | None = None,
        batch_size: int = 1,
    ) -> None:
        self._max_expansions = check_count('max_expansions', max_expansions)
        self._rule = check_choice('rule', rule, ('levin', 'phs*', 'astar'))
        self._weight = 0.0 if rule == 'levin' else check_range('weight', weight)
        self._policy_weight = check_range('policy_weight', policy_weight)
        self._solved_weight = check_range('solved_weight', solved_weight)
        if policy_weight and rule != 'astar':
            raise UsageError(f"policy_weight is for rule='astar', but the rule is {rule!r}. Leave it at 0.")
        self._uses_policy = rule != 'astar' or bool(policy_weight)
        self._lazy = lazy or not (self._weight or solved_weight)  # Then children's estimates rank nothing.
        self._by_reward = check_choice('cost', cost, ('steps', 'reward')) == 'reward'
        self._heuristic = 'value' if self._by_reward else 'steps_to_go'
        self._is_goal, self._model = check_goal_fn(is_goal), check_model(model)
        self._batch_size = check_count('batch_size', batch_size)

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        memory = situation.memory
        if 'best_first_gave_up' in memory:  # An agent is also asked about a truncated episode's last state.
            return memory['best_first_gave_up']
        plan = memory.get('best_first_plan')
        if not plan or plan[-1].expected != fingerprint(situation.observation):
            plan = memory['best_first_plan'] = yield from self._plan(situation)
        step, env = plan.pop(), getattr(situation.env, 'unwrapped', situation.env)
        if not (plan or step.solves) and hasattr(env, 'give_up'):
            env.give_up()
            memory['best_first_gave_up'] = step.action, step.agent_info | {'expansions': 0}
        return step.action, step.agent_info

    def _plan(self, situation: Situation) -> Generator[Request, PyTree, list[_Step]]:
        """Returns the steps to come, last first."""
        n_actions = choices.count_actions(situation.env.action_space, _NAME)
        model = self._model if self._batch_size == 1 else quick_model(situation, self._model, self._is_goal)
        graph = StateGraph(situation, model, self._is_goal, n_actions)
        yield from self._search(graph, situation.signature, n_actions)
        path = graph.path(self._by_reward)
        if graph.goals:
            situation.memory['best_first_saw_goal'] = True
        elif graph.has_unmarked_ending and 'best_first_saw_goal' not in situation.memory:
            warnings.warn(NO_GOAL.format(agent=_NAME), stacklevel=1)
        if self._by_reward and (yield from graph.varies(path)):
            warnings.warn(_RANDOM, stacklevel=1)
        dead_ends = graph.dead_ends(path[-1][3])
        sampled = situation.rng.permutation(len(dead_ends))[: len(path)].tolist()
        plan, everything = [], np.ones(n_actions, bool)
        first = choices.legal_moves(situation).start
        for step, (node, action, _, child) in enumerate(path):
            agent_info = {
                'expansions': 0 if step else len(graph.expanded),
                'legal_actions': everything if node.legal is None else node.legal,
                'has_dead_end': step < len(sampled),
                'dead_end': (dead_ends[sampled[step]] if step < len(sampled) else node).observation,
            }
            plan.append(_Step(fingerprint(node.observation), first + action, agent_info, child.is_goal))
        graph.release()
        return plan[::-1]

    def _search(
        self, graph: StateGraph, signature: NetworkSignature | None, n_actions: int
    ) -> Generator[Request, PyTree, None]:
        kind = None if signature is None else self._check_heads(signature, n_actions)
        by_reward, is_over = self._by_reward, False
        rule = 'astar' if by_reward and signature is None else self._rule
        has_heuristic = signature is not None and self._weight > 0
        count = itertools.count(1)  # Among equals, the oldest goes first.
        queue: list[tuple[float, int, float, float, StateNode]] = [(0.0, 0, 0.0, 0.0, graph.root)]
        blank = _Estimate([1 / n_actions] * n_actions, 0.0, 0.0)
        while queue:
            batch: dict[StateNode, tuple[float, float]] = {}
            size = min(self._batch_size, self._max_expansions - len(graph.expanded)) or 1
            # A goal waits for the nodes before it, which may lead to a cheaper one.
            while queue and len(batch) < size and not (batch and queue[0][-1].is_goal):
                _, _, cost, log_pi, node = heapq.heappop(queue)
                if node.is_goal:  # After a positive reward, only h can rule out a greater one further on.
                    is_over = is_over or has_heuristic or rule != 'astar' or not graph.has_gains
                    continue
                is_stale = cost > node.cost if by_reward else node.edges is not None
                # Once it is over, what is left is to reopen nodes, which passes their savings on.
                if not is_stale and (node.edges is not None or not is_over):
                    batch.setdefault(node, (cost, log_pi))
            if new := [node for node in batch if node.edges is None]:
                yield from self._estimate(signature, kind, new, n_actions)
                yield from graph.expand(new)
                is_over = len(graph.expanded) == self._max_expansions
                if graph.goals and not by_reward:
                    return
            ways = []
            for node, (cost, log_pi) in batch.items():
                own = node.estimate or blank
                for edge in node.edges or ():
                    _, action, reward, child = edge
                    is_new_way = graph.relax(edge) if by_reward else child.edges is None
                    if is_new_way and (child.state is not None or child.is_goal):
                        if child.is_goal:
                            child.estimate = blank
                        log_child = log_pi + math.log(own.policy[action] + _TINY)
                        ways.append((child, child.cost if by_reward else cost + 1, log_child, reward, own))
            if not self._lazy:
                yield from self._estimate(signature, kind, [way[0] for way in ways], n_actions)
            for child, cost, log_pi, reward, own in ways:
                _, to_go, penalty = child.estimate or own
                if by_reward and has_heuristic and child.estimate is None:
                    to_go += reward / self._weight  # The parent's h includes this step.
                priority = self._priority(rule, child, cost, log_pi, to_go) + self._solved_weight * penalty
                heapq.heappush(queue, (priority, next(count), cost, log_pi, child))
            if is_over and not by_reward:
                return

    def _priority(self, rule: str, node: StateNode, cost: float, log_pi: float, to_go: float) -> float:
        if rule == 'astar':
            return cost + self._weight * to_go - self._policy_weight * log_pi
        if cost > 0:
            total = cost + self._weight * to_go if to_go > 0 else cost
            return math.log(total) - total / cost * log_pi
        if node.is_goal:
            return -math.inf
        raise UsageError(
            f"rule={rule!r} takes the logarithm of a path's cost, but one costs {cost:g}. Where rewards may "
            "be 0 or more, use rule='astar', with policy_weight for the policy."
        )

    def _estimate(
        self,
        signature: NetworkSignature | None,
        kind: HeadKind | None,
        nodes: list[StateNode],
        n_actions: int,
    ) -> Generator[Request, PyTree, None]:
        """Asks the network about those of some nodes that have no estimate."""
        nodes = [node for node in dict.fromkeys(nodes) if node.estimate is None]
        if signature is None or not nodes:
            return
        if self._batch_size == 1:
            for node in nodes:
                outputs = yield Request(node.observation, choices.head_masks(signature, node.legal))
                node.estimate = self._read(outputs, kind, node, n_actions)
            return
        everything = np.ones(n_actions, bool)
        legal = np.array([everything if node.legal is None else node.legal for node in nodes])
        masks = pytree.tree_map(lambda _: legal, choices.head_masks(signature, everything))
        outputs = yield Request(pytree.stack([node.observation for node in nodes]), masks, batched=True)
        heads = {name: outputs[name] for name in ('policy', self._heuristic, 'solved') if name in outputs}
        for row, node in enumerate(nodes):
            node.estimate = self._read({name: x[row] for name, x in heads.items()}, kind, node, n_actions)

    def _read(self, outputs: PyTree, kind: HeadKind | None, node: StateNode, n_actions: int) -> _Estimate:
        policy = choices.priors(kind, outputs['policy'], node.legal) if kind else [1 / n_actions] * n_actions
        to_go = outputs[self._heuristic].item() if self._weight else 0.0
        solved = outputs['solved'].item() if self._solved_weight else 1.0
        if not math.isfinite(sum(policy) + to_go + solved):
            raise choices.diverged('The network gave BestFirstAgent NaN or infinity')
        if min(policy) < 0 or abs(sum(policy) - 1) > 0.01 or not 0 <= solved <= 1:
            raise UsageError(
                "BestFirstAgent needs probabilities from the heads 'policy' and 'solved'. Set "
                "output_activation={'policy': 'softmax', 'solved': 'sigmoid'}."
            )
        return _Estimate(policy, -to_go if self._by_reward else max(to_go, 0.0), -math.log(solved + _TINY))

    def _check_heads(self, signature: NetworkSignature, n_actions: int) -> HeadKind | None:
        """Checks the heads that the priority reads, and returns the policy's kind if it is one of them."""
        for path, weight in ((self._heuristic, self._weight), ('solved', self._solved_weight)):
            if weight:
                choices.check_head(signature, path, _NAME, (1,), ())
        if not self._uses_policy:
            return None
        return choices.guess_kind(choices.check_head(signature, 'policy', _NAME, (n_actions,)), None)
