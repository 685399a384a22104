"""Puzzles as a user writes them, with nothing but Gymnasium's methods."""

import gymnasium
import numpy as np

import episodic_trainer as et


class Pancakes(gymnasium.Env):
    """The action k turns the top k over, and earns −k."""

    def __init__(self, size=5):
        self.observation_space = gymnasium.spaces.Dict(stack=gymnasium.spaces.MultiDiscrete([size] * size))
        self.action_space = gymnasium.spaces.Discrete(size - 1, start=2)
        self.inverse_actions, self.goal = range(2, size + 1), list(range(size))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.stack = list(self.goal)
        while not (options or {}).get('goal') and self.stack == self.goal:
            self.stack = self.np_random.permutation(self.goal).tolist()
        return {'stack': np.array(self.stack)}, {}

    def step(self, action):
        self.stack[:action] = self.stack[:action][::-1]
        solved = self.stack == self.goal
        return {'stack': np.array(self.stack)}, -float(action), solved, False, {'solved': solved}


def sliding(rows=2, columns=3, *, plain=False):
    """A wrapper hides `array_step`."""
    env = et.make_env('episodic_trainer/SlidingPuzzle-v0', kwargs={'rows': rows, 'columns': columns})
    return gymnasium.Wrapper(env) if plain else env


def distances(rows=2, columns=3):
    """Returns each board's distance from the goal, without using the environment."""
    found = {tuple(range(rows * columns)): 0}
    for board in (queue := [*found]):
        blank = board.index(0)
        for place, tile in enumerate(board):
            if abs(place // columns - blank // columns) + abs(place % columns - blank % columns) == 1:
                moved = tuple({0: tile, tile: 0}.get(each, each) for each in board)
                if moved not in found:
                    found[moved] = found[board] + 1
                    queue.append(moved)
    return found
