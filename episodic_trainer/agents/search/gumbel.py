"""Gumbel search (Danihelka et al., 2022), which improves on the network with very few simulations."""

import functools
import math
from collections.abc import Generator

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.tree import Tree, TreeNode
from episodic_trainer.agents.simulators.model import Model, check_model
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import check_count, check_range
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree

_VISIT_OFFSET = 50  # The paper's c_visit.
_LEAST_PRIOR = 1e-30  # A softmax can round to 0, which has no logarithm.
_TIE_BREAK = 1e-9


@configurable
class GumbelAgent:
    """Plans each move by tree search, guided by the heads 'value' `[1]` and 'policy' `[A]`.

    At the root it samples candidates from the policy without replacement, shares the simulations among
    them, and drops the worse half again and again; the last one left is played. Below the root, visits
    follow the improved policy, `softmax(log prior + σ(Q))`. There σ(Q) is `(50 + the most visits) ·
    value_scale · Q`, with Q scaled to [0, 1] by the extremes in the tree. An untried action's Q is
    completed by an estimate of the state's value.
    The priors are the policy's probabilities, or its softmax if it is declared to be of `ValueKind`.

    It records the improved policy as 'action_histogram', the completed 'qualities', their mean under
    that policy as 'value', and 'legal_actions'.

    Args:
        n_simulations: Simulations for each move. Each costs at most one network call.
        n_candidates: The most actions that are considered at the root.
        discount: Should be the one that the value head is trained with.
        value_scale: The weight of the returns found against the priors.
        root_noise: The scale of the Gumbel noise. 1 explores as the policy does; use 0 to evaluate.
        epsilon: The chance of playing a uniformly random legal move instead. What is recorded is the same.
        model: What to plan with; by default the environment.
    """

    def __init__(
        self,
        *,
        n_simulations: int = 16,
        n_candidates: int = 16,
        discount: float = 0.99,
        value_scale: float = 0.1,
        root_noise: float = 1.0,
        epsilon: float = 0.0,
        model: Model | None = None,
    ) -> None:
        self._n_simulations = check_count('n_simulations', n_simulations)
        self._n_candidates = min(check_count('n_candidates', n_candidates), self._n_simulations)
        self._discount = check_range('discount', discount, high=1)
        self._value_scale = check_range('value_scale', value_scale)
        self._root_noise = max(check_range('root_noise', root_noise), _TIE_BREAK)
        self._epsilon = check_range('epsilon', epsilon, high=1)
        self._model = check_model(model)

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        tree, rng = Tree(situation, self._model, self._discount, 'GumbelAgent'), situation.rng
        yield from tree.start()
        root, select = tree.root, functools.partial(self._select, tree)
        noise = rng.gumbel(0, self._root_noise, len(root.actions)).tolist()

        def ranked(indices: list[int]) -> list[int]:
            logits = self._logits(tree, root)
            return sorted(indices, key=lambda index: -(logits[index] + noise[index]))

        candidates = ranked(list(range(len(noise))))[: self._n_candidates]
        for n_kept, n_simulations in halving_schedule(len(candidates), self._n_simulations):
            candidates = ranked(candidates)[:n_kept]
            for turn in range(n_simulations):
                yield from tree.simulate(select, candidates[turn % n_kept])

        policy, qualities = _softmax(self._logits(tree, root)), _completed_qualities(root)
        value = sum(p * q for p, q in zip(policy, qualities, strict=True))
        action = choices.explore(root.actions[ranked(candidates)[0]], root.actions, self._epsilon, rng)
        return tree.first_action + action, tree.agent_info(value, qualities, policy)

    def _logits(self, tree: Tree, node: TreeNode) -> list[float]:
        """Returns `log prior + σ(Q)`, up to a constant."""
        # With the node's own value in the range, one tried action can be compared with the untried.
        spread = max(tree.high, node.value) - min(tree.low, node.value)
        scale = (_VISIT_OFFSET + max(node.visits)) * self._value_scale / spread if spread > 1e-8 else 0.0
        pairs = zip(node.priors, _completed_qualities(node), strict=True)
        return [math.log(prior + _LEAST_PRIOR) + scale * (q - node.value) for prior, q in pairs]

    def _select(self, tree: Tree, node: TreeNode) -> int:
        """Returns the action whose share of the visits is furthest below the improved policy."""
        total = sum(node.visits)
        scores = node.priors
        if total:
            pairs = zip(_softmax(self._logits(tree, node)), node.visits, strict=True)
            scores = [p - n / (1 + total) for p, n in pairs]
        return scores.index(max(scores))


@functools.cache
def halving_schedule(n_candidates: int, n_simulations: int) -> tuple[tuple[int, int], ...]:
    """Returns the rounds of sequential halving: how many candidates each keeps, and its simulations."""
    n_rounds = max(1, math.ceil(math.log2(n_candidates)))
    rounds, remaining = [], n_simulations
    while remaining:
        each = max(1, n_simulations // (n_rounds * n_candidates))
        rounds.append((n_candidates, min(remaining, each * n_candidates)))
        remaining -= rounds[-1][1]
        n_candidates = max(min(2, n_candidates), n_candidates // 2)
    return tuple(rounds)


def _completed_qualities(node: TreeNode) -> list[float]:
    """Gives each untried action a mix of the network's value and the tried actions' qualities."""
    visits, qualities = node.visits, node.qualities
    if 0 not in visits:
        return qualities
    mass = weighted = 0.0
    for prior, n, quality in zip(node.priors, visits, qualities, strict=True):
        if n:
            mass += prior + _LEAST_PRIOR
            weighted += (prior + _LEAST_PRIOR) * quality
    total = sum(visits)
    mixed = (node.value + total * weighted / mass) / (1 + total) if total else node.value
    return [quality if n else mixed for n, quality in zip(visits, qualities, strict=True)]


def _softmax(logits: list[float]) -> list[float]:
    top = max(logits)
    powers = [math.exp(logit - top) for logit in logits]
    total = sum(powers)
    return [power / total for power in powers]
