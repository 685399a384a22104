"""Small networks and environments whose right answers are known."""

import gymnasium as gym
import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature


class FunctionNetwork:
    """Computes its outputs with a function of the batch, and keeps every call. It ignores masks."""

    def __init__(self, signature, function):
        self.signature, self.function, self.calls = signature, function, []

    def predict(self, inputs, masks=None):
        size = len(self.signature.flatten_inputs(inputs)[0])
        self.signature.flatten_masks(masks, size)
        self.calls.append((inputs, masks))
        return self.function(inputs)


def constant_network(outputs, input_shape=(1,), mask_mode='loss'):
    """Returns a network that always gives `outputs`: a list, or a dict of lists."""
    if isinstance(outputs, dict):
        rows = {name: np.array([row], np.float32) for name, row in outputs.items()}
    else:
        rows = np.array([outputs], np.float32)
    heads = pytree.tree_map(TensorSignature.of_rows, rows)
    signature = NetworkSignature(TensorSignature(input_shape), heads, mask_mode)
    return FunctionNetwork(signature, lambda x: pytree.tree_map(lambda row: row.repeat(len(x), 0), rows))


class Counter(gym.Env):
    """Observes the number of steps taken, always in the same buffer, and earns that number."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)

    def __init__(self, length=3, action_space=None, info=lambda time: {}):
        self.length, self.info = length, info
        self.action_space = gym.spaces.Discrete(3) if action_space is None else action_space
        self.time, self.closed = np.zeros(1), False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time[0] = 0
        return self.time, self.info(0)

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.time, self.time[0], self.time[0] == self.length, False, self.info(int(self.time[0]))

    def close(self):
        self.closed = True


class Graph(gym.Env):
    """Walks from state 0 by `moves[state][action]`: a list of equally likely (state, reward).

    A state without moves is terminal.
    """

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, moves):
        self.moves = moves

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        outcomes = self.moves[self.state][action]
        self.state, reward = outcomes[self.np_random.integers(len(outcomes)) if len(outcomes) > 1 else 0]
        return np.array([self.state], np.float32), reward, self.state not in self.moves, False, {}
