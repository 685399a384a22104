"""Gin scopes, which give each network of a run bindings of its own: `model/mlp.hidden_sizes = (64,)`."""

import contextlib
from typing import Any

import gin

current_scope = gin.current_scope
"""Returns the names of the scopes that are open, outermost first, for `in_scope` to open again."""

in_scope = gin.config_scope
"""Given a list of names, returns a context in which exactly those scopes are open."""


def scope(name: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the bindings of the network `name` hold."""
    return in_scope([name]) if name else contextlib.nullcontext()
