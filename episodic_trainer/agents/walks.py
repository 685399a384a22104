"""Episodes for free: random walks from the goal, played backwards."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.state_graph import goal_terminated
from episodic_trainer.agents.search.state_space import Layer, StateSpace, at_goal, not_a_goal
from episodic_trainer.agents.simulators.array_model import ArrayModel
from episodic_trainer.agents.simulators.model import EnvModel
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode, Transition
from episodic_trainer.core.errors import UsageError, check_count, wrong_value
from episodic_trainer.core.protocols import Decision, Situation
from episodic_trainer.envs.array_steps import is_close
from episodic_trainer.envs.spaces import action_facts
from episodic_trainer.envs.variables import env_name, layers
from episodic_trainer.support.seeds import derived_seed

_AT_ONCE, _COPIES_AT_ONCE = 1024, 32  # Walks, with `array_step` and without.
_GOALS_COMPARED = 32


@configurable
class ReversedWalks:
    """Makes solved episodes by reversing random walks from the goal. Use it in place of an agent.

    The environment must be deterministic, with `Discrete` actions and observations that show its whole state,
    and it must terminate on reaching the goal. Every step of an episode is really taken, which checks that it
    undoes the walk's move.

    A walk avoids obvious detours: it never goes to a state that it visited, or could have moved to, in its
    last three steps. Nor does it take a step that terminates. If that leaves no move, it is shorter than
    `length`.

    Args:
        length: The number of steps in a walk. It should be enough to reach the hardest states.
        inverse_actions: For each action in order, the one that undoes it. By default it is the environment's
            attribute of this name.
        goal_options: The `options` with which the environment's `reset` starts at the goal; `{'goal': True}`
            by default.
    """

    def __init__(
        self,
        *,
        length: int = 30,
        inverse_actions: Sequence[int] | None = None,
        goal_options: dict[str, Any] | None = None,
    ) -> None:
        self._length = check_count('length', length)
        if not isinstance(goal_options, dict | None):
            raise wrong_value('goal_options', 'a dict of options for reset', goal_options)
        self._inverse_actions, self._goal_options = inverse_actions, goal_options

    def act(self, situation: Situation) -> Decision:
        """Raises a `UsageError` in any `situation`, because this object only makes whole episodes."""
        raise UsageError(
            'ReversedWalks makes whole episodes from the goal, and cannot choose a move in a given state. '
            'Use BeamAgent or PolicyAgent here.'
        )

    def make_episodes(self, env: Any, seed: int, indices: range, max_steps: int | None) -> Iterator[Episode]:
        """Yields one solved episode for each index.

        Args:
            env: An instance of the environment.
            seed: The seed of the whole collection.
            indices: The numbers of the episodes to make. An episode depends only on `seed` and its own index.
            max_steps: If set, and below `length`, the walks are only this long.
        """
        inverses, length = self._inverses(env), min(self._length, max_steps or self._length)
        situation = at_goal(env, self._goal_options, 0)
        space = StateSpace(situation, EnvModel(), goal_terminated, by_observation=True)

        def goal(number: int) -> Layer:
            return space.start(at_goal(env, self._goal_options, derived_seed(seed, number) % 2**31))

        goals = pytree.concatenate([*map(goal, range(_GOALS_COMPARED))])
        has_one_goal = len({*goals.keys}) == 1  # A reset for each walk would cost as much as the walk.
        size = _AT_ONCE if isinstance(space.model, ArrayModel) else _COPIES_AT_ONCE
        rng = np.random.Generator(np.random.PCG64(seed).advance(indices.start * length))
        for first in indices[::size]:
            numbers = range(first, min(first + size, indices.stop))
            starts = (
                goals.take([0] * len(numbers)) if has_one_goal else pytree.concatenate([*map(goal, numbers)])
            )
            walks = _Walks(env, self._goal_options, inverses, starts, length)
            walks.walk(space, starts, rng.random((len(numbers), length)))
            yield from walks.episodes(space.has_masks)

    def _inverses(self, env: Any) -> np.ndarray:
        """Returns the index of each action's inverse."""
        n_actions, given = choices.count_actions(env.action_space, 'ReversedWalks'), self._inverse_actions
        if given is None:
            given = next((x.inverse_actions for x in layers(env) if hasattr(x, 'inverse_actions')), None)
        if given is None:
            raise UsageError(
                f'ReversedWalks needs to know which action undoes each of {env_name(env)}. List them in its '
                'attribute inverse_actions, or in ReversedWalks.inverse_actions.'
            )
        inverses, start = np.asarray(given), int(env.action_space.start)
        actions = range(start, start + n_actions)
        if inverses.shape != (n_actions,) or not np.isin(inverses, actions).all():
            expected = f'a list of {n_actions} actions, each from {start} to {actions[-1]}'
            raise wrong_value('inverse_actions', expected, given)
        return inverses.astype(np.int64) - start


class _Walks:
    """Some walks that are taken side by side. Their tables are `[walk, step]`, and fill from the right."""

    def __init__(self, env: Any, goal_options: Any, inverses: np.ndarray, goals: Layer, length: int) -> None:
        self._env, self._goal_options, self._inverses = env, goal_options, inverses
        self._first_action, size = int(env.action_space.start), len(goals.keys)
        self._observations, self._legal = pytree.tree_map(
            lambda rows: np.repeat(rows[:, None], length + 1, 1), (goals.observations, goals.legal)
        )
        self._actions = np.zeros((size, length), env.action_space.dtype)
        self._rewards = np.zeros((size, length))
        self._starts = np.full(size, length)

    def walk(self, space: StateSpace, here: Layer, luck: np.ndarray) -> None:
        """Takes every legal move in each state. That shows which are wasted, and what the way back earns."""
        (size, length), n_actions = luck.shape, len(self._inverses)
        walks, before, moves = np.arange(size), here, np.zeros(size, int)
        near: collections.deque[np.ndarray] = collections.deque(maxlen=2 * n_actions + 3)
        for place in range(length, -1, -1):
            parents, actions, children = space.children(here)
            rows = np.full((n_actions, len(walks)), -1)  # Of each move among the children.
            rows[actions, parents] = np.arange(len(parents))
            is_open = (rows >= 0) & ~children.terminated[rows]
            if place < length:
                back = self._inverses[moves], np.arange(len(walks))
                self._check(before, moves, children, rows[back], is_last=place == length - 1)
                self._note(walks, place, here, back[0], children.rewards[rows[back]])
                is_open[back] = False  # Rounding may hide that it goes back.
            keys = np.where(rows >= 0, children.keys[rows], here.keys)
            near.append(here.keys)
            for earlier in near:
                is_open &= keys != earlier
            near.extend(keys)
            counts = is_open.cumsum(0, np.int32)
            if not counts[-1].all():
                if place == length:
                    raise not_a_goal(self._env, self._goal_options, 'no move leads away from that state')
                going = np.flatnonzero(counts[-1])
                walks, here, rows, counts = walks[going], here.take(going), rows[:, going], counts[:, going]
                near = collections.deque((each[going] for each in near), near.maxlen)
            if not (place and len(walks)):
                return
            moves = (counts <= luck[walks, place - 1] * counts[-1]).sum(0)
            before, here = here, children.take(rows[moves, np.arange(len(walks))])

    def _note(
        self, walks: np.ndarray, place: int, here: Layer, back: np.ndarray, rewards: np.ndarray
    ) -> None:
        tables = pytree.leaves((self._observations, self._legal, self._actions, self._rewards))
        values = pytree.leaves((here.observations, here.legal, back + self._first_action, rewards))
        for table, rows in zip(tables, values, strict=True):
            table[walks, place] = rows
        self._starts[walks] = place

    def _check(self, before: Layer, moves: np.ndarray, after: Layer, rows: np.ndarray, is_last: bool) -> None:
        """Makes sure that the steps back, which are these `rows` of `after`, lead to the states `before`."""
        is_odd = (rows < 0) | (after.keys[rows] != before.keys) | (after.terminated[rows] != is_last)
        for walk in np.flatnonzero(is_odd):
            row, wanted = rows[walk], pytree.take(before.observations, walk)
            if row < 0:
                symptom = 'it is not legal then'
            elif not is_close(seen := pytree.take(after.observations, row), wanted):
                symptom = f'the two lead to {seen!s:.200}'
            elif after.terminated[row] == is_last:
                continue
            elif is_last:
                raise not_a_goal(
                    self._env, self._goal_options, 'a move back to that state does not terminate'
                )
            else:
                symptom = 'it terminates the episode'
            move, back = self._first_action + np.array([moves[walk], self._inverses[moves[walk]]])
            raise UsageError(
                f'In {env_name(self._env)}, the action {back} does not undo the action {move} from the '
                f'observation {wanted!s:.200}: {symptom}. Correct inverse_actions. ReversedWalks needs an '
                'environment without luck, in which every move can be undone.'
            )

    def episodes(self, has_masks: bool) -> Iterator[Episode]:
        length, facts = self._actions.shape[1], action_facts(self._env.action_space)
        done = np.tile(np.arange(length) == length - 1, (len(self._starts), 1))
        returns = self._rewards.sum(1).tolist()
        for walk, start in enumerate(self._starts.tolist()):
            steps = walk, slice(start, length)
            transitions = Transition(
                pytree.take(self._observations, steps),
                self._actions[steps],
                self._rewards[steps],
                done[steps],
                pytree.take(self._observations, (walk, slice(start + 1, None))),
                {'legal_actions': self._legal[steps]} if has_masks else {},
            )
            yield Episode(transitions, returns[walk], solved=True, **facts)
