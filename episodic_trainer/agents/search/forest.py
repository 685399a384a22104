"""Running many tree searches side by side, round by round. Importing this module imports Numba."""

import functools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search import kernels
from episodic_trainer.agents.search.estimates import Estimates
from episodic_trainer.agents.search.kernels import ACTIONS, NODES, SEEDS, TREES, Forest
from episodic_trainer.agents.simulators.steppers import Game, Oracle, Stepper, unknown_player
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Request
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.array_steps import Steps

_MOST_NODES = 2**31 - 1
_NO_FLAGS, _NO_NUMBERS, _NO_ROWS = np.empty(0, bool), np.empty(0, np.int64), np.empty((0, 0), bool)


class Kept(NamedTuple):
    """A finished search, of which the next may reuse a subtree."""

    search: 'Search'
    root: int
    action: int


class Search:
    """The searches for one move in each of B episodes.

    Args:
        settings: Fields of `kernels.TREE`.
        game, stepper, oracle: What the episodes share.
        estimates: How to read the network, if there is one.

    Attributes:
        forest: The trees, once `run` has begun.
        states: The stepper's state of each node that is not terminal.
    """

    def __init__(
        self,
        settings: dict[str, Any],
        game: Game,
        stepper: Stepper,
        oracle: Oracle,
        estimates: Estimates | None,
    ) -> None:
        self.settings, self.game = settings, game
        self._stepper, self._oracle, self._estimates = stepper, oracle, estimates

    def run(
        self, roots: Steps, seeds: np.ndarray, limits: np.ndarray, kept: Sequence[Kept | None] | None
    ) -> Generator[Request, PyTree, tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Returns `[B]` actions, and the `[B, ...]` entries of `agent_info`.

        Args:
            roots: The present states, with their observations, legal moves and players.
            seeds: `[B]`, of the searches' random numbers.
            limits: `[B]`: the steps until a time limit.
            kept: Each episode's last search, if subtrees are reused.
        """
        size, stepper, game = len(seeds), self._stepper, self.game
        keys = _NO_NUMBERS if kept is None else stepper.keys(roots)
        subtrees = [*self._subtrees(kept or (), keys)]
        self._allocate(roots.states, sum(len(queue) for _, _, queue in subtrees))
        kernels.plant(self.forest, seeds, roots.players, keys, limits)  # type: ignore[arg-type]
        n_at_once = min(game.n_actions, self.settings['n_simulations']) if self.settings['is_gumbel'] else 1
        walks, leaves = np.empty((5, size * n_at_once), np.int64), np.empty((3, size * n_at_once), np.int64)
        leaves[:, :size] = np.arange(size)
        yield from self._expand(roots, leaves, size)
        for root, old, queue in subtrees:
            self._graft(root, old, queue)
        kernels.add_noise(self.forest)
        n_walks, needs_keys = 0, kept is not None
        while n_walks := kernels.descend(self.forest, walks, n_walks):
            waiting = walks[:, :n_walks]
            states, actions = self.states.take(waiting[NODES], 0), waiting[ACTIONS] + game.first_action
            steps = yield from stepper.step(waiting[TREES], states, actions, waiting[SEEDS])
            n_leaves, n_walks = kernels.attach(
                self.forest,
                walks,
                steps.rewards,
                steps.terminated,
                _NO_FLAGS if steps.truncated is None else steps.truncated,
                _NO_FLAGS if steps.random is None else steps.random,
                _NO_NUMBERS if steps.players is None else steps.players,
                stepper.keys(steps) if needs_keys or steps.random is not None else _NO_NUMBERS,
                leaves,
            )
            if n_leaves < 0:
                raise _bad_step(steps, -1 - n_leaves, game)
            if n_leaves:
                yield from self._expand(steps, leaves, n_leaves)
        return self._conclude(size)

    def _allocate(self, states: np.ndarray, n_kept: int) -> None:
        size, game = len(states), self.game
        n_nodes = size * (self.settings['n_simulations'] + 1) + n_kept
        if n_nodes > _MOST_NODES // game.n_actions:
            raise UsageError(
                f'{size:,} searches of {self.settings["n_simulations"]:,} simulations among '
                f'{game.n_actions:,} actions could need over {_MOST_NODES:,} edges. Lower n_simulations or '
                'n_envs.'
            )
        self.states = np.empty((n_nodes, *states.shape[1:]), states.dtype)
        rewards, values, totals = np.empty((3, n_nodes, game.n_players))
        self.forest = Forest(
            _tree(game.n_actions, *self.settings.items()).repeat(size),
            np.empty(n_nodes, kernels.NODE),
            np.empty(n_nodes * min(game.n_actions, 16), kernels.EDGE),
            np.zeros(2, np.int64),
            rewards,
            values,
            totals,
            np.empty(game.n_players),
        )
        self._most_edges = 0  # At least as many as are in use, and cheaper to read.

    def _reserve(self, n_edges: int) -> None:
        """Makes room for more edges. Room for every action of every node could be far too much."""
        self._most_edges += n_edges
        if self._most_edges > len(self.forest.edges):
            used = int(self.forest.used[1])
            self._most_edges = used + n_edges
            if self._most_edges > len(self.forest.edges):
                edges = np.empty(2 * self._most_edges, kernels.EDGE)
                edges[:used] = self.forest.edges[:used]
                self.forest = self.forest._replace(edges=edges)

    def _expand(self, steps: Steps, leaves: np.ndarray, size: int) -> Generator[Request, PyTree, None]:
        rows, estimates, game = leaves[0, :size], self._estimates, self.game
        self.states[leaves[2, :size]] = steps.states.take(rows, 0)
        legal = None if steps.legal is None else steps.legal.take(rows, 0)
        if estimates is None:
            policy, values = np.empty((0, 0), np.float32), np.zeros((size, game.n_values), np.float32)
        else:
            observations = self._stepper.observations(steps, rows)
            outputs = yield from self._oracle.evaluate(observations, estimates.masks(legal))
            policy, values = estimates.read(outputs, legal, size)
        self._reserve(size * game.n_actions)
        row = kernels.expand(self.forest, leaves, _NO_ROWS if legal is None else legal, policy, values)
        if row >= 0:
            error = estimates and estimates.refusal(policy[row] if len(policy) else None, values[row])
            raise error or choices.no_action()

    def _subtrees(self, kept: Sequence[Kept | None], keys: np.ndarray) -> Any:
        """Yields each root that was a node of the last search, that search, and a queue with room for it."""
        for root, last in enumerate(kept):
            if last is not None and (last.search.settings, last.search.game) == (self.settings, self.game):
                old = last.search.forest
                queue = np.empty(old.nodes['visits'][last.root], np.int64)
                queue[0] = node = kernels.find_again(old, last.root, last.action, keys[root], queue)
                if node >= 0:
                    yield root, last.search, queue[: old.nodes['visits'][node]]

    def _graft(self, root: int, old: 'Search', queue: np.ndarray) -> None:
        self._reserve(min(len(queue) * self.game.n_actions, int(old.forest.used[1])))
        start = self.forest.used[0]
        count = kernels.graft(self.forest, root, old.forest, queue)
        self.states[start : start + count - 1] = old.states.take(queue[1:count], 0)

    def _conclude(self, size: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        n_actions, first_action, _, n_values = self.game
        actions, values = np.zeros(size, np.int64), np.zeros((size, n_values), np.float32)
        qualities, histograms = np.zeros((2, size, n_actions), np.float32)
        legal = np.zeros((size, n_actions), bool)
        kernels.conclude(self.forest, actions, values, qualities, histograms, legal)
        info = {
            'value': values if n_values > 1 else values[:, 0],
            'qualities': qualities,
            'action_histogram': histograms,
            'legal_actions': legal,
        }
        if self.settings['quick_share']:
            info['full_search'] = ~self.forest.trees['is_quick']
        return actions + first_action, info

    def keep(self, actions: np.ndarray) -> list[Kept]:
        """Returns what each episode's next search needs, to reuse this one."""
        return [Kept(self, *pair) for pair in enumerate((actions - self.game.first_action).tolist())]


@functools.lru_cache(64)
def _tree(n_actions: int, *settings: tuple[str, Any]) -> np.ndarray:
    tree = np.zeros(1, kernels.TREE)
    for name, value in (('n_actions', n_actions), *settings):
        tree[name] = value
    return tree


def _bad_step(steps: Steps, row: int, game: Game) -> UsageError:
    if not np.isfinite(steps.rewards[row]).all():
        return UsageError(
            f'A search cannot plan with the reward {steps.rewards[row].squeeze()}. Make it finite.'
        )
    return unknown_player(np.asarray(steps.players), game)
