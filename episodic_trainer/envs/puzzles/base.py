"""What the puzzles share. Importing this module imports Gymnasium."""

import abc
from typing import Any, ClassVar

import gymnasium
import numpy as np

from episodic_trainer.core.errors import UsageError, check_choice
from episodic_trainer.envs.array_steps import ArrayStep

_NO_SEED = np.zeros(1, np.int64)


class Puzzle(gymnasium.Env, abc.ABC):
    """A vector of pieces to put in order. It is the observation, and each move earns −1."""

    metadata: ClassVar[dict[str, Any]] = {'render_modes': ['rgb_array', 'ansi'], 'render_fps': 4}  # type: ignore[misc]
    inverse_actions: tuple[int, ...]
    start_option: str
    """The option of `reset` that says where to start."""

    def __init__(self, goal: np.ndarray, n_values: int, render_mode: str | None) -> None:
        self.render_mode = render_mode and check_choice('render_mode', render_mode, ('rgb_array', 'ansi'))
        self.observation_space = gymnasium.spaces.MultiDiscrete([n_values] * len(goal), goal.dtype)
        self.action_space = gymnasium.spaces.Discrete(len(self.inverse_actions))
        self._goal = self._state = goal  # A state is never changed once made.
        self._options: dict[str, Any] = {}

    def start_at(self, options: dict[str, Any]) -> None:
        """Has each `reset` that is given no options use these. `play` gives none."""
        self._options = dict(options)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        options = options or self._options
        for name in options:
            check_choice('An option of reset', name, ('goal', self.start_option))
        if options.get('goal'):
            self._state = self._goal
        elif self.start_option in options:
            self._state = self._read(options[self.start_option])
        else:
            self._state = self._shuffled()
            while np.array_equal(self._state, self._goal):
                self._state = self._shuffled()
        return self._state.copy(), self._info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if action not in range(n_actions := len(self.inverse_actions)):
            raise UsageError(f'An action is a number from 0 to {n_actions - 1}, not {action!r}.')
        self._state = self.array_step(self._state[None], np.array([action], np.int64), _NO_SEED).states[0]
        info = self._info()
        return self._state.copy(), -1.0, info['solved'], False, info

    def _info(self) -> dict[str, Any]:
        return {'solved': self._state.tobytes() == self._goal.tobytes()}

    def clone_state(self) -> bytes:
        return self._state.tobytes()

    def restore_state(self, state: bytes) -> None:
        self._state = np.frombuffer(state, self._goal.dtype).copy()

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return self._picture() if self.render_mode == 'rgb_array' else self._text()

    @property
    @abc.abstractmethod
    def array_step(self) -> ArrayStep: ...

    @abc.abstractmethod
    def _read(self, start: Any) -> np.ndarray:
        """Returns the state that a user's `start_option` stands for."""

    @abc.abstractmethod
    def _shuffled(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _picture(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _text(self) -> str: ...


def are_equal(states: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Says which rows are the goal. Comparing them as strings is many times quicker than `all` is."""
    return np.ascontiguousarray(states).view(f'S{goal.nbytes}')[:, 0] == goal.tobytes()
