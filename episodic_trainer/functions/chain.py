"""Several functions in one hook."""

from collections.abc import Callable, Sequence
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.hooks import HookGroup


class Chain(HookGroup):
    """Calls each of `functions` on the result of the one before, and saves the state of those with any."""

    def __call__(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        given = value
        for function in self.functions:
            if isinstance(value, list) and all(hasattr(x, 'transition_batch') for x in (given, *value)):
                value = flat_map(function, value, *args, **kwargs)
            else:
                value = function(value, *args, **kwargs)
        return value


def flat_map(function: Callable[..., Any], episodes: list[Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    """Returns in one list all that `function`, which gives an episode or a list, makes of each episode."""
    made: list[Any] = []
    for episode in episodes:
        result = function(episode, *args, **kwargs)
        made += result if isinstance(result, list) else [result]
    return made


@configurable
def chain(*members: Any, functions: Sequence[Callable[..., Any]] = ()) -> Chain:
    """Composes transforms, `prepare` hooks or batch transforms, from first to last.

    Write `chain(f, g)` or `chain([f, g])`, or in gin `chain.functions = [@f, @g]`. Arguments after the
    first, such as a batch transform's network, go to every function. Once a function has made a list of
    episodes out of one, as `hindsight` does, the later functions are called on each of them.
    """
    listed = members[0] if len(members) == 1 and isinstance(members[0], list | tuple) else members
    result = Chain(listed or functions)
    for function in result.functions:
        if not callable(function):
            raise UsageError(f'chain takes functions, but got {function!r}. In gin, write @name.')
    return result
