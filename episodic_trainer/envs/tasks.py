"""Small tasks that show whether a feature works. Importing this module imports Gymnasium."""

from typing import Any

import gymnasium
import numpy as np

from episodic_trainer.core.errors import check_count


class RecallEnv(gymnasium.Env):
    """A memory task, registered as 'episodic_trainer/Recall-v0'.

    The first observation shows a cue, and the next `delay` are blank. The action on the last of them
    earns 1 if it repeats the cue; all else earns 0. Without memory the mean return is `1 / n_cues`.

    Args:
        delay: The number of steps from the cue to the answer. An episode has `delay + 1` steps.
        n_cues: The number of cues, and of actions. An observation is `[n_cues]`, one-hot or zeros.
    """

    def __init__(self, *, delay: int = 8, n_cues: int = 2) -> None:
        self._delay = check_count('delay', delay)
        self._n_cues = check_count('n_cues', n_cues, minimum=2)
        self.observation_space = gymnasium.spaces.Box(0.0, 1.0, (self._n_cues,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(self._n_cues)
        self._cue = self._time = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(self._n_cues)), 0
        return np.eye(self._n_cues, dtype=np.float32)[self._cue], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._time += 1
        answered = self._time > self._delay
        reward = float(answered and action == self._cue)
        return np.zeros(self._n_cues, np.float32), reward, answered, False, {}
