"""Makes public names configurable from gin."""

from typing import TypeVar

import gin

T = TypeVar('T')


def configurable(target: T) -> T:
    """Registers a function or class as `episodic_trainer.<its name>`, keeping its type for checkers."""
    return gin.configurable(module='episodic_trainer')(target)
