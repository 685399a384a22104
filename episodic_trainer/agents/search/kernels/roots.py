"""The start and the end of a search: roots, their noise, and the moves that come out."""

import math

import numpy as np

from episodic_trainer.agents.search.kernels.gumbel_rule import best_candidate, improve_policy
from episodic_trainer.agents.search.kernels.luck import log_gamma_variate, random_bits, uniform
from episodic_trainer.agents.search.kernels.proofs import keep_best, return_through
from episodic_trainer.agents.search.kernels.puct_rule import most_visited
from episodic_trainer.agents.search.kernels.records import (
    LEAST_PRIOR,
    Forest,
    edges_of,
    move_edges,
    new_node,
    open_edge,
)
from episodic_trainer.support.compiled import compiled, inner


@compiled
def plant(
    forest: Forest, seeds: np.ndarray, players: np.ndarray, keys: np.ndarray, limits: np.ndarray
) -> None:
    """Gives each tree its root, which is then to be expanded."""
    for index in range(len(forest.trees)):
        tree = forest.trees[index]
        tree.luck, tree.low, tree.high = seeds[index], math.inf, -math.inf
        tree.luck = random_bits(tree)
        if tree.quick_share and uniform(tree) < tree.quick_share:
            tree.is_quick, tree.n_simulations = True, tree.n_quick
        root = forest.nodes[new_node(forest, -1, -1)]
        root.player, root.steps_left = players[index], limits[index]
        root.key = keys[index] if len(keys) else 0


@compiled
def add_noise(forest: Forest) -> None:
    """Readies the expanded roots for their searches."""
    for index in range(len(forest.trees)):
        root = forest.nodes[index]
        move_edges(forest, index, root.end_move - root.next_move)
        while root.next_move < root.end_move:
            open_edge(forest, index)
        root.closed_mass = 0
        tree, edges, total = forest.trees[index], edges_of(forest, index), 0.0
        tree.n_candidates = min(tree.n_candidates, len(edges))
        if tree.is_gumbel:
            for edge in edges:
                edge.noise = math.log(edge.prior) - tree.root_noise * math.log(-math.log(uniform(tree)))
        elif tree.root_noise:  # Dirichlet's shares are made from logarithms, since the numbers can be tiny.
            top = -math.inf
            for edge in edges:
                edge.noise = log_gamma_variate(tree, tree.noise_alpha)
                top = max(top, edge.noise)
            for edge in edges:
                total += math.exp(edge.noise - top)
            for edge in edges:
                share = max(math.exp(edge.noise - top) / total, LEAST_PRIOR)
                edge.prior = (1 - tree.root_noise) * edge.prior + tree.root_noise * share


@compiled
def conclude(
    forest: Forest,
    actions: np.ndarray,
    values: np.ndarray,
    qualities: np.ndarray,
    histograms: np.ndarray,
    legal: np.ndarray,
) -> None:
    """Fills in each search's move, and what it records. The arrays come filled with zeros."""
    for index in range(len(forest.trees)):
        tree, root, edges = forest.trees[index], forest.nodes[index], edges_of(forest, index)
        if root.is_exact:
            keep_best(forest, index)
        if tree.is_gumbel:
            move = best_candidate(forest, index, tree.n_simulations)
            total, untried = improve_policy(forest, tree, index)
            for edge in edges:
                edge.score /= total
        else:
            move, untried = most_visited(forest, index)
        if tree.epsilon and uniform(tree) < tree.epsilon:
            move = root.first_edge + int(uniform(tree) * len(edges))
        actions[index], value = forest.edges[move].action, 0.0
        for edge in edges:
            quality = edge.quality if edge.visits else untried
            qualities[index, edge.action], histograms[index, edge.action] = quality, edge.score
            legal[index, edge.action] = True
            value += edge.score * quality
        values[index, 0] = value
        for turn in range(1, values.shape[1]):
            values[index, turn] = _value_for(forest, index, (root.player + turn) % values.shape[1])


@inner
def _value_for(forest: Forest, index: int, player: int) -> float:
    """Returns what a root is worth to another player, if moves are chosen by their scores."""
    value = 0.0
    for edge in edges_of(forest, index):
        child = edge.child
        if child < 0:
            value += edge.score * forest.totals[index, player] / forest.nodes[index].visits
        while child >= 0:
            value += edge.score * return_through(forest, forest.trees[index], child, player) / edge.visits
            child = forest.nodes[child].sibling
    return value
