"""All that the package uses of gin's private parts, for which gin has no public equivalent."""

from typing import TypeAlias

import gin

Reads: TypeAlias = set[tuple[str, str, str]]
"""The (scope, selector, parameter) of each argument that gin has supplied to a call."""


def read_bindings() -> Reads:
    """Returns what gin has supplied in this process so far."""
    calls = gin.config._OPERATIVE_CONFIG
    return {(scope, selector, name) for (scope, selector), used in calls.items() for name in used}


def original_type(error: Exception) -> type[Exception]:
    """Returns the error's class. gin raises errors again as proxies, whose class derives from it."""
    return next(
        each for each in type(error).__mro__ if getattr(each.__str__, '__module__', '') != 'gin.utils'
    )
