"""The exact distances of the states around a goal, by breadth-first search from it."""

from typing import Any

import numpy as np

from episodic_trainer.agents.search.state_graph import GoalFn
from episodic_trainer.agents.search.state_space import (
    Layer,
    StateSpace,
    at_goal,
    find,
    first_of_new,
    merged,
    not_a_goal,
)
from episodic_trainer.agents.simulators.array_model import ArrayModel
from episodic_trainer.agents.simulators.model import EnvModel
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Situation
from episodic_trainer.envs.copies import copy_env
from episodic_trainer.envs.variables import env_name

_MAX_MOVES = 1 << 24  # From one layer.
_PIECE = 1 << 14
_KEPT = 2
_tables: dict[Any, 'GoalTable'] = {}


class GoalTable:
    """Knows every state within `radius` moves of `goal`, in an environment whose moves can be undone."""

    def __init__(self, space: StateSpace, goal: Layer, radius: int, env: Any) -> None:
        self._name, self._layers = env_name(env), [goal.keys]
        layer, known = goal, goal.keys
        while len(self._layers) <= radius and len(layer.keys):
            if np.count_nonzero(layer.legal) > _MAX_MOVES:
                raise UsageError(
                    f'A goal_radius of {radius} takes too much memory: {len(known):,} states lie within '
                    f'{len(self._layers) - 1} moves already. Use no more than that.'
                )
            is_last, pieces = len(self._layers) == radius, []
            for start in range(0, len(layer.keys), _PIECE):
                children = space.children(pytree.take(layer, slice(start, start + _PIECE)))[2]
                unused = {'observations', 'rewards', *(('states', 'legal') if is_last else ())}
                children = children._replace(**dict.fromkeys(unused))  # type: ignore[arg-type]
                pieces.append(children.take(np.flatnonzero(~children.terminated)))
            layer = pytree.concatenate(pieces)
            layer = layer.take(first_of_new(layer.keys, known))
            known = merged(known, layer.keys)
            self._layers.append(np.sort(layer.keys))
        self._layers = [keys for keys in self._layers if len(keys)]
        self._known = known

    def nearest(self, keys: np.ndarray) -> tuple[int, int] | None:
        """Returns the first of the known states that are nearest to the goal, and its distance."""
        order = keys.argsort()
        rows = np.sort(order[find(keys[order], self._known)[0]])
        for distance, layer in enumerate(self._layers if len(rows) else ()):
            if (is_there := find(keys[rows], layer)[0]).any():
                return int(rows[is_there.argmax()]), distance
        return None

    def way_from(self, space: StateSpace, here: Layer, distance: int) -> list[int]:
        """Returns the actions that lead from one state to the goal."""
        way: list[int] = []
        for layer in self._layers[:distance][::-1]:
            _, actions, children = space.children(here)
            if children.is_goal.any():
                return [*way, int(actions[children.is_goal.argmax()])]
            rows = np.flatnonzero(find(children.keys, layer)[0] & ~children.terminated)[:1]
            if not len(rows):
                break
            here, way = children.take(rows), [*way, int(actions[rows[0]])]
        raise UsageError(
            f'goal_radius needs moves that can be undone, but in {self._name} a state that lies {distance} '
            'moves from the goal has no such way back. Leave goal_radius at 0.'
        )


def goal_table(situation: Situation, is_goal: GoalFn | None, radius: int, options: Any) -> GoalTable:
    """Returns the table for an episode. Environments with equal `array_step`s and goals share one."""
    if 'goal_table' not in situation.memory:
        start = at_goal(copy_env(situation.env, np.random.default_rng(0)), options, 0)
        space = StateSpace(start, EnvModel(), is_goal)
        goal = space.start(start)
        near = space.children(goal)[2]
        near = near.take(np.flatnonzero(~near.terminated))
        if not (len(near.keys) and space.children(near)[2].is_goal.any()):
            raise not_a_goal(situation.env, options, 'no move back to that state counts as reaching a goal')
        key = isinstance(space.model, ArrayModel) and (space.model.array_step, goal.keys[0], radius)
        table = _tables.get(key) or GoalTable(space, goal, radius, situation.env)
        if key and key not in _tables:
            if len(_tables) >= _KEPT:
                _tables.clear()
            _tables[key] = table
        situation.memory['goal_table'] = table
    return situation.memory['goal_table']
