"""Rubik's cube in quarter turns. Importing this module imports Gymnasium."""

import functools
from typing import Any

import numpy as np

from episodic_trainer.core.errors import check_choice, check_count, wrong_value
from episodic_trainer.envs.array_steps import Steps
from episodic_trainer.envs.puzzles.base import Puzzle, are_equal
from episodic_trainer.envs.puzzles.pictures import draw_cube, unfolded

FACES = 'URFDLB'
MOVES = tuple(face + way for face in FACES for way in ('', "'"))
"""The actions' names. A plain letter turns that face clockwise, as seen from outside."""

_R, _U, _F = np.eye(3, dtype=int)
_AXES = ((_U, _R), (_R, -_F), (_F, _R), (-_U, _R), (-_R, _F), (-_F, -_R))  # Outwards, and along a row.
_POINTS = np.array(  # Where each sticker is in space.
    [
        3 * out + across * along + down * np.cross(along, out)
        for out, along in _AXES
        for down in (-2, 0, 2)
        for across in (-2, 0, 2)
    ]
)
_CENTRES = _POINTS.clip(-2, 2)  # Those of their pieces.
_PLACES = np.array([np.flatnonzero(np.count_nonzero(_CENTRES, 1) == n_faces) for n_faces in (3, 2)])
"""`[2, 24]`: the stickers of the corners, and of the edges."""

_FIRSTS = [np.sort(np.unique(_CENTRES[places], return_index=True, axis=0)[1]) for places in _PLACES]
_GOAL = np.concatenate(_FIRSTS).astype(np.uint8)
_KINDS = np.repeat(np.arange(2, dtype=np.int16), (8, 12))


class CubeEnv(Puzzle):
    """Give each face one colour. It is registered as 'episodic_trainer/Cube-v0'.

    An observation says where the 8 corners and the 12 edges are. Each number is one of the 24 places that the
    piece's first sticker can be in, counted in the order of `stickers`. A network learns sooner from that
    than from colours. The actions are U U' R R' F F' D D' L L' B B'.

    `reset` makes `n_turns` random turns, or one more. Its option 'scramble' names the turns instead, as in
    "R U' F2", and `{'goal': True}` starts at the goal.
    """

    inverse_actions = tuple(action ^ 1 for action in range(len(MOVES)))
    start_option = 'scramble'

    def __init__(self, *, n_turns: int = 100, render_mode: str | None = None) -> None:
        self._n_turns = check_count('n_turns', n_turns)
        super().__init__(_GOAL, 24, render_mode)

    def array_state(self) -> np.ndarray:
        return self._state.copy()

    @staticmethod
    def array_step(states: np.ndarray, actions: np.ndarray, seeds: np.ndarray) -> Steps:
        turned = _turned(states, actions)
        solved = are_equal(turned, _GOAL)
        return Steps(turned, turned, np.full(len(states), -1.0), solved, solved=solved)

    def stickers(self) -> np.ndarray:
        """Returns the 54 colours, from 0 to 5: the faces U R F D L B, each by rows as `render` shows it."""
        colours = np.arange(54) // 9
        homes, places = _PLACES[_KINDS, _GOAL], _PLACES[_KINDS, self._state]
        for _ in range(3):
            colours[places] = homes // 9
            homes, places = _next_stickers()[homes], _next_stickers()[places]
        return colours

    def _read(self, start: Any) -> np.ndarray:
        if not isinstance(start, str):
            raise wrong_value('scramble', 'turns with spaces between them, such as "R U\' F2"', start)
        names = [name for word in start.split() for name in ([word[0]] * 2 if word[1:] == '2' else [word])]
        return _scrambled([MOVES.index(check_choice('A turn', name, MOVES)) for name in names])

    def _shuffled(self) -> np.ndarray:
        n_turns = self._n_turns + self.np_random.integers(2)  # Half of all cubes need an odd number.
        return _scrambled(self.np_random.integers(len(MOVES), size=n_turns))

    def _picture(self) -> np.ndarray:
        return draw_cube(self.stickers())

    def _text(self) -> str:
        rows = unfolded(self.stickers()).tolist()
        return '\n'.join(' '.join(f'{FACES} '[colour] for colour in row).rstrip() for row in rows)


def _turned(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    starts, destinations = _turns()
    return destinations.take(starts.take(actions, 0) + states)


def _scrambled(actions: Any) -> np.ndarray:
    return functools.reduce(_turned, actions, _GOAL)


@functools.cache
def _turns() -> tuple[np.ndarray, np.ndarray]:
    """Returns `[12, 20]` starts of rows in a table, and that table of where each place goes."""
    table = np.empty((6, 2, 2, 24), np.uint8)
    for face, kind in np.ndindex(6, 2):
        out, points = _AXES[face][0], _POINTS[_PLACES[kind]]
        height = (points @ out)[:, None]
        clockwise = np.where(height >= 2, height * out - np.cross(out, points), points)
        order = (clockwise[:, None] == points).all(2).argmax(1)
        table[face, :, kind] = order, order.argsort()
    return 24 * (2 * np.arange(len(MOVES), dtype=np.int16)[:, None] + _KINDS), table.ravel()


@functools.cache
def _next_stickers() -> np.ndarray:
    """Returns the next sticker of each one's piece, going round every corner the same way."""
    is_other = (_CENTRES[:, None] == _CENTRES).all(2) & ~np.eye(54, dtype=bool)
    return (is_other & ((np.cross(_POINTS[:, None], _POINTS) * _CENTRES).sum(2) >= 0)).argmax(1)
