"""Finding out which searches a function plays with, even if it makes them itself."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

_seen: contextvars.ContextVar[dict[str, float] | None] = contextvars.ContextVar('searches', default=None)


@contextlib.contextmanager
def noting_searches(discounts: dict[str, float]) -> Iterator[None]:
    """Inside it, each search of this thread puts its discount into `discounts`, by the name of its class."""
    token = _seen.set(discounts)
    try:
        yield
    finally:
        _seen.reset(token)


def note_search(agent: Any) -> None:
    """Tells whoever is `noting_searches` of an agent, if it is a search with a discount."""
    if (discounts := _seen.get()) is not None and isinstance(getattr(agent, '_discount', None), int | float):
        discounts[type(agent).__name__] = float(agent._discount)
