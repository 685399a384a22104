"""Each tree's own random numbers. NumPy's generators would cost more to hand over than a whole search."""

import math
from typing import Any

import numpy as np

from episodic_trainer.support.compiled import inner

_MIXERS = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))


@inner
def random_bits(tree: Any) -> np.uint64:
    """SplitMix64."""
    tree.luck += _MIXERS[0]
    bits = (tree.luck ^ (tree.luck >> np.uint64(30))) * _MIXERS[1]
    bits = (bits ^ (bits >> np.uint64(27))) * _MIXERS[2]
    return bits ^ (bits >> np.uint64(31))


@inner
def uniform(tree: Any) -> float:
    """Returns a number between 0 and 1, and never either of them."""
    return ((random_bits(tree) >> np.uint64(12)) + 0.5) / 2.0**52


@inner
def log_gamma_variate(tree: Any, shape: float) -> float:
    """Draws one for `shape + 1` by Marsaglia and Tsang's method, and scales it down."""
    mode = shape + 2 / 3
    while True:
        normal = math.sqrt(-2 * math.log(uniform(tree))) * math.cos(2 * math.pi * uniform(tree))
        cube = (1 + normal / math.sqrt(9 * mode)) ** 3
        if cube > 0 and math.log(uniform(tree)) < normal**2 / 2 + mode * (1 - cube + math.log(cube)):
            return math.log(mode * cube) + math.log(uniform(tree)) / shape
