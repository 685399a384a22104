"""The tree search itself, compiled. Importing this module imports Numba.

Many trees grow side by side in one `Forest`. Each round, `descend` finds the steps that their simulations
need, `attach` adds the outcomes as nodes, and `expand` gives the new nodes their estimates and backs those
up. No tree reads another, and each has its own random numbers, so its result is the same in any company.
These functions share a file because Numba would not notice a change in another.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.support.compiled import compiled, inlined, inner


def _record(**fields: str) -> np.dtype:
    return np.dtype([(name, kind) for kind, names in fields.items() for name in names.split()], align=True)


TREE = _record(
    f8='discount exploration value_scale value_width root_noise noise_alpha temperature epsilon '
    'quick_share winning_reward low high',
    u8='luck',
    i8='first_action',
    i4='n_actions n_candidates n_simulations n_quick n_started n_waiting',
    b1='is_gumbel is_quick has_values',
)
"""A search's settings and progress. Tree i's root is node i.

`value_width` is 0 unless a range is given. `low` and `high` are the extremes of Q until it `has_values`,
which is once any estimate is not 0.
"""

NODE = _record(
    f8='mass closed_mass',
    i8='key winners',
    i4='state parent edge sibling next_move end_move first_edge end_edge player visits n_draws steps_left',
    b1='is_terminal is_exact',
)
"""A state. Its legal moves have priors that sum to `mass`, and are opened one by one into edges.

Untried moves differ in nothing but their priors, so below a root only the likeliest of them is open, and
choosing costs no more among 300 moves than among 3. The others lie from `next_move` up to `end_move`.

`edge` leads to it. The outcomes of a random step are a list of siblings, each of which came up `n_draws`
times and is told from the others by `key`. `steps_left` is 0 where the episode ends or is cut off.
Where the value `is_exact`, `winners` has a bit for each player.
"""

MOVE = _record(f4='prior', i4='action')

EDGE = _record(
    f8='prior quality score noise',
    i4='action child visits trials',
    b1='is_random is_exact is_lost is_waiting',
)
"""An action. `quality` is the mover's mean return. At a root, `trials` counts this search's visits as they
begin, it `is_waiting` until they end, and `noise` is Gumbel's plus the log prior. `score` is scratch."""

TREES, NODES, EDGES, STATES, ACTIONS, SEEDS = range(6)
"""The rows of `walks`, in which each column is a simulation that waits for a step."""

_VISIT_OFFSET = 50  # The Gumbel paper's c_visit.
_EXPLORATION_BASE = 19652  # AlphaZero's c_base.
_LEAST_PRIOR = 1e-30  # A softmax can round to 0, which has no logarithm.
_LEAST_SPREAD = 1e-8
_MIXERS = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))


class Forest(NamedTuple):
    """Trees, in pools. Numbers of shape `[..., P]` have an element for each player.

    Attributes:
        used: How many nodes, moves and edges are in use.
        rewards: `[nodes, P]`: those of the step into each node.
        values: `[nodes, P]`: the network's estimates.
        totals: `[nodes, P]`: the sum of the returns from each node, over its visits.
        carried: `[P]`: the return that is being backed up.
    """

    trees: np.ndarray
    nodes: np.ndarray
    moves: np.ndarray
    edges: np.ndarray
    used: np.ndarray
    rewards: np.ndarray
    values: np.ndarray
    totals: np.ndarray
    carried: np.ndarray


@compiled
def plant(
    forest: Forest, seeds: np.ndarray, players: np.ndarray, keys: np.ndarray, limits: np.ndarray
) -> None:
    """Gives each tree its root, which is then to be expanded."""
    for index in range(len(forest.trees)):
        tree = forest.trees[index]
        tree.luck, tree.low, tree.high = seeds[index], math.inf, -math.inf
        tree.luck = _random_bits(tree)
        if tree.quick_share and _uniform(tree) < tree.quick_share:
            tree.is_quick, tree.n_simulations = True, tree.n_quick
        root = forest.nodes[_new_node(forest, -1, -1)]
        root.player, root.steps_left = players[index], limits[index]
        root.key = keys[index] if len(keys) else 0


@compiled
def add_noise(forest: Forest) -> None:
    """Readies the expanded roots for their searches."""
    for index in range(len(forest.trees)):
        root = forest.nodes[index]
        _move_edges(forest, index, root.end_move - root.next_move)
        while root.next_move < root.end_move:
            _open_edge(forest, index)
        root.closed_mass = 0
        tree, edges, total = forest.trees[index], _edges(forest, index), 0.0
        tree.n_candidates = min(tree.n_candidates, len(edges))
        if tree.is_gumbel:
            for edge in edges:
                edge.noise = math.log(edge.prior) - tree.root_noise * math.log(-math.log(_uniform(tree)))
        elif tree.root_noise:  # Dirichlet's shares are made from logarithms, since the numbers can be tiny.
            top = -math.inf
            for edge in edges:
                edge.noise = _log_gamma_variate(tree, tree.noise_alpha)
                top = max(top, edge.noise)
            for edge in edges:
                total += math.exp(edge.noise - top)
            for edge in edges:
                edge.prior += tree.root_noise * (math.exp(edge.noise - top) / total - edge.prior)


@compiled
def descend(forest: Forest, walks: np.ndarray, n_walks: int) -> int:
    """Starts simulations in every tree that can, after the first `n_walks`. Returns how many now wait."""
    for index in range(len(forest.trees)):
        tree = forest.trees[index]
        while tree.n_started < tree.n_simulations and not forest.nodes[index].is_exact:
            if tree.is_gumbel:
                edge = _next_candidate(forest, index)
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
        child = _new_node(forest, parent, walks[EDGES, row])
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
                move.action, move.prior = action, prior + _LEAST_PRIOR
                end, total = end + 1, total + move.prior
        is_finite = _spread(values[entry], node.player, node.player, forest.values[index])
        if not is_finite or (node.steps_left > 0 and not total):
            return leaf
        forest.used[1], node.end_move, node.mass = end, end, total
        tree.has_values |= values[entry, 0] != 0
        _back_up(forest, tree, index)
    return -1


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
        tree, root, edges = forest.trees[index], forest.nodes[index], _edges(forest, index)
        if root.is_exact:
            _keep_best(forest, index)
        if tree.is_gumbel:
            move = _best_candidate(forest, index, tree.n_simulations)
            total, untried = _improve_policy(forest, tree, index)
            for edge in edges:
                edge.score /= total
        else:
            move, untried = _most_visited(forest, index)
        if tree.epsilon and _uniform(tree) < tree.epsilon:
            move = root.first_edge + int(_uniform(tree) * len(edges))
        actions[index], value = forest.edges[move].action, 0.0
        for edge in edges:
            quality = edge.quality if edge.visits else untried
            qualities[index, edge.action], histograms[index, edge.action] = quality, edge.score
            legal[index, edge.action] = True
            value += edge.score * quality
        values[index, 0] = value
        for turn in range(1, values.shape[1]):
            values[index, turn] = _value_for(forest, index, (root.player + turn) % values.shape[1])


@compiled
def find_again(forest: Forest, root: int, action: int, key: int, queue: np.ndarray) -> int:
    """Returns the one node with this key that can follow a root's action and other players' moves, or -1."""
    found, done, end = -1, 0, 0
    for edge in _edges(forest, root):
        if edge.action == action and edge.child >= 0 and not edge.is_random:
            queue[0], end = edge.child, 1
    while done < end:
        index, done = queue[done], done + 1
        node = forest.nodes[index]
        if node.key == key and node.steps_left > 0:
            if found >= 0:
                return -1
            found = index
        elif node.player != forest.nodes[root].player:
            for edge in _edges(forest, index):
                if edge.child >= 0 and not edge.is_random:
                    queue[end], end = edge.child, end + 1
    return found


@compiled
def graft(forest: Forest, root: int, old: Forest, queue: np.ndarray) -> int:
    """Copies the subtree of `old` at the node `queue[0]` onto a root. `queue` lists the nodes, in order."""
    shift, done, end = forest.used[0] - 1, 0, 1
    while done < end:
        source, index = queue[done], shift + done if done else root
        node, before, done = forest.nodes[index], old.nodes[source], done + 1
        node.key, node.player, node.steps_left = before.key, before.player, before.steps_left
        node.visits, node.n_draws, node.winners = before.visits, before.n_draws, before.winners
        node.is_terminal, node.is_exact = before.is_terminal, before.is_exact
        for player in range(len(forest.carried)):
            forest.rewards[index, player] = old.rewards[source, player] if index != root else 0
            forest.values[index, player] = old.values[source, player]
            forest.totals[index, player] = old.totals[source, player]
        node.mass, node.closed_mass = before.mass, before.closed_mass
        node.next_move = node.end_move = forest.used[1]
        for place in range(before.next_move, before.end_move):
            forest.moves[node.end_move] = old.moves[place]
            node.end_move += 1
        node.first_edge = node.end_edge = forest.used[2]
        forest.used[2] += 2 * (before.end_edge - before.first_edge)
        for place in range(before.first_edge, before.end_edge):
            forest.edges[node.end_edge] = old.edges[place]
            edge, child = forest.edges[node.end_edge], old.edges[place].child
            edge.child, edge.trials = -1, 0
            while child >= 0:
                copy = _new_node(forest, index, node.end_edge)
                forest.nodes[copy].sibling, edge.child = edge.child, copy
                queue[end], end, child = child, end + 1, old.nodes[child].sibling
            node.end_edge += 1
        forest.used[1] = node.end_move
    return end


# Walking down, and backing up.


@inlined
def _edges(forest: Forest, index: int) -> np.ndarray:
    return forest.edges[forest.nodes[index].first_edge : forest.nodes[index].end_edge]


@inner
def _new_node(forest: Forest, parent: int, edge: int) -> int:
    index = forest.used[0]
    forest.used[0] += 1
    node = forest.nodes[index]
    node.parent, node.edge, node.sibling, node.n_draws, node.state = parent, edge, -1, 1, 0
    node.key = node.winners = node.player = node.visits = node.steps_left = 0
    node.first_edge = node.end_edge = node.next_move = node.end_move = 0
    node.is_terminal = node.is_exact = False
    for player in range(len(forest.carried)):
        forest.rewards[index, player] = forest.values[index, player] = forest.totals[index, player] = 0
    return index


@inner
def _move_edges(forest: Forest, index: int, room: int) -> None:
    """Moves a node's edges to the end of the pool, with room for more. The pool thus stays dense."""
    node, end = forest.nodes[index], forest.used[2]
    for place in range(node.first_edge, node.end_edge):
        forest.edges[end] = forest.edges[place]
        child = forest.edges[place].child
        while child >= 0:
            forest.nodes[child].edge, child = end, forest.nodes[child].sibling
        end += 1
    node.first_edge, node.end_edge, forest.used[2] = forest.used[2], end, end + room


@inner
def _open_edge(forest: Forest, index: int) -> None:
    node = forest.nodes[index]
    edge, move = forest.edges[node.end_edge], forest.moves[node.next_move]
    edge.action, edge.prior, edge.child = move.action, move.prior / node.mass, -1
    edge.quality = edge.visits = edge.trials = 0
    edge.is_random = edge.is_exact = edge.is_lost = edge.is_waiting = False
    node.end_edge, node.next_move = node.end_edge + 1, node.next_move + 1


@inner
def _open_likeliest(forest: Forest, tree: Any, index: int) -> None:
    """Among equal priors, Gumbel search takes the first action, and PUCT any."""
    node, n_ties, closed = forest.nodes[index], 1, 0.0
    best, n_open = forest.moves[node.next_move], node.end_edge - node.first_edge
    for move in forest.moves[node.next_move + 1 : node.end_move]:
        is_better = move.prior > best.prior
        if move.prior == best.prior:
            n_ties += 1
            is_better = move.action < best.action if tree.is_gumbel else _uniform(tree) * n_ties < 1
        elif is_better:
            n_ties = 1
        if is_better:
            best.prior, best.action, move.prior, move.action = (
                move.prior,
                move.action,
                best.prior,
                best.action,
            )
        closed += move.prior
    node.closed_mass = closed / node.mass
    if n_open != 1 and not n_open & (n_open - 1):  # Its room doubles: for 2 edges, for 4, and so on.
        _move_edges(forest, index, max(2, n_open))
    _open_edge(forest, index)


@inner
def _spread(given: np.ndarray, mover: int, first: int, by_player: np.ndarray) -> bool:
    """Takes the mover's number in a game of zero sum, or everyone's from `first` on. Says if it is finite."""
    total = 0.0
    for turn in range(len(by_player)):
        if len(given) < len(by_player):
            by_player[turn] = given[0] if turn == mover else -given[0]
        else:
            by_player[first + turn - len(by_player)] = given[turn]  # A negative index counts from the end.
        total += given[min(turn, len(given) - 1)]
    return math.isfinite(total)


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
            walks[SEEDS, n_walks] = _random_bits(tree) >> np.uint64(1)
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
def _known_outcome(forest: Forest, tree: Any, edge: Any) -> int:
    """Where outcomes seldom repeat, most visits must go to known ones, or the tree would never deepen."""
    n_distinct, n_draws, child = 0, 0, edge.child
    while child >= 0:
        n_distinct, n_draws = n_distinct + 1, n_draws + forest.nodes[child].n_draws
        child = forest.nodes[child].sibling
    if n_distinct**2 <= 4 * edge.visits:
        return -1
    draw, child = int(_uniform(tree) * n_draws), edge.child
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
            edge.is_exact, edge.is_lost = True, node.winners != 0 and not _wins(forest, parent, edge)
            _prove(forest, tree, node.parent)
        index, node = node.parent, parent


# Proofs.


@inner
def _wins(forest: Forest, node: Any, edge: Any) -> bool:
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
        rank = _wins(forest, node, edge), not edge.is_lost, edge.quality
        if edge.is_exact and rank > best_rank:
            best, best_rank = place, rank
    return best if is_complete or best_rank[0] else -1


@inner
def _prove(forest: Forest, tree: Any, index: int) -> None:
    """If a node's value is now known, has all its visits count as that, here and in what is carried up."""
    node, move = forest.nodes[index], _proven_move(forest, index)
    if move < 0:
        return
    child = forest.edges[move].child
    node.is_exact, node.winners = True, forest.nodes[child].winners
    for player in range(len(forest.carried)):
        total = node.visits * _return_through(forest, tree, child, player) / forest.nodes[child].visits
        forest.carried[player] += total - forest.totals[index, player]
        forest.totals[index, player] = total


@inner
def _keep_best(forest: Forest, index: int) -> None:
    """At a proven root, counts every edge as lost but those as good as the best."""
    root, best = forest.nodes[index], forest.edges[_proven_move(forest, index)]
    wins, is_lost, least = _wins(forest, root, best), best.is_lost, best.quality - 1e-9 * abs(best.quality)
    for edge in _edges(forest, index):
        is_alike = edge.is_exact and edge.is_lost == is_lost and _wins(forest, root, edge) == wins
        edge.is_lost = not (is_alike and edge.quality >= least - 1e-12)


@inner
def _return_through(forest: Forest, tree: Any, index: int, player: int) -> float:
    """Returns the sum of a player's returns from the step into a node on."""
    rewards = forest.nodes[index].visits * forest.rewards[index, player]
    return rewards + tree.discount * forest.totals[index, player]


@inner
def _value_for(forest: Forest, index: int, player: int) -> float:
    """Returns what a root is worth to another player, if moves are chosen by their scores."""
    value = 0.0
    for edge in _edges(forest, index):
        child = edge.child
        if child < 0:
            value += edge.score * forest.totals[index, player] / forest.nodes[index].visits
        while child >= 0:
            value += edge.score * _return_through(forest, forest.trees[index], child, player) / edge.visits
            child = forest.nodes[child].sibling
    return value


# The two rules for choosing. Neither takes an edge that is lost.


@inner
def _select(forest: Forest, tree: Any, index: int) -> int:
    node, best, best_score = forest.nodes[index], -1, -math.inf
    is_new = node.end_edge == node.first_edge
    if node.next_move < node.end_move and (is_new or forest.edges[node.end_edge - 1].visits):
        _open_likeliest(forest, tree, index)
    if is_new:
        return node.first_edge
    if not tree.is_gumbel:
        return _select_by_puct(forest, tree, index)
    per_visit = _improve_policy(forest, tree, index)[0] / node.visits
    for place in range(node.first_edge, node.end_edge):  # The one that is furthest below its share.
        edge = forest.edges[place]
        score = edge.score - edge.visits * per_visit
        if not edge.is_lost and (score > best_score or best < 0):
            best, best_score = place, score
    return best


@inner
def _puct_scale(forest: Forest, tree: Any, index: int) -> tuple[float, float]:
    """Returns the factor that scales a node's Q, and the Q of its untried edges."""
    node, low, high = forest.nodes[index], math.inf, -math.inf
    value = forest.totals[index, node.player] / node.visits
    if tree.value_width:
        return 1 / tree.value_width, value
    for edge in _edges(forest, index):
        if edge.visits:
            low, high = min(low, edge.quality), max(high, edge.quality)
    if tree.has_values:
        return 1 / max(max(high, value) - min(low, value), _LEAST_SPREAD), min(low, value)
    # Without values, a line that earns rewards looks better just for being longer. Scaled by the node, that
    # lead would keep the search on its first line.
    return 1 / (tree.high - tree.low) if tree.high > tree.low else 1.0, high


@inner
def _select_by_puct(forest: Forest, tree: Any, index: int) -> int:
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
            if n_ties == 1 or _uniform(tree) * n_ties < 1:
                best, best_score = place, score
    return best


@inner
def _most_visited(forest: Forest, index: int) -> tuple[int, float]:
    """Scores a root's edges with their shares of the visits. Returns PUCT's move, and the mean quality."""
    tree, root, edges = forest.trees[index], forest.nodes[index], _edges(forest, index)
    total = top = value = 0.0
    for edge in edges:  # The priors count only if every edge that was tried is lost.
        edge.score = 0 if edge.is_lost else edge.visits or edge.prior * 1e-100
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
        if weight and _uniform(tree) * mass <= weight:
            move = place
        edge.score /= total
        value += edge.score * quality
    return move, value


@inner
def _sigma(forest: Forest, tree: Any, index: int) -> tuple[float, float]:
    """Returns the factor that turns a node's Q into logits, and the Q that completes its untried edges."""
    node, edges = forest.nodes[index], _edges(forest, index)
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
def _improve_policy(forest: Forest, tree: Any, index: int) -> tuple[float, float]:
    """Scores a node's edges in proportion to `prior · exp(σ(Q))`. Returns the sum, and the untried Q."""
    edges, (factor, untried) = _edges(forest, index), _sigma(forest, tree, index)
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
def _best_candidate(forest: Forest, index: int, trials: int) -> int:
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
def _next_candidate(forest: Forest, index: int) -> int:
    """Returns the edge whose turn it is in sequential halving, or -1 if that depends on a waiting walk.

    Candidates have separate subtrees. So wherever it is already sure which of them will be tried, they
    are tried at once, with the same result and half as many calls of the network.
    """
    tree = forest.trees[index]
    trials, n_turns = _halving(tree.n_candidates, tree.n_simulations, tree.n_started)
    if not tree.n_waiting:
        return _best_candidate(forest, index, trials)
    n_due = 0
    for edge in _edges(forest, index):
        n_due += edge.trials == trials and not edge.is_lost
    if not n_due or (trials and n_due > n_turns):
        return -1
    best = _best_candidate(forest, index, trials)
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


# Random numbers. NumPy's generators would cost more to hand over than a whole search.


@inner
def _random_bits(tree: Any) -> np.uint64:
    """SplitMix64."""
    tree.luck += _MIXERS[0]
    bits = (tree.luck ^ (tree.luck >> np.uint64(30))) * _MIXERS[1]
    bits = (bits ^ (bits >> np.uint64(27))) * _MIXERS[2]
    return bits ^ (bits >> np.uint64(31))


@inner
def _uniform(tree: Any) -> float:
    """Returns a number between 0 and 1, and never either of them."""
    return ((_random_bits(tree) >> np.uint64(12)) + 0.5) / 2.0**52


@inner
def _log_gamma_variate(tree: Any, shape: float) -> float:
    """Draws one for `shape + 1` by Marsaglia and Tsang's method, and scales it down."""
    mode = shape + 2 / 3
    while True:
        normal = math.sqrt(-2 * math.log(_uniform(tree))) * math.cos(2 * math.pi * _uniform(tree))
        cube = (1 + normal / math.sqrt(9 * mode)) ** 3
        if cube > 0 and math.log(_uniform(tree)) < normal**2 / 2 + mode * (1 - cube + math.log(cube)):
            return math.log(mode * cube) + math.log(_uniform(tree)) / shape
