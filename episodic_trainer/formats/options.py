"""The options of readers and writers, which are their keyword-only parameters."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from episodic_trainer.core.errors import UsageError, suggestion


def option_names(function: Callable[..., Any]) -> list[str]:
    """Returns the options that `function` takes, without those that it fixes as a partial."""
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    return [name for name in inspect.getfullargspec(function).kwonlyargs if name not in fixed]


def check_options(owner: str, given: Iterable[str], known: list[str]) -> None:
    """Refuses an option that is not `known`. `owner` is the subject of the message."""
    for option in given:
        if option not in known:
            raise UsageError(
                f"{owner} has no option '{option}'.{suggestion(option, known)} "
                f'It takes {", ".join(known) or "none"}.'
            )
