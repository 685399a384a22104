"""The compiled targets, for a process that has Numba anyway, as any with rows in a buffer does."""

import functools
import sys
from typing import Any


def loaded_kernels() -> Any:
    """Returns the module `kernels`; `None` if that would mean importing Numba."""
    return imported_kernels() if 'numba' in sys.modules else None


@functools.cache
def imported_kernels() -> Any:
    """Returns the module `kernels`."""
    from episodic_trainer.functions import kernels

    return kernels
