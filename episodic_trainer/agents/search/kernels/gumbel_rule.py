"""How Gumbel search chooses. It never takes an edge that is proven to lose."""

import math
from typing import Any

from episodic_trainer.agents.search.kernels.records import (
    Forest,
    edges_of,
)
from episodic_trainer.support.compiled import inner

_VISIT_OFFSET = 50  # The Gumbel paper's c_visit.
_LEAST_SPREAD = 1e-8


@inner
def select_by_gumbel(forest: Forest, tree: Any, index: int) -> int:
    """Returns the edge whose visits are furthest below its share of the improved policy."""
    node, best, best_score = forest.nodes[index], -1, -math.inf
    per_visit = improve_policy(forest, tree, index)[0] / node.visits
    for place in range(node.first_edge, node.end_edge):
        edge = forest.edges[place]
        score = edge.score - edge.visits * per_visit
        if not edge.is_lost and (score > best_score or best < 0):
            best, best_score = place, score
    return best


@inner
def _sigma(forest: Forest, tree: Any, index: int) -> tuple[float, float]:
    """Returns the factor that turns a node's Q into logits, and the Q that completes its untried edges."""
    node, edges = forest.nodes[index], edges_of(forest, index)
    low, high, mass, weighted, most, n_tried = math.inf, -math.inf, 0.0, 0.0, 0, 0
    for edge in edges:
        if edge.visits:
            low, high, most = min(low, edge.quality), max(high, edge.quality), max(most, edge.visits)
            mass, weighted, n_tried = mass + edge.prior, weighted + edge.prior * edge.quality, n_tried + 1
    untried = forest.values[index, node.player]
    if n_tried:
        untried = (untried + (node.visits - 1) * weighted / mass) / node.visits
    if n_tried < tree.n_actions:
        low, high = min(low, untried), max(high, untried)
    width = tree.value_width or max(high - low, _LEAST_SPREAD)
    return (_VISIT_OFFSET + most) * tree.value_scale / width, untried


@inner
def improve_policy(forest: Forest, tree: Any, index: int) -> tuple[float, float]:
    """Scores a node's edges in proportion to `prior · exp(σ(Q))`. Returns the sum, and the untried Q."""
    edges, (factor, untried) = edges_of(forest, index), _sigma(forest, tree, index)
    top, total = -math.inf, 0.0
    for edge in edges:
        if not edge.is_lost:
            top = max(top, edge.quality if edge.visits else untried)
    usual = math.exp(factor * (untried - top)) if untried < top else 1.0
    for edge in edges:
        if edge.is_lost:
            edge.score = 0
        elif edge.visits:
            edge.score = edge.prior * (math.exp(factor * (edge.quality - top)) if edge.quality < top else 1.0)
        else:
            edge.score = edge.prior * usual
        total += edge.score
    return total + usual * forest.nodes[index].closed_mass, untried


@inner
def best_candidate(forest: Forest, index: int, trials: int) -> int:
    """Returns the best edge of a root, by `noise + log prior + σ(Q)`, of those nearest to so many trials."""
    root, (factor, untried) = forest.nodes[index], _sigma(forest, forest.trees[index], index)
    best, best_gap, best_score = -1, 0, 0.0
    for place in range(root.first_edge, root.end_edge):
        edge = forest.edges[place]
        gap = abs(edge.trials - trials)
        score = edge.noise + (factor * (edge.quality - untried) if edge.visits else 0)
        if not edge.is_lost and (best < 0 or gap < best_gap or (gap == best_gap and score > best_score)):
            best, best_gap, best_score = place, gap, score
    return best


@inner
def next_candidate(forest: Forest, index: int) -> int:
    """Returns the edge whose turn it is in sequential halving, or -1 if that depends on a waiting walk.

    Candidates have separate subtrees. So wherever it is already sure which of them will be tried, they
    are tried at once, with the same result and half as many calls of the network.
    """
    tree = forest.trees[index]
    trials, n_turns = _halving(tree.n_candidates, tree.n_simulations, tree.n_started)
    if not tree.n_waiting:
        return best_candidate(forest, index, trials)
    n_due = 0
    for edge in edges_of(forest, index):
        n_due += edge.trials == trials and not edge.is_lost
    if not n_due or (trials and n_due > n_turns):
        return -1
    best = best_candidate(forest, index, trials)
    return -1 if forest.edges[best].is_waiting else best


@inner
def _halving(n_candidates: int, n_simulations: int, turn: int) -> tuple[int, int]:
    """Returns how many trials the candidates of a turn have had, and the turns until each has one more."""
    if n_candidates == 1:
        return turn, 1
    trials, n_left, n_rounds = 0, n_simulations - turn, 1
    while 1 << n_rounds < n_candidates:
        n_rounds += 1
    while True:
        n_passes = max(1, n_simulations // (n_rounds * n_candidates))
        if turn < n_passes * n_candidates:
            return trials + turn // n_candidates, min(n_left, n_candidates - turn % n_candidates)
        trials, turn = trials + n_passes, turn - n_passes * n_candidates
        n_candidates = max(2, n_candidates // 2)
