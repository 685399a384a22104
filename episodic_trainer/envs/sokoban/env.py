"""Sokoban as a Gymnasium environment. Importing this module imports Gymnasium."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import gymnasium
import numpy as np

from episodic_trainer.core.errors import UsageError, check_choice, check_count
from episodic_trainer.envs.sokoban import level_arrays, level_files
from episodic_trainer.envs.sokoban.generator import generate_sokoban_level
from episodic_trainer.envs.sokoban.level_arrays import BOX, GOAL, N_PLANES, PLAYER, WALL
from episodic_trainer.envs.sokoban.pictures import draw_level

State: TypeAlias = tuple[bytes, int, int]
"""The observation's bytes, the offset of the player's cell in them, and how many boxes are off goals."""

STEP_REWARD, BOX_REWARD, SOLVED_REWARD = -0.1, 1.0, 10.0


class SokobanEnv(gymnasium.Env):
    """Push every box onto a goal. It is registered as 'episodic_trainer/Sokoban-v0'.

    An observation is `[H, W, 4]` uint8, with planes for walls, boxes, goals and the player. The actions are
    up, right, down and left, and a blocked move changes nothing. Each step earns -0.1, a box pushed onto a
    goal 1 and off one -1, and solving 10. The info holds 'solved'.

    `reset` draws a level at random. Its option 'level' chooses one instead: an index, or an array.

    Args:
        levels: A level file, a folder of them, or a list of either. Without any, levels are generated.
        shape: (H, W), to which levels are padded with walls. By default it just fits the files' levels,
            and is (8, 8) for generated ones.
        n_boxes: In a generated level; 2 by default.
        render_mode: 'rgb_array' or 'ansi'.
    """

    metadata: ClassVar[dict[str, Any]] = {'render_modes': ['rgb_array', 'ansi'], 'render_fps': 6}  # type: ignore[misc]

    def __init__(
        self,
        *,
        levels: level_files.Paths | None = None,
        shape: Sequence[int] | None = None,
        n_boxes: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        if levels is not None and n_boxes is not None:
            raise UsageError('n_boxes is for generated levels. Give either it or levels.')
        self.render_mode = render_mode and check_choice('render_mode', render_mode, ('rgb_array', 'ansi'))
        self._levels = None if levels is None else level_files.shared_levels(levels)
        self._n_boxes = 2 if n_boxes is None else check_count('n_boxes', n_boxes)
        if shape is None:
            shape = (8, 8) if self._levels is None else self._levels.shape
        height, width = level_arrays.check_shape(shape)
        if self._levels is not None:
            level_arrays.check_fits(self._levels.shape, (height, width), self._levels.name)
        self._shape = (height, width, N_PLANES)
        self._offsets = (-width * N_PLANES, N_PLANES, width * N_PLANES, -N_PLANES)
        self.observation_space = gymnasium.spaces.Box(0, 1, self._shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(4)
        self._state: State = (b'', 0, 0)
        self._gave_up = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        planes = level_arrays.pad(self._choose((options or {}).get('level')), self._shape[:2])
        player = int(planes[..., PLAYER].argmax()) * N_PLANES
        self._state = planes.tobytes(), player, int((planes[..., BOX] > planes[..., GOAL]).sum())
        self._gave_up = False
        return planes, {'solved': False}

    def _choose(self, level: Any) -> np.ndarray:
        if isinstance(level, np.ndarray) and level.ndim:
            return level_arrays.check_level(level)
        if level is None and self._levels is None:
            return generate_sokoban_level(self.np_random, self._shape[:2], self._n_boxes)
        levels = () if self._levels is None else self._levels.levels
        if level is None:
            return levels[self.np_random.integers(len(levels))]
        if check_count('level', level, 0) >= len(levels):
            raise UsageError(f'There is no level {level}: {len(levels)} were read, and they count from 0.')
        return levels[int(level)]

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if action not in (0, 1, 2, 3):
            raise UsageError(f'A Sokoban action is 0, 1, 2 or 3 (up, right, down, left), not {action!r}.')
        before, player, n_astray = self._state
        if not before:
            raise UsageError('Call reset before step.')
        cells, reward, offset = bytearray(before), STEP_REWARD, self._offsets[action]
        ahead = player + offset  # Every level has a wall all around it, so this stays on the board.
        solved = False
        if cells[ahead + BOX]:
            beyond = ahead + offset
            if not (cells[beyond + WALL] or cells[beyond + BOX]):
                cells[ahead + BOX], cells[beyond + BOX] = 0, 1
                n_placed = cells[beyond + GOAL] - cells[ahead + GOAL]
                n_astray -= n_placed
                solved = not n_astray  # Only a push solves, so a level may start with every box on a goal.
                reward += BOX_REWARD * n_placed + SOLVED_REWARD * solved
        if not (cells[ahead + WALL] or cells[ahead + BOX]):
            cells[player + PLAYER], cells[ahead + PLAYER] = 0, 1
            self._state = bytes(cells), ahead, n_astray
        return np.ndarray(self._shape, np.uint8, cells), reward, solved, self._gave_up, {'solved': solved}

    def clone_state(self) -> State:
        """Returns the position as an immutable value. Equal positions give equal values."""
        return self._state

    def restore_state(self, state: State) -> None:
        """Goes back to a position from `clone_state`."""
        self._state = state

    def give_up(self) -> None:
        """Makes the next step the last: it reports the episode as truncated."""
        self._gave_up = True

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        planes = np.frombuffer(self._state[0], np.uint8).reshape(self._shape)
        return draw_level(planes) if self.render_mode == 'rgb_array' else level_arrays.as_text(planes)
