"""Several functions in one hook."""

from collections.abc import Callable, Sequence
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Stateful


class Chain:
    """Calls each of `functions` on the result of the one before, and saves the state of those with any."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self.functions = tuple(functions)
        for function in self.functions:
            if not callable(function):
                raise UsageError(f'chain takes functions, but got {function!r}. In gin, write @name.')

    def __call__(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        for function in self.functions:
            value = function(value, *args, **kwargs)
        return value

    def get_state(self) -> dict[str, Any]:
        return {'members': [member.get_state() for member in self._stateful()]}

    def set_state(self, state: dict[str, Any]) -> None:
        members, states = self._stateful(), state['members']
        if len(members) != len(states):
            raise UsageError(
                f'The saved chain had {len(states)} functions with state, but this one has {len(members)}. '
                'Restore it into the chain that it was saved from.'
            )
        for member, own in zip(members, states, strict=True):
            member.set_state(own)

    def _stateful(self) -> list[Any]:
        return [function for function in self.functions if isinstance(function, Stateful)]


@configurable
def chain(*members: Any, functions: Sequence[Callable[..., Any]] = ()) -> Chain:
    """Composes transforms, `prepare` hooks or batch transforms, from first to last.

    Write `chain(f, g)` or `chain([f, g])`, or in gin `chain.functions = [@f, @g]`. Arguments after the
    first, such as a batch transform's network, go to every function.
    """
    listed = members[0] if len(members) == 1 and isinstance(members[0], list | tuple) else members
    return Chain(listed or functions)
