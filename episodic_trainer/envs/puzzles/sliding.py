"""Sliding puzzles of any size. Importing this module imports Gymnasium."""

import dataclasses
import functools
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, check_count, wrong_value
from episodic_trainer.envs.array_steps import Steps
from episodic_trainer.envs.puzzles.base import Puzzle, are_equal
from episodic_trainer.envs.puzzles.pictures import draw_tiles


class SlidingPuzzleEnv(Puzzle):
    """Slide the tiles into order. It is registered as 'episodic_trainer/SlidingPuzzle-v0'.

    An observation lists the tiles by rows, with 0 for the blank, and the goal is 0, 1, 2 and so on. The
    actions move the blank up, right, down and left. One that is not in `info['action_mask']` changes nothing.

    `reset` draws any board that can be solved, all equally likely. Its option 'board' gives the tiles
    instead, and `{'goal': True}` starts at the goal.
    """

    inverse_actions = (2, 3, 0, 1)
    start_option = 'board'

    def __init__(self, *, rows: int = 4, columns: int = 4, render_mode: str | None = None) -> None:
        self._rules = _Rules(check_count('rows', rows, 2), check_count('columns', columns, 2))
        super().__init__(self._rules.goal, len(self._rules.goal), render_mode)

    def array_state(self) -> np.ndarray:
        return self._state.copy()

    @property
    def array_step(self) -> '_Rules':
        return self._rules

    def _info(self) -> dict[str, Any]:
        return super()._info() | {'action_mask': self._rules.legal[self._state.argmin()].copy()}

    def _read(self, start: Any) -> np.ndarray:
        tiles, size = np.ravel(start), len(self._goal)
        if not np.array_equal(np.sort(tiles), self._goal):
            raise wrong_value('board', f'each of the numbers from 0 to {size - 1} once', start)
        if not self._can_be_solved(tiles := tiles.astype(self._goal.dtype)):
            raise UsageError(
                f'The board {tiles.tolist()} cannot be solved. The goal is 0 1 … {size - 1}, blank first.'
            )
        return tiles

    def _shuffled(self) -> np.ndarray:
        while not self._can_be_solved(tiles := self.np_random.permutation(self._goal)):
            pass
        return tiles

    def _can_be_solved(self, tiles: np.ndarray) -> bool:
        """Each move is one swap, and takes the blank one square nearer or further."""
        inversions = sum(np.count_nonzero(tiles[:place] > tile) for place, tile in enumerate(tiles))
        return (inversions + sum(divmod(int(tiles.argmin()), self._rules.columns))) % 2 == 0

    def _picture(self) -> np.ndarray:
        return draw_tiles(self._state.reshape(self._rules.rows, -1))

    def _text(self) -> str:
        width, rows = len(str(len(self._goal) - 1)), self._state.reshape(self._rules.rows, -1).tolist()
        return '\n'.join(' '.join(str(tile or '.').rjust(width) for tile in row) for row in rows)


@dataclasses.dataclass(frozen=True)
class _Rules:
    rows: int
    columns: int

    @functools.cached_property
    def goal(self) -> np.ndarray:
        size = self.rows * self.columns
        return np.arange(size, dtype=np.min_scalar_type(size))

    @functools.cached_property
    def legal(self) -> np.ndarray:
        """`[squares, 4]`: the moves of a blank on each square."""
        row, column = np.divmod(np.arange(len(self.goal)), self.columns)
        return np.stack([row > 0, column < self.columns - 1, row < self.rows - 1, column > 0], 1)

    @functools.cached_property
    def _shifts(self) -> np.ndarray:
        return self.legal * np.array([-self.columns, 1, self.columns, -1])

    def __call__(self, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray) -> Steps:
        states = np.array(states, order='C')
        tiles = states.ravel()
        blanks = np.flatnonzero(tiles == 0)
        squares = blanks % len(self.goal)
        shifts = self._shifts[squares, actions]
        tiles[blanks] = tiles[blanks + shifts]
        tiles[blanks + shifts] = 0
        solved, legal = are_equal(states, self.goal), self.legal.take(squares + shifts, 0)
        return Steps(states, states, np.full(len(states), -1.0), solved, legal, solved=solved)
