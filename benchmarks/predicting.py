"""Times the int8 predictor against the float32 one, by turns, on convolutional networks.

Usage: python benchmarks/predicting.py [conv] [connect_four] [connect_four_strong] [sokoban] [boxoban]

`conv` is the network of training.py, and the others have the layers of their configs. The weights are random.
How much int8 gains depends on whether the processor has instructions for 8-bit dot products.
"""

import functools
import pathlib
import re
import sys

import numpy as np
from timing import Work, race

import episodic_trainer as et

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / 'configs'))
from boxoban_parts import board_resnet

HEADS = {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((4,))}
CASES = {
    'conv': ((10, 10, 7), et.convnet),
    'connect_four': ((6, 7, 2), functools.partial(et.convnet, n_layers=3, n_filters=24, hidden_sizes=(64,))),
    'connect_four_strong': ((6, 7, 2), functools.partial(et.resnet, n_blocks=3, n_filters=32)),
    'sokoban': ((8, 8, 4), functools.partial(et.convnet, n_layers=3, n_filters=32)),
    'boxoban': ((10, 10, 4), board_resnet),
}
ROUNDS = 15


def calls(predictor: et.Predictor, rows: np.ndarray) -> Work:
    count = 3 + 64 // len(rows)
    return lambda: [predictor.predict(rows) for _ in range(count)], count


def compare(name: str) -> None:
    (shape, model_fn), rng = CASES[name], np.random.default_rng(0)
    model_fn = functools.partial(model_fn, output_activation={'value': 'tanh', 'policy': 'softmax'})
    signature = et.NetworkSignature(et.TensorSignature(shape), HEADS)
    network = et.KerasNetwork(signature, model_fn=model_fn, seed=0)
    network.params = [each if each.any() else 0.02 * rng.random(each.shape) for each in network.params]
    boards = (rng.random((128, *shape)) < 0.3).astype(np.float32)
    in_int8 = functools.partial(network.predictor, precision='int8', inputs=boards)
    exact, rough = network.predictor(), in_int8()
    for size in (64, 1):
        rows = boards[:size]
        race(
            f'{name}, batches of {size} in int8', calls(rough, rows), {'float32': calls(exact, rows)}, ROUNDS
        )
    race(f'{name}, making and checking it', (in_int8, 1), {'float32': (network.predictor, 1)}, 3)


if __name__ == '__main__':
    if (cpu := pathlib.Path('/proc/cpuinfo')).exists():
        found = set(re.findall(r'\b(?:avx\w*_vnni|amx_int8|asimddp|i8mm)\b', cpu.read_text()))
        print(f'Instructions for 8-bit dot products: {", ".join(sorted(found)) or "none"}')
    for name in sys.argv[1:] or CASES:
        compare(name)
