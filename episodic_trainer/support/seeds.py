"""Seeds derived from seeds, so that no random state has to be carried from one piece of work to the next."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


def derived_seed(*keys: int) -> int:
    """Returns a seed below 2³¹ that depends on all of `keys`."""
    return int(np.random.default_rng(keys).integers(2**31))


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds `random` and `np.random` for users' code that draws from them, and then puts them back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
