"""Finding the object whose state a function has, so that it can be saved."""

import functools
from typing import Any

from episodic_trainer.core.protocols import Stateful


def state_holder(function: Any) -> Stateful | None:
    """Returns what has a function's state: itself, or what it wraps or is a method of; if anything does."""
    if function is None or isinstance(function, Stateful):
        return function
    if isinstance(function, functools.partial):
        return state_holder(function.func)
    return state_holder(getattr(function, '__self__', getattr(function, '__wrapped__', None)))
