"""Gin scopes, which give each network of a run bindings of its own: `model/mlp.hidden_sizes = (64,)`."""

import contextlib
from typing import Any

import gin


def current_scope() -> list[str]:
    """Returns the names of the scopes that are open, outermost first, for `in_scope` to open again."""
    return gin.current_scope()


def in_scope(names: list[str]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which exactly these scopes are open."""
    return gin.config_scope(names)


def scope(name: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the bindings of the network `name` hold."""
    return in_scope([name]) if name else contextlib.nullcontext()
