"""How PUCT chooses. It never takes an edge that is proven to lose."""

import math
from typing import Any

from episodic_trainer.agents.search.kernels.luck import uniform
from episodic_trainer.agents.search.kernels.records import (
    Forest,
    edges_of,
)
from episodic_trainer.support.compiled import inner

_EXPLORATION_BASE = 19652  # AlphaZero's c_base.
_LEAST_SPREAD = 1e-8


@inner
def select_by_puct(forest: Forest, tree: Any, index: int) -> int:
    node, (scale, untried) = forest.nodes[index], _puct_scale(forest, tree, index)
    bonus = math.sqrt(node.visits) * (tree.exploration + math.log1p((node.visits + 1) / _EXPLORATION_BASE))
    best, best_score, n_ties = -1, -math.inf, 0
    for place in range(node.first_edge, node.end_edge):
        edge = forest.edges[place]
        score = (scale * (edge.quality - untried) if edge.visits else 0) + bonus * edge.prior / (
            1 + edge.visits
        )
        if not edge.is_lost and (score >= best_score or best < 0):
            n_ties = n_ties + 1 if score == best_score else 1
            if n_ties == 1 or uniform(tree) * n_ties < 1:
                best, best_score = place, score
    return best


@inner
def _puct_scale(forest: Forest, tree: Any, index: int) -> tuple[float, float]:
    """Returns the factor that scales a node's Q, and the Q of its untried edges."""
    node, low, high = forest.nodes[index], math.inf, -math.inf
    value = forest.totals[index, node.player] / node.visits
    if tree.value_width:
        return 1 / tree.value_width, value
    for edge in edges_of(forest, index):
        if edge.visits:
            low, high = min(low, edge.quality), max(high, edge.quality)
    if tree.has_values:
        return 1 / max(max(high, value) - min(low, value), _LEAST_SPREAD), min(low, value)
    # Without values, a line that earns rewards looks better just for being longer. Scaled by the node, that
    # lead would keep the search on its first line.
    return 1 / (tree.high - tree.low) if tree.high > tree.low else 1.0, high


@inner
def most_visited(forest: Forest, index: int) -> tuple[int, float]:
    """Scores a root's edges with their shares of the visits. Returns PUCT's move, and the mean quality."""
    tree, root, edges = forest.trees[index], forest.nodes[index], edges_of(forest, index)
    total = top = value = 0.0
    n_visits = 0
    for edge in edges:
        n_visits += 0 if edge.is_lost else edge.visits
    for edge in edges:  # The priors stand in if every edge that was tried is lost.
        edge.score = 0 if edge.is_lost else edge.visits if n_visits else edge.prior
        total, top = total + edge.score, max(top, edge.score)
    move, mass, best = -1, 0.0, -math.inf
    for place in range(root.first_edge, root.end_edge):
        edge = forest.edges[place]
        quality = edge.quality if edge.visits else forest.values[index, root.player]
        if tree.temperature:
            weight = (edge.score / top) ** (1 / tree.temperature)
        else:  # Among the most visited, the best.
            if edge.score == top and quality > best:
                mass, best = 0.0, quality
            weight = 1.0 if edge.score == top and quality == best else 0.0
        mass += weight
        if weight and uniform(tree) * mass <= weight:
            move = place
        edge.score /= total
        value += edge.score * quality
    return move, value
