"""An environment and agents that record the arguments that they were made with."""

import gin
import gymnasium as gym
import numpy as np

import episodic_trainer as et


@gin.configurable
class Rungs(gym.Env):
    """It shows its height for three steps, and pays for each action less the height."""

    action_space = gym.spaces.Box(-1e3, 1e3, ())

    def __init__(self, height=0, width=1):
        self.height, self.observation_space = height, gym.spaces.Box(0, 99, (width,))

    def reset(self, *, seed=None, options=None):
        self.n_steps = 0
        return np.float32([self.height]), {}

    def step(self, action):
        self.n_steps += 1
        return np.float32([self.height]), (float(action) - self.height) / 3, self.n_steps == 3, False, {}


@gin.configurable
class Pusher:
    def __init__(self, force=0.0, n_repeats=1):
        assert force < 100, 'Too strong.'
        self.force, self.repeats = force, range(n_repeats)

    def act(self, situation):
        return np.float32(self.force), {'n_repeats': len(self.repeats)}


@gin.configurable
class Counting:
    """A wrapper with state."""

    def __init__(self, inner):
        self.inner, self.n_moves = inner, 0

    def act(self, situation):
        self.n_moves += 1
        action, info = self.inner.act(situation)
        return action, info | {'n_moves': self.n_moves}

    def get_state(self):
        return {'n_moves': self.n_moves}

    def set_state(self, state):
        self.n_moves = state['n_moves']


def climb(predictor, seed):
    """Pushes as hard as the epoch's number, on rungs that rise once it gains 1."""
    agent = Pusher(et.from_schedule({0: 1.0, 30: 11.0}, by='steps', name='force'))
    height = et.from_curriculum([1, 2, 9], metric='collect/return_mean', advance_at=0.9)
    return et.play(lambda: Rungs(height), agent)
