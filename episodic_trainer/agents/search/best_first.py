"""Best-first search for a way to solve a deterministic task."""

import heapq
import itertools
import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.state_graph import StateGraph, StateNode, fingerprint
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range
from episodic_trainer.core.head_kinds import HeadKind
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature

_NAME = 'BestFirstAgent'
_TINY = 1e-12  # No probability is 0, so that every state is reached in the end.


class _Estimate(NamedTuple):
    policy: list[float]
    steps: float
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
    it generates a terminal state whose info has a true 'solved' or 'is_success' (without either, a positive
    reward), and takes the shortest way there among the states that it saw. States are told apart by the
    environment's `clone_state()` if it has that and `restore_state(state)`, and otherwise by observation.

    A search that fails walks to the state that looks least like the start, which suits `hindsight`. There
    it calls the environment's `give_up()`, or searches again if there is no such method. It also searches
    again whenever an observation is not the one that it foresaw.

    It records 'expansions' (a search's count on its first step, and 0 on the others) and 'legal_actions'.
    Where 'has_dead_end' is true, 'dead_end' is the observation of an expanded state, sampled from
    those with no known way to the end of the path.

    Args:
        max_expansions: The most in one search.
        rule: See above.
        weight: w above.
        policy_weight: With 'astar', adds this times −log π to the priority.
        solved_weight: Adds this times −log p to the priority, where p is the head 'solved'.
        lazy: Asks the network about a node only when it is expanded, and until then ranks it by its parent's
            h and p. That takes fewer network calls and more expansions.
    """

    def __init__(
        self,
        *,
        max_expansions: int = 1000,
        rule: str = 'phs*',
        weight: float = 1.0,
        policy_weight: float = 0.0,
        solved_weight: float = 0.0,
        lazy: bool = False,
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
        graph = StateGraph(situation, n_actions)
        yield from self._search(graph, situation.signature, n_actions)
        path = graph.path()
        dead_ends = graph.dead_ends(path[-1][1])
        sampled = situation.rng.permutation(len(dead_ends))[: len(path)].tolist()
        node, plan, everything = graph.root, [], np.ones(n_actions, bool)
        first = choices.legal_moves(situation).start
        for step, (action, child) in enumerate(path):
            agent_info = {
                'expansions': 0 if step else len(graph.expanded),
                'legal_actions': everything if node.legal is None else node.legal,
                'has_dead_end': step < len(sampled),
                'dead_end': (dead_ends[sampled[step]] if step < len(sampled) else node).observation,
            }
            plan.append(_Step(fingerprint(node.observation), first + action, agent_info, child is graph.goal))
            node = child
        graph.release()
        return plan[::-1]

    def _search(
        self, graph: StateGraph, signature: NetworkSignature | None, n_actions: int
    ) -> Generator[Request, PyTree, None]:
        kind = None if signature is None else self._check_heads(signature, n_actions)
        count = itertools.count(1)  # Among equals, the oldest goes first.
        queue: list[tuple[float, int, int, float, StateNode]] = [(0.0, 0, 0, 0.0, graph.root)]
        blank = _Estimate([1 / n_actions] * n_actions, 0.0, 0.0)
        while queue and len(graph.expanded) < self._max_expansions:
            _, _, depth, log_pi, node = heapq.heappop(queue)
            if node.children is not None:
                continue
            if node.estimate is None and signature is not None:
                node.estimate = yield from self._estimate(signature, kind, node, n_actions)
            children = graph.expand(node)
            if graph.goal is not None:
                return
            own = node.estimate or blank
            for action, child in children:
                if child.children is not None or child.state is None:
                    continue
                if child.estimate is None and not self._lazy and signature is not None:
                    child.estimate = yield from self._estimate(signature, kind, child, n_actions)
                _, steps, penalty = child.estimate or own
                log_child = log_pi + math.log(own.policy[action] + _TINY)
                priority = self._priority(depth + 1, log_child, steps, penalty)
                heapq.heappush(queue, (priority, next(count), depth + 1, log_child, child))

    def _priority(self, depth: int, log_pi: float, steps: float, penalty: float) -> float:
        total = depth + self._weight * steps
        if self._rule == 'astar':
            return total - self._policy_weight * log_pi + self._solved_weight * penalty
        return math.log(total) - total / depth * log_pi + self._solved_weight * penalty

    def _estimate(
        self, signature: NetworkSignature, kind: HeadKind | None, node: StateNode, n_actions: int
    ) -> Generator[Request, PyTree, _Estimate]:
        outputs = yield Request(node.observation, choices.head_masks(signature, node.legal))
        policy = choices.priors(kind, outputs['policy'], node.legal) if kind else [1 / n_actions] * n_actions
        steps = outputs['steps_to_go'].item() if self._weight else 0.0
        solved = outputs['solved'].item() if self._solved_weight else 1.0
        if not math.isfinite(sum(policy) + steps + solved):
            raise choices.diverged('The network gave BestFirstAgent NaN or infinity')
        if min(policy) < 0 or abs(sum(policy) - 1) > 0.01 or not 0 <= solved <= 1:
            raise UsageError(
                "BestFirstAgent needs probabilities from the heads 'policy' and 'solved'. Set "
                "output_activation={'policy': 'softmax', 'solved': 'sigmoid'}."
            )
        return _Estimate(policy, max(steps, 0.0), -math.log(solved + _TINY))

    def _check_heads(self, signature: NetworkSignature, n_actions: int) -> HeadKind | None:
        """Checks the heads that the priority reads, and returns the policy's kind if it is one of them."""
        for path, weight in (('steps_to_go', self._weight), ('solved', self._solved_weight)):
            if weight:
                choices.check_head(signature, path, _NAME, (1,))
        if not self._uses_policy:
            return None
        return choices.guess_kind(choices.check_head(signature, 'policy', _NAME, (n_actions,)), None)
