"""A finished search as a record of arrays, and pictures of it."""

import dataclasses
import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.errors import check_count
from episodic_trainer.core.protocols import Decision
from episodic_trainer.core.pytree import PyTree

_COLUMN, _ROW, _BOX = 230, 26, 190  # Pixels.
_COLOURS = ('#0072b2', '#d55e00', '#009e73', '#cc79a7')


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SearchTree:
    """The N nodes of a search, from `search_tree`. Node 0 is the root, and parents come before children.

    `print` shows its most visited lines of play, and a notebook draws them. Each outcome of a random step has
    a node of its own.

    Attributes:
        action: The action that the search chose.
        agent_info: What the agent would record with that action.
        parents: `[N]`: the index of each node's parent; -1 at the root.
        actions: `[N]`: the action that leads to each node; -1 at the root.
        priors: `[N]`: the prior probability of that action.
        visits: `[N]`: the simulations that reached each node. The root counts its own evaluation too.
        rewards: `[N]`: what the action earned for the player who took it.
        qualities: `[N]`: that player's mean return from the action on; at the root, the recorded 'value'.
        values: `[N]`: the network's estimate, for the player to move there; 0 if it is terminal.
        players: `[N]`: who is to move there, counting from 0; -1 if it is terminal.
        terminated: `[N]` booleans: whether the node's state is terminal.
        proven: `[N]` booleans: whether the quality is exact. It needs the agent's `winning_reward`.
    """

    action: int
    agent_info: dict[str, PyTree]
    parents: np.ndarray
    actions: np.ndarray
    priors: np.ndarray
    visits: np.ndarray
    rewards: np.ndarray
    qualities: np.ndarray
    values: np.ndarray
    players: np.ndarray
    terminated: np.ndarray
    proven: np.ndarray

    def text(self, max_nodes: int = 24, names: Sequence[str] | Mapping[int, str] | None = None) -> str:
        """Returns the most visited nodes as indented lines.

        Args:
            max_nodes: The most nodes to show, the root included.
            names: A list or a dict that gives each action's name; `None` shows the actions' numbers.
        """
        lines = []
        for node, lasts in self._shown(max_nodes):
            stems = ['   ' if is_last else '│  ' for is_last in lasts[:-1]]
            twig = '' if not lasts else '└─ ' if lasts[-1] else '├─ '
            lines.append(f'{"".join(stems)}{twig}{self._label(node, names)}, prior {self.priors[node]:.2f}')
        return '\n'.join([lines[0].rpartition(',')[0], *lines[1:]])

    def svg(self, max_nodes: int = 40, names: Sequence[str] | Mapping[int, str] | None = None) -> str:
        """Returns the most visited nodes as an SVG picture.

        A line's width shows its visits, and its colour shows whose move it is.

        Args:
            max_nodes: The most nodes to show, the root included.
            names: A list or a dict that gives each action's name; `None` shows the actions' numbers.
        """
        places: dict[int, tuple[int, int]] = {}
        lines, boxes, row, previous = [], [], 0, -1
        for node, lasts in self._shown(max_nodes):
            parent = self.parents[node]
            row, previous = row + (parent != previous), node  # A first child stands level with its parent.
            x, y = places[node] = 4 + _COLUMN * len(lasts), _ROW // 2 + 2 + _ROW * row
            colour = _COLOURS[self.players[max(parent, 0)] % len(_COLOURS)]
            if node:
                left, top = places[parent][0] + _BOX, places[parent][1]
                middle, width = (left + x) // 2, 1 + 9 * self.visits[node] / self.visits[0]
                path = f'M{left} {top}C{middle} {top} {middle} {y} {x} {y}'
                lines.append(f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width:.1f}"/>')
            label = html.escape(self._label(node, names))
            boxes.append(
                f'<svg x="{x}" y="{y - 11}" width="{_BOX}" height="22"><title>{label}</title>'
                f'<rect x="1" y="1" width="{_BOX - 2}" height="20" rx="4" fill="white" stroke="{colour}"/>'
                f'<text x="6" y="15">{label}</text></svg>'
            )
        width, height = max(x for x, _ in places.values()) + _BOX + 4, _ROW * (row + 1) + 4
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-size="11" '
            f'font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>'
            f'{"".join(lines + boxes)}</svg>'
        )

    def __repr__(self) -> str:
        return self.text()

    def _repr_svg_(self) -> str:
        return self.svg()

    def _label(self, node: int, names: Sequence[str] | Mapping[int, str] | None) -> str:
        action = int(self.actions[node]) if node else self.action
        name = f'{"" if node else "plays "}{action if names is None else names[action]}'
        ending = ' (end)' if self.terminated[node] else ' (proven)' if self.proven[node] else ''
        return f'{name}: {self.visits[node] - (not node)}×, Q {self.qualities[node] + 0.0:+.3g}{ending}'

    def _shown(self, max_nodes: int) -> Iterator[tuple[int, list[bool]]]:
        """Yields nodes depth first, each with whether it and its ancestors are the last of their siblings."""
        children: dict[int, list[int]] = {}
        for node in np.argsort(-self.visits, kind='stable')[1 : check_count('max_nodes', max_nodes)].tolist():
            children.setdefault(self.parents[node], []).append(node)
        stack: list[tuple[int, list[bool]]] = [(0, [])]
        while stack:
            node, lasts = stack.pop()
            yield node, lasts
            own = children.get(node, [])
            stack += [(child, [*lasts, child == own[-1]]) for child in reversed(own)]


def tree_of(search: Any, decision: Decision) -> SearchTree:
    """Returns the record of a finished `Search` of one tree."""
    forest = search.forest
    nodes = forest.nodes[: forest.used[0]]
    indices, edges = np.arange(len(nodes)), forest.edges[nodes['edge'].clip(0)]
    is_root, movers = indices == 0, nodes['player'][nodes['parent'].clip(0)]
    rewards = forest.rewards[indices, movers]
    qualities = rewards + search.settings['discount'] * forest.totals[indices, movers] / nodes['visits']
    return SearchTree(
        *decision,
        parents=nodes['parent'].copy(),
        actions=np.where(is_root, -1, edges['action'] + search.game.first_action),
        priors=np.where(is_root, 1, edges['prior']),
        visits=nodes['visits'].copy(),
        rewards=rewards,
        qualities=np.where(is_root, np.ravel(decision[1]['value'])[0], qualities),
        values=forest.values[indices, nodes['player']],
        players=np.where(nodes['is_terminal'], -1, nodes['player']),
        terminated=nodes['is_terminal'].copy(),
        proven=nodes['is_exact'].copy(),
    )
