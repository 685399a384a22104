"""Gin scopes, which give each network of a run bindings of its own: `model/mlp.hidden_sizes = (64,)`."""

import contextlib
import re
from typing import Any

import gin

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import AGENT


def current_scope() -> list[str]:
    """Returns the names of the scopes that are open, outermost first, for `in_scope` to open again."""
    return gin.current_scope()


def in_scope(names: list[str]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which exactly these scopes are open."""
    return gin.config_scope(names)


def check_names(names: Any) -> list[str]:
    """Returns the names of a run's networks. A lone network has the name '', and no scope."""
    valid = isinstance(names, list | tuple) and all(
        isinstance(name, str) and re.fullmatch(r'[A-Za-z_]\w*', name) for name in names
    )
    if not valid or len(set(names)) < len(names) or (names and AGENT not in names):
        raise UsageError(
            f"Experiment.networks must be distinct names, one of them '{AGENT}' for the network that agents "
            f"act on, as in ('{AGENT}', 'model'), but it is {names!r}."
        )
    return list(names) or ['']


def scope(name: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the bindings of the network `name` hold."""
    return in_scope([name]) if name else contextlib.nullcontext()
