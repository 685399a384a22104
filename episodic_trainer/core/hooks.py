"""What is inside a hook, which is any function that a user hands in: its state, and its limits."""

import functools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Stateful

_being_saved: set[tuple[int, int]] = set()  # A thread, and the id of a holder that it is asking.


def walk(*hooks: Any) -> Iterator[Any]:
    """Yields the hooks and everything inside them, each object once and before its insides.

    Inside a partial is its function, inside a bound method its object, inside a wrapper its `__wrapped__`,
    and inside a chain its `functions`. A partial's arguments and a closure's variables are not entered.
    """
    seen: dict[int, Any] = {}
    pending = list(reversed(hooks))
    while pending:
        hook = pending.pop()
        if hook is None or id(hook) in seen:
            continue
        seen[id(hook)] = hook
        yield hook
        if isinstance(hook, functools.partial):
            pending.append(hook.func)
        elif isinstance(getattr(hook, 'functions', None), list | tuple):
            pending.extend(reversed(hook.functions))
        else:
            pending.append(getattr(hook, '__self__', getattr(hook, '__wrapped__', None)))


def state_holders(*hooks: Any) -> list[Stateful]:
    """Returns the objects in the hooks that have state of their own, in the order of `walk`."""
    stateful = (each for each in walk(*hooks) if isinstance(each, Stateful))
    return [each for each in stateful if not isinstance(each, HookGroup | type)]


def state_holder(hook: Any) -> Stateful | None:
    """Returns the outermost object in a hook that has `get_state` and `set_state`, if there is one."""
    return next((each for each in walk(hook) if isinstance(each, Stateful)), None)


def max_chunk_steps(hook: Any) -> float:
    """Returns the most training steps that everything in a hook allows between two of its calls."""
    return min((getattr(each, 'max_chunk_steps', None) or math.inf for each in walk(hook)), default=math.inf)


class HookGroup:
    """Several hooks, its `functions`, as one `Stateful` whose state is that of every holder inside them."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self.functions = tuple(functions)

    @functools.cached_property
    def holders(self) -> list[Stateful]:
        """Their `state_holders`."""
        return state_holders(*self.functions)

    def get_state(self) -> dict[str, Any]:
        return {'holders': [_state_of(holder) for holder in self.holders]}

    def set_state(self, state: dict[str, Any]) -> None:
        for holder, own in self.match(state):
            holder.set_state(own)

    def match(self, state: dict[str, Any]) -> list[tuple[Stateful, dict[str, Any]]]:
        """Pairs each holder with its part of a state, and refuses the state of other hooks."""
        if 'members' in state:  # Version 0.1 saved only the hooks that were given bare, with repeats.
            holders = [each for each in self.functions if isinstance(each, Stateful)]
            states = state['members']
        else:
            holders, states = self.holders, state['holders']
        if len(holders) != len(states):
            raise UsageError(
                f'What was saved had {len(states)} functions with state, but this one has {len(holders)}. '
                'Give it the same hooks.'
            )
        return [(holder, own) for holder, own in zip(holders, states, strict=True) if own is not None]


class _CycleError(Exception):
    """A holder was asked for its state while it was giving it."""


def _state_of(holder: Stateful) -> dict[str, Any] | None:
    """Returns `None` for an owner: an object that saves a trainer, to which it has given its own method."""
    key = threading.get_ident(), id(holder)
    if key in _being_saved:
        raise _CycleError
    try:
        _being_saved.add(key)
        return holder.get_state()
    except _CycleError:
        return None
    finally:
        _being_saved.discard(key)
