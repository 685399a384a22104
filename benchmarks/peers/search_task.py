"""What the contenders of benchmarks/search.py share, in whichever environment they run."""

import json
import sys
import time
from collections.abc import Callable

import numpy as np

N_SIMULATIONS, N_ENVS = 32, 64
BOARD, N_ACTIONS = (6, 7, 2), 7

# The shapes of the hidden layers' kernels. 'conv' is the network of configs/connect_four.gin.
KERNELS = {
    'mlp': [(84, 128), (128, 128)],
    'conv': [(3, 3, 2, 24), (3, 3, 24, 24), (3, 3, 24, 24), (42 * 24, 64)],
}


def random_layers(network: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns a kernel and a bias for each hidden layer, the value head and the policy head."""
    rng, hidden, layers = np.random.default_rng(0), KERNELS[network], []
    for shape in [*hidden, (hidden[-1][-1], 1), (hidden[-1][-1], N_ACTIONS)]:
        glorot = np.sqrt(2 / (np.prod(shape[:-2]) * sum(shape[-2:])))
        layers.append((np.float32(rng.normal(0, glorot, shape)), np.float32(rng.normal(0, 0.01, shape[-1]))))
    return layers


def serve(predict: Callable, prepare: Callable[[int, int], Callable[[], int]]) -> None:
    """Prints the network's outputs for one input, then plays a round for each line 'SEED N_GAMES' it reads.

    Args:
        predict: From boards and their legal actions to values and policies.
        prepare: From a seed and a number of games to the function that is timed. That plays the games
            and returns how many moves it recorded.
    """
    board = np.random.default_rng(0).integers(2, size=(1, *BOARD)).astype(np.float32)
    outputs = predict(board, np.arange(N_ACTIONS)[None] != 2)
    print(json.dumps(np.concatenate(outputs, axis=None).tolist()), flush=True)
    for line in sys.stdin:
        play = prepare(*map(int, line.split()))
        start = time.process_time()
        n_moves = play()
        print(N_SIMULATIONS * n_moves / (time.process_time() - start), flush=True)
