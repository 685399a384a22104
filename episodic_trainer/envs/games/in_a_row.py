"""Tic-tac-toe, Connect Four and their kin. Importing this module imports Gymnasium."""

import copy
import dataclasses
import functools
import importlib
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from episodic_trainer.core.errors import UsageError, check_choice, check_count
from episodic_trainer.envs.array_steps import ArrayStep, Steps
from episodic_trainer.envs.games import illegal_move

_COLOURS = np.array([[235, 235, 235], [213, 94, 0], [0, 114, 178]], np.uint8)
_CELL_PIXELS = 32


class _Position(NamedTuple):
    """Never changed once made, so that saving it costs nothing.

    Attributes:
        planes: The observation.
        legal: `[A]` booleans; none is true once the game is over.
        ours, theirs: The stones of the mover and of the opponent, a bit for each cell. An unused column
            of bits keeps lines from wrapping round.
        moves: The actions so far.
    """

    planes: np.ndarray
    legal: np.ndarray
    ours: int
    theirs: int
    moves: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Rules:
    length: int
    gravity: bool

    def __call__(self, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray) -> Steps:
        size, rows, columns, _ = states.shape
        following, planes = np.empty_like(states), np.empty(states.shape, np.float32)
        legal = np.empty((size, columns * (1 if self.gravity else rows)), bool)
        outcomes = following, planes, np.empty(size), np.empty(size, bool), legal, np.empty(size, np.int64)
        _moves().play(states, actions, self.length, self.gravity, *outcomes)
        return Steps(*outcomes)


@functools.cache
def _moves() -> Any:
    return importlib.import_module('episodic_trainer.envs.games.in_a_row_moves')


class InARowEnv(gymnasium.Env):
    """See `in_a_row_env`."""

    metadata = {'render_modes': ['ansi', 'rgb_array'], 'render_fps': 2}  # noqa: RUF012

    def __init__(self, rows: int, columns: int, length: int, gravity: bool, render_mode: str | None) -> None:
        self._rows, self._columns = check_count('rows', rows), check_count('columns', columns)
        self._length, self._gravity = check_count('length', length), gravity
        if self._length > max(self._rows, self._columns):
            raise UsageError(f'No line of {length} fits a board of {rows} by {columns}. Lower the length.')
        self.render_mode = render_mode and check_choice('render_mode', render_mode, ('ansi', 'rgb_array'))
        self._n_actions = self._columns * (1 if gravity else self._rows)
        self.observation_space = gymnasium.spaces.Box(0, 1, (self._rows, self._columns, 2), np.float32)
        self.action_space = gymnasium.spaces.Discrete(self._n_actions)
        self.reset()

    @property
    def moves(self) -> tuple[int, ...]:
        """The actions so far."""
        return self._position.moves

    def clone_state(self) -> _Position:
        return self._position

    def restore_state(self, state: _Position) -> None:
        self._position = state

    def array_state(self) -> np.ndarray:
        """Returns `[rows, columns, 2]` uint8: the observation."""
        return self._position.planes.astype(np.uint8)

    @property
    def array_step(self) -> ArrayStep:
        return _Rules(self._length, bool(self._gravity))

    def __deepcopy__(self, memo: dict[int, Any]) -> 'InARowEnv':
        return copy.copy(self)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        planes, legal = np.zeros((self._rows, self._columns, 2), np.float32), np.ones(self._n_actions, bool)
        self._position = _Position(planes, legal, 0, 0, ())
        return planes.copy(), {'player': 0, 'action_mask': legal.copy()}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        planes, legal, ours, theirs, moves = self._position
        action = int(action)
        if not (0 <= action < self._n_actions and legal[action]):
            raise illegal_move(action, np.flatnonzero(legal).tolist())
        if self._gravity:
            row, column = self._rows - 1 - moves.count(action), action
        else:
            row, column = divmod(action, self._columns)
        planes, moves = planes[..., ::-1].copy(), (*moves, action)
        planes[row, column, 1] = 1
        ours |= 1 << (row * (self._columns + 1) + column)
        won = self._has_line(ours)
        if won or not (self._gravity and row):
            legal = legal.copy()
            legal[slice(None) if won else action] = False
        self._position = _Position(planes, legal, theirs, ours, moves)
        over = won or len(moves) == self._rows * self._columns
        return planes.copy(), float(won), over, False, {'player': len(moves) % 2, 'action_mask': legal.copy()}

    def _has_line(self, stones: int) -> bool:
        for stride in (1, self._columns, self._columns + 1, self._columns + 2):
            ends = stones
            for _ in range(self._length - 1):
                ends &= ends >> stride
            if ends:
                return True
        return False

    def render(self) -> Any:
        owners = (self._position.planes @ ([2, 1] if len(self.moves) % 2 else [1, 2])).astype(int)
        if self.render_mode == 'ansi':
            return '\n'.join(''.join('.xo'[owner] for owner in row) for row in owners)
        if self.render_mode is None:
            return None
        offsets = np.arange(_CELL_PIXELS) - (_CELL_PIXELS - 1) / 2
        disc = np.hypot(offsets[:, None], offsets) < 0.42 * _CELL_PIXELS
        return np.where(
            np.tile(disc, owners.shape)[..., None],
            _COLOURS[owners.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)],
            np.uint8(255),
        )
