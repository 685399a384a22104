"""The arrays that hold the trees, and adding nodes and edges to them."""

from typing import NamedTuple

import numpy as np

from episodic_trainer.support.compiled import inlined, inner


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

LEAST_PRIOR = 1e-30
"""A softmax can round to 0, which has no logarithm."""

TREES, NODES, EDGES, STATES, ACTIONS, SEEDS = range(6)
"""The rows of `walks`, in which each column is a simulation that waits for a step."""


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


@inlined
def edges_of(forest: Forest, index: int) -> np.ndarray:
    return forest.edges[forest.nodes[index].first_edge : forest.nodes[index].end_edge]


@inner
def new_node(forest: Forest, parent: int, edge: int) -> int:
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
def open_edge(forest: Forest, index: int) -> None:
    node = forest.nodes[index]
    edge, move = forest.edges[node.end_edge], forest.moves[node.next_move]
    edge.action, edge.prior, edge.child = move.action, move.prior / node.mass, -1
    edge.quality = edge.visits = edge.trials = 0
    edge.is_random = edge.is_exact = edge.is_lost = edge.is_waiting = False
    node.end_edge, node.next_move = node.end_edge + 1, node.next_move + 1


@inner
def move_edges(forest: Forest, index: int, room: int) -> None:
    """Moves a node's edges to the end of the pool, with room for more. The pool thus stays dense."""
    node, end = forest.nodes[index], forest.used[2]
    for place in range(node.first_edge, node.end_edge):
        forest.edges[end] = forest.edges[place]
        child = forest.edges[place].child
        while child >= 0:
            forest.nodes[child].edge, child = end, forest.nodes[child].sibling
        end += 1
    node.first_edge, node.end_edge, forest.used[2] = forest.used[2], end, end + room
