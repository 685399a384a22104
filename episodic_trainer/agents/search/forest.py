"""Running many tree searches side by side, round by round. Importing this module imports Numba."""

import functools
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.estimates import Estimates
from episodic_trainer.agents.search.kernels.growth import attach, descend, expand
from episodic_trainer.agents.search.kernels.records import (
    ACTIONS,
    EDGE,
    MOVE,
    NODE,
    SEEDS,
    STATES,
    TREE,
    TREES,
    Forest,
)
from episodic_trainer.agents.search.kernels.reuse import child_of, graft
from episodic_trainer.agents.search.kernels.roots import add_noise, conclude, plant
from episodic_trainer.agents.simulators.steppers import Game, KeyedStepper, Oracle, Stepper, unknown_player
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Request
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.array_steps import Steps

_MOST_PLACES = 2**31 - 1
_MOST_EDGES = 12  # For each node: one to it and one untried, each with room for six as they are copied.
_NO_FLAGS, _NO_NUMBERS, _NO_ROWS = np.empty(0, bool), np.empty(0, np.int64), np.empty((0, 0), bool)


class Subtree(NamedTuple):
    """A node of a finished search, from which a later one may go on."""

    forest: Forest
    states: np.ndarray
    memories: np.ndarray | None
    settings: dict[str, Any]
    node: int

    def after(self, actions: Iterable[int]) -> 'Subtree | None':
        """Returns the subtree that some actions lead to, if the search has been there."""
        node = self.node
        for action in actions:
            if (node := child_of(self.forest, node, int(action) - self.settings['first_action'])) < 0:
                return None
        return None if node == self.node else self._replace(node=node)


class Search:
    """The searches for one move in each of B episodes.

    Args:
        settings: Fields of `records.TREE`.
        game, stepper, oracle: What the episodes share.
        estimates: How to read the network, if there is one.
        root_estimates: The same at the roots.

    Attributes:
        forest: The trees, once `run` has begun.
        states: The stepper's state of each node that is not terminal, at the node's index `state`.
        memories: Likewise, the state that a recurrent network gave there. The roots' come first.
    """

    def __init__(
        self,
        settings: dict[str, Any],
        game: Game,
        stepper: Stepper,
        oracle: Oracle,
        estimates: Estimates | None,
        root_estimates: Estimates | None,
    ) -> None:
        self.settings = settings | {'n_actions': game.n_actions, 'first_action': game.first_action}
        self.game = game
        self._stepper, self._oracle, self._estimates = stepper, oracle, estimates
        self._root_estimates, self.recurrence = root_estimates, estimates and estimates.recurrence
        self._no_estimates = np.zeros((1, 0), np.float32), np.zeros((1, game.n_values), np.float32)

    def run(
        self,
        roots: Steps,
        seeds: np.ndarray,
        limits: np.ndarray,
        kept: Sequence[Subtree | None] | None,
        memories: np.ndarray | None = None,
    ) -> Generator[Request, PyTree, tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Returns `[B]` actions, and the `[B, ...]` entries of `agent_info`.

        Args:
            roots: The present states, with their observations, legal moves and players.
            seeds: `[B]`, of the searches' random numbers.
            limits: `[B]`: the steps until a time limit.
            kept: If subtrees are reused, what each episode's last search knew of its present state.
            memories: For a recurrent network, the rows of the states with which it meets the roots.
        """
        size, stepper, game = len(seeds), cast(KeyedStepper, self._stepper), self.game
        keys = _NO_NUMBERS if kept is None else stepper.keys(roots)
        subtrees = [
            (root, old)
            for root, old in enumerate(kept or ())
            if old and old.settings == self.settings and old.forest.nodes['key'][old.node] == keys[root]
        ]
        self._allocate(roots.states, sum(int(old.forest.nodes['visits'][old.node]) for _, old in subtrees))
        plant(self.forest, seeds, roots.players, keys, limits)  # type: ignore[arg-type]
        n_at_once = min(game.n_actions, self.settings['n_simulations']) if self.settings['is_gumbel'] else 1
        walks, leaves = np.empty((6, size * n_at_once), np.int64), np.empty((3, size * n_at_once), np.int64)
        leaves[:, :size] = np.arange(size)
        steps, n_leaves, n_walks, is_at_roots = roots, size, 0, True
        answer: tuple[Sequence[np.ndarray], np.ndarray]
        while True:
            if n_leaves:
                rows = leaves[0, :n_leaves]
                estimates = self._root_estimates if is_at_roots else self._estimates
                if self.recurrence and memories is not None:
                    steps = steps._replace(observations=self.recurrence.inputs(steps.observations, memories))
                if estimates is None:
                    answer = self._no_estimates, np.zeros(n_leaves, np.int64)
                else:
                    answer = yield from self._oracle.evaluate(estimates, steps, rows)
                self._expand(steps, rows, leaves, *answer)
            if is_at_roots:
                for subtree in subtrees:
                    self._graft(*subtree)
                add_noise(self.forest)
                is_at_roots = False
            if not (n_walks := descend(self.forest, walks, n_walks)):
                return self._conclude(size)
            states = self.states.take(walks[STATES, :n_walks], 0)
            if self.memories is not None:  # Each new node begins with its parent's.
                memories = self.memories.take(walks[STATES, :n_walks], 0)
            steps = yield from stepper.step(
                walks[TREES, :n_walks], states, walks[ACTIONS, :n_walks], walks[SEEDS, :n_walks]
            )
            if kept is not None:
                keys = stepper.keys(steps)
            else:  # Only the outcomes of random steps need telling apart.
                keys = _NO_NUMBERS if steps.random is None else stepper.keys(steps) * steps.random
            n_leaves, n_walks = attach(
                self.forest,
                walks,
                steps.rewards,
                steps.terminated,
                _NO_FLAGS if steps.truncated is None else steps.truncated,
                _NO_FLAGS if steps.random is None else steps.random,
                _NO_NUMBERS if steps.players is None else steps.players,
                keys,
                leaves,
            )
            if n_leaves < 0:
                raise _bad_step(steps, -1 - n_leaves, game)

    def _allocate(self, states: np.ndarray, n_kept: int) -> None:
        size, game = len(states), self.game
        n_nodes = size * (self.settings['n_simulations'] + 1) + n_kept
        if n_nodes * (game.n_actions + _MOST_EDGES) > _MOST_PLACES:
            raise UsageError(
                f'{size:,} searches of {self.settings["n_simulations"]:,} simulations among '
                f'{game.n_actions:,} actions are too many to hold. Lower n_simulations or n_envs.'
            )
        self.states = np.empty((n_nodes, *states.shape[1:]), states.dtype)
        self.memories = np.empty((n_nodes, self.recurrence.size), np.float32) if self.recurrence else None
        rewards, values, totals = np.empty((3, n_nodes, game.n_players))
        self.forest = Forest(
            _tree(*self.settings.items()).repeat(size),
            np.empty(n_nodes, NODE),
            np.empty(n_nodes * min(game.n_actions, 16), MOVE),
            np.empty(n_nodes * _MOST_EDGES + size * game.n_actions, EDGE),
            np.zeros(3, np.int64),
            rewards,
            values,
            totals,
            np.empty(game.n_players),
        )
        self._n_states = 0

    def _reserve(self, n_moves: int) -> None:
        """Makes room for more moves. Room for every action of every node could be far too much."""
        used = self.forest.used.item(1)
        if used + n_moves > len(self.forest.moves):
            moves = np.empty(2 * (used + n_moves), MOVE)
            moves[:used] = self.forest.moves[:used]
            self.forest = self.forest._replace(moves=moves)

    def _expand(
        self,
        steps: Steps,
        rows: np.ndarray,
        leaves: np.ndarray,
        outputs: Sequence[np.ndarray],
        entries: np.ndarray,
    ) -> None:
        (policy, values, *memories), first = outputs, self._add_states(steps.states, rows)
        if self.memories is not None:
            self.memories[first : self._n_states] = memories[0][entries]
        self._reserve(len(rows) * self.game.n_actions)
        legal = _NO_ROWS if steps.legal is None else steps.legal
        bad = expand(self.forest, leaves, first, legal, policy, values, entries)
        if bad >= 0:
            error = self._estimates and self._estimates.refusal(policy[entries[bad]], values[entries[bad]])
            raise error or choices.no_action()

    def _add_states(self, states: np.ndarray, rows: np.ndarray) -> int:
        first, self._n_states = self._n_states, self._n_states + len(rows)
        self.states[first : self._n_states] = states.take(rows, 0)
        return first

    def _graft(self, root: int, old: Subtree) -> None:
        order = np.full(old.forest.nodes['visits'][old.node], old.node, np.int64)  # No node is unvisited.
        self._reserve(min(len(order) * self.game.n_actions, int(old.forest.used[1])))
        start = self.forest.used[0]
        count = graft(self.forest, root, old.forest, order)
        rows = old.forest.nodes['state'][order[1:count]]
        first = self._add_states(old.states, rows)
        if self.memories is not None and old.memories is not None:
            self.memories[first : self._n_states] = old.memories[rows]
        self.forest.nodes['state'][start : start + count - 1] = np.arange(first, self._n_states)

    def _conclude(self, size: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        n_actions, first_action, _, n_values = self.game
        actions, values = np.zeros(size, np.int64), np.zeros((size, n_values), np.float32)
        qualities, histograms = np.zeros((2, size, n_actions), np.float32)
        legal = np.zeros((size, n_actions), bool)
        conclude(self.forest, actions, values, qualities, histograms, legal)
        info = {
            'value': values if n_values > 1 else values[:, 0],
            'qualities': qualities,
            'action_histogram': histograms,
            'legal_actions': legal,
        }
        if self.settings['quick_share']:
            info['full_search'] = ~self.forest.trees['is_quick']
        return actions + first_action, info

    def subtree(self, root: int) -> Subtree:
        """Returns one of the finished trees."""
        return Subtree(self.forest, self.states, self.memories, self.settings, root)


@functools.lru_cache(64)
def _tree(*settings: tuple[str, Any]) -> np.ndarray:
    tree = np.zeros(1, TREE)
    for name, value in settings:
        tree[name] = value
    return tree


def _bad_step(steps: Steps, row: int, game: Game) -> UsageError:
    if not np.isfinite(steps.rewards[row]).all():
        return UsageError(
            f'A search cannot plan with the reward {steps.rewards[row].squeeze()}. Make it finite.'
        )
    return unknown_player(np.asarray(steps.players), game)
