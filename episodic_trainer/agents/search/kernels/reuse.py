"""Carrying a subtree over from one move's search to the next."""

import numpy as np

from episodic_trainer.agents.search.kernels.records import Forest, edges_of, new_node
from episodic_trainer.support.compiled import compiled


@compiled
def child_of(forest: Forest, index: int, action: int) -> int:
    """Returns the node to which an action surely leads, if the episode goes on there; or else -1."""
    for edge in edges_of(forest, index):
        if edge.action == action and edge.child >= 0 and not edge.is_random:
            return edge.child if forest.nodes[edge.child].steps_left > 0 else -1
    return -1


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
                copy = new_node(forest, index, node.end_edge)
                forest.nodes[copy].sibling, edge.child = edge.child, copy
                queue[end], end, child = child, end + 1, old.nodes[child].sibling
            node.end_edge += 1
        forest.used[1] = node.end_move
    return end
