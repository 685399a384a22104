"""Backing up proven wins, losses and draws."""

import math
from typing import Any

from episodic_trainer.agents.search.kernels.records import (
    Forest,
    edges_of,
)
from episodic_trainer.support.compiled import inner


@inner
def is_won(forest: Forest, node: Any, edge: Any) -> bool:
    return edge.is_exact and (forest.nodes[edge.child].winners >> node.player) & 1 == 1


@inner
def _proven_move(forest: Forest, index: int) -> int:
    """Returns the best edge that wins; or else the best of all, if all are exact; or else -1."""
    node, best = forest.nodes[index], -1
    is_complete = node.next_move == node.end_move
    best_rank = False, False, -math.inf
    for place in range(node.first_edge, node.end_edge):
        edge = forest.edges[place]
        is_complete &= edge.is_exact
        rank = is_won(forest, node, edge), not edge.is_lost, edge.quality
        if edge.is_exact and rank > best_rank:
            best, best_rank = place, rank
    return best if is_complete or best_rank[0] else -1


@inner
def prove(forest: Forest, tree: Any, index: int) -> None:
    """If a node's value is now known, has all its visits count as that, here and in what is carried up."""
    node, move = forest.nodes[index], _proven_move(forest, index)
    if move < 0:
        return
    child = forest.edges[move].child
    node.is_exact, node.winners = True, forest.nodes[child].winners
    for player in range(len(forest.carried)):
        total = node.visits * return_through(forest, tree, child, player) / forest.nodes[child].visits
        forest.carried[player] += total - forest.totals[index, player]
        forest.totals[index, player] = total


@inner
def keep_best(forest: Forest, index: int) -> None:
    """At a proven root, counts every edge as lost but those as good as the best."""
    root, best = forest.nodes[index], forest.edges[_proven_move(forest, index)]
    wins, is_lost, least = is_won(forest, root, best), best.is_lost, best.quality - 1e-9 * abs(best.quality)
    for edge in edges_of(forest, index):
        is_alike = edge.is_exact and edge.is_lost == is_lost and is_won(forest, root, edge) == wins
        edge.is_lost = not (is_alike and edge.quality >= least - 1e-12)


@inner
def return_through(forest: Forest, tree: Any, index: int, player: int) -> float:
    """Returns the sum of a player's returns from the step into a node on."""
    rewards = forest.nodes[index].visits * forest.rewards[index, player]
    return rewards + tree.discount * forest.totals[index, player]
