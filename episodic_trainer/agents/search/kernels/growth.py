"""The three steps of a round: walking down, attaching outcomes, and backing up estimates."""

import math
from typing import Any

import numpy as np

from episodic_trainer.agents.search.kernels.gumbel_rule import next_candidate, select_by_gumbel
from episodic_trainer.agents.search.kernels.luck import random_bits, uniform
from episodic_trainer.agents.search.kernels.proofs import is_won, prove
from episodic_trainer.agents.search.kernels.puct_rule import select_by_puct
from episodic_trainer.agents.search.kernels.records import (
    ACTIONS,
    EDGES,
    LEAST_PRIOR,
    NODES,
    SEEDS,
    STATES,
    TREES,
    Forest,
    move_edges,
    new_node,
    open_edge,
)
from episodic_trainer.support.compiled import compiled, inner


@compiled
def descend(forest: Forest, walks: np.ndarray, n_walks: int) -> int:
    """Starts simulations in every tree that can, after the first `n_walks`. Returns how many now wait."""
    for index in range(len(forest.trees)):
        tree = forest.trees[index]
        while tree.n_started < tree.n_simulations and not forest.nodes[index].is_exact:
            if tree.is_gumbel:
                edge = next_candidate(forest, index)
            else:
                edge = -1 if tree.n_waiting else _select(forest, tree, index)
            if edge < 0:
                break
            tree.n_started, tree.n_waiting = tree.n_started + 1, tree.n_waiting + 1
            forest.edges[edge].trials += 1
            forest.edges[edge].is_waiting = True
            n_walks = _walk(forest, index, index, edge, walks, n_walks)
    return n_walks


@compiled
def attach(
    forest: Forest,
    walks: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    random: np.ndarray,
    players: np.ndarray,
    keys: np.ndarray,
    leaves: np.ndarray,
) -> tuple[int, int]:
    """Adds the outcome of each walk's step. The last four arrays of outcomes may be empty.

    Returns how many new nodes need estimates, and how many walks met a known outcome and wait again further
    down. `leaves[:3]` get the former's walks, trees and nodes. A first number -1 - i refuses outcome i.
    """
    n_leaves = n_walks = 0
    for row in range(len(rewards)):
        index, parent = walks[TREES, row], walks[NODES, row]
        tree, edge = forest.trees[index], forest.edges[walks[EDGES, row]]
        child = new_node(forest, parent, walks[EDGES, row])
        node = forest.nodes[child]
        node.is_terminal, node.sibling = terminated[row], edge.child
        if not node.is_terminal:
            node.player = players[row] if len(players) else 0
            node.key = keys[row] if len(keys) else 0
            if not (len(truncated) and truncated[row]):
                node.steps_left = forest.nodes[parent].steps_left - 1
        is_finite = _spread(rewards[row], forest.nodes[parent].player, 0, forest.rewards[child])
        if not is_finite or not 0 <= node.player < len(forest.carried):
            return -1 - row, 0
        if len(random) and random[row]:
            edge.is_random = True
        twin = _twin(forest, child)
        if twin >= 0:
            forest.used[0] -= 1
            forest.nodes[twin].n_draws += 1
            following = _enter(forest, tree, twin)
            if following >= 0:
                n_walks = _walk(forest, index, twin, following, walks, n_walks)
            continue
        edge.child = child
        if node.is_terminal:
            node.is_exact = not math.isnan(tree.winning_reward)
            for player in range(len(forest.carried)):
                node.winners |= (forest.rewards[child, player] >= tree.winning_reward) << player
            _back_up(forest, tree, child)
        else:
            leaves[0, n_leaves], leaves[1, n_leaves], leaves[2, n_leaves] = row, index, child
            n_leaves += 1
    return n_leaves, n_walks


@compiled
def expand(
    forest: Forest,
    leaves: np.ndarray,
    first_state: int,
    legal: np.ndarray,
    policy: np.ndarray,
    values: np.ndarray,
    entries: np.ndarray,
) -> int:
    """Gives new nodes their moves and values, and backs those up.

    `legal` has a row for each walk, or none. `entries` are the leaves' rows of `values` and `policy`, which
    may have no columns. Returns -1, or the leaf that it refuses: for a number that is not finite, a negative
    prior, or no move.
    """
    for leaf, entry in enumerate(entries):
        row, tree, index = leaves[0, leaf], forest.trees[leaves[1, leaf]], leaves[2, leaf]
        node, total, end = forest.nodes[index], 0.0, forest.used[1]
        node.state, node.next_move = first_state + leaf, end
        for action in range(tree.n_actions):
            prior = policy[entry, action] if policy.shape[1] else 1.0
            if not 0 <= prior < math.inf:
                return leaf
            if node.steps_left > 0 and (not len(legal) or legal[row, action]):
                move = forest.moves[end]
                move.action, move.prior = action, prior + LEAST_PRIOR
                end, total = end + 1, total + move.prior
        is_finite = _spread(values[entry], node.player, node.player, forest.values[index])
        if not is_finite or (node.steps_left > 0 and not total):
            return leaf
        forest.used[1], node.end_move, node.mass = end, end, total
        tree.has_values |= values[entry, 0] != 0
        _back_up(forest, tree, index)
    return -1


@inner
def _walk(forest: Forest, index: int, node: int, edge: int, walks: np.ndarray, n_walks: int) -> int:
    """Follows an edge and goes on down, until it needs a step or has backed up a final state."""
    tree = forest.trees[index]
    while edge >= 0:
        step = forest.edges[edge]
        child = _known_outcome(forest, tree, step) if step.is_random else step.child
        if child < 0:
            walks[TREES, n_walks], walks[NODES, n_walks], walks[EDGES, n_walks] = index, node, edge
            walks[STATES, n_walks] = forest.nodes[node].state
            walks[ACTIONS, n_walks] = tree.first_action + step.action
            walks[SEEDS, n_walks] = random_bits(tree) >> np.uint64(1)
            return n_walks + 1
        node, edge = child, _enter(forest, tree, child)
    return n_walks


@inner
def _enter(forest: Forest, tree: Any, index: int) -> int:
    """Returns the edge by which to leave a known node; or -1, if the simulation ends there."""
    node = forest.nodes[index]
    if node.steps_left > 0 and not node.is_exact:
        return _select(forest, tree, index)
    _back_up(forest, tree, index)
    return -1


@inner
def _select(forest: Forest, tree: Any, index: int) -> int:
    node = forest.nodes[index]
    is_new = node.end_edge == node.first_edge
    if node.next_move < node.end_move and (is_new or forest.edges[node.end_edge - 1].visits):
        _open_likeliest(forest, tree, index)
    if is_new:
        return node.first_edge
    return select_by_gumbel(forest, tree, index) if tree.is_gumbel else select_by_puct(forest, tree, index)


@inner
def _open_likeliest(forest: Forest, tree: Any, index: int) -> None:
    """Among equal priors, Gumbel search takes the first action, and PUCT any."""
    node, n_ties, closed = forest.nodes[index], 1, 0.0
    best, n_open = forest.moves[node.next_move], node.end_edge - node.first_edge
    for move in forest.moves[node.next_move + 1 : node.end_move]:
        is_better = move.prior > best.prior
        if move.prior == best.prior:
            n_ties += 1
            is_better = move.action < best.action if tree.is_gumbel else uniform(tree) * n_ties < 1
        elif is_better:
            n_ties = 1
        if is_better:
            best.prior, move.prior = move.prior, best.prior
            best.action, move.action = move.action, best.action
        closed += move.prior
    node.closed_mass = closed / node.mass
    if n_open != 1 and not n_open & (n_open - 1):  # Its room doubles: for 2 edges, for 4, and so on.
        move_edges(forest, index, max(2, n_open))
    open_edge(forest, index)


@inner
def _known_outcome(forest: Forest, tree: Any, edge: Any) -> int:
    """Where outcomes seldom repeat, most visits must go to known ones, or the tree would never deepen."""
    n_distinct, n_draws, child = 0, 0, edge.child
    while child >= 0:
        n_distinct, n_draws = n_distinct + 1, n_draws + forest.nodes[child].n_draws
        child = forest.nodes[child].sibling
    if n_distinct**2 <= 4 * edge.visits:
        return -1
    draw, child = int(uniform(tree) * n_draws), edge.child
    while draw >= forest.nodes[child].n_draws:
        draw, child = draw - forest.nodes[child].n_draws, forest.nodes[child].sibling
    return child


@inner
def _twin(forest: Forest, index: int) -> int:
    """Returns an earlier outcome of the same step that is no different, or -1."""
    node, other = forest.nodes[index], forest.nodes[index].sibling
    while other >= 0:
        twin = forest.nodes[other]
        is_same = twin.key == node.key and twin.steps_left == node.steps_left
        for player in range(len(forest.carried)):
            is_same &= forest.rewards[other, player] == forest.rewards[index, player]
        if is_same and twin.is_terminal == node.is_terminal:
            break
        other = twin.sibling
    return other


@inner
def _spread(given: np.ndarray, mover: int, first: int, by_player: np.ndarray) -> bool:
    """Takes the mover's number in a game of zero sum, or everyone's from `first` on. Says if it is finite."""
    total = 0.0
    for turn in range(len(by_player)):
        if len(given) < len(by_player):
            by_player[turn] = given[0] if turn == mover else -given[0]
        else:
            by_player[(first + turn) % len(by_player)] = given[turn]
        total += given[min(turn, len(given) - 1)]
    return math.isfinite(total)


@inner
def _back_up(forest: Forest, tree: Any, index: int) -> None:
    """Credits a node's value to it, and to every step above it."""
    carried, node = forest.carried, forest.nodes[index]
    for player in range(len(carried)):
        mean = forest.totals[index, player] / node.visits if node.visits else forest.values[index, player]
        carried[player] = mean
        forest.totals[index, player] += mean
    node.visits += 1
    tree.n_waiting -= node.parent >= 0
    while node.parent >= 0:
        edge, parent = forest.edges[node.edge], forest.nodes[node.parent]
        for player in range(len(carried)):
            carried[player] = forest.rewards[index, player] + tree.discount * carried[player]
            forest.totals[node.parent, player] += carried[player]
        parent.visits += 1
        edge.visits, edge.is_waiting = edge.visits + 1, False
        edge.quality += (carried[parent.player] - edge.quality) / edge.visits
        if not tree.has_values:
            tree.low, tree.high = min(tree.low, edge.quality), max(tree.high, edge.quality)
        if node.is_exact and not edge.is_random:
            edge.is_exact, edge.is_lost = True, node.winners != 0 and not is_won(forest, parent, edge)
            prove(forest, tree, node.parent)
        index, node = node.parent, parent
