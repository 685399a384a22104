"""A game for any number of players, whose results can be worked out by hand."""

import gymnasium as gym
import numpy as np


class Nim(gym.Env):
    """Players take 1 or 2 stones by turns. Whoever takes the last earns 1, and the next player -1."""

    action_space = gym.spaces.Discrete(2, start=1)
    observation_space = gym.spaces.Box(0, 99, (1,), np.float32)

    def __init__(self, n_players=3, stones=7, names=None):
        self.n_players, self.size, self.names = n_players, stones, names or range(n_players)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stones, self.player = self.size, 0
        return self._observe(np.zeros(self.n_players))

    def step(self, action):
        assert 1 <= action <= min(2, self.stones)
        mover, rewards = self.player, np.zeros(self.n_players)
        self.stones, self.player = self.stones - int(action), (mover + 1) % self.n_players
        if not self.stones:
            rewards[[mover, self.player]] = 1, -1
        observation, info = self._observe(rewards)
        return observation, rewards[mover], not self.stones, False, info

    def _observe(self, rewards):
        info = {'player': self.names[self.player], 'action_mask': self.stones >= np.array([1, 2])}
        return np.float32([self.stones]), info | ({'player_rewards': rewards} if self.n_players > 2 else {})


class Race(Nim):
    """Each player moves once, and the larger number wins."""

    def __init__(self):
        super().__init__(2)

    def step(self, action):
        observation, _, _, _, info = super().step(action)
        is_over = info['player'] == 0
        reward = is_over * float(action - (self.size - self.stones - action))
        return observation, reward, is_over, False, info


class Takes:
    """Takes so many stones, or all that are left."""

    def __init__(self, count):
        self.count = count

    def act(self, situation):
        return min(self.count, int(situation.observation[0])), {}
