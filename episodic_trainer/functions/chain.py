"""Several functions in one hook."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.hooks import HookGroup


class Chain(HookGroup):
    """Calls each of `functions` on the result of the one before, and saves the state of those with any."""

    def __call__(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        for function in self.functions:
            value = function(value, *args, **kwargs)
        return value


def call_prepare(hook: Callable[[Any], Any], episode: Any) -> Any:
    """Calls a `prepare` hook. In a chain, those after a list of episodes are called on each of them."""
    if type(hook) is not Chain:
        return hook(episode)
    value = episode
    for function in hook.functions:
        if isinstance(value, list) and all(hasattr(each, 'transition_batch') for each in (episode, *value)):
            try:
                value = flat_map(functools.partial(call_prepare, function), value)
            except TypeError as error:
                error.add_note(
                    'In chain(f, g), g gets each episode of a list. To get the list, call g(f(x)).'
                )
                raise
        else:
            value = call_prepare(function, value)
    return value


def flat_map(function: Callable[[Any], Any], episodes: list[Any]) -> list[Any]:
    """Returns in one list all that `function`, which gives an episode or a list, makes of each episode."""
    made: list[Any] = []
    for result in map(function, episodes):
        made += result if isinstance(result, list) else [result]
    return made


@configurable
def chain(*members: Any, functions: Sequence[Callable[..., Any]] = ()) -> Chain:
    """Returns one hook that runs several transforms, `prepare` hooks or batch transforms in order.

    Each function gets the result of the one before. Arguments after the first, such as a batch transform's
    network, go to every function. In a trainer's `prepare`, once a function has returned a list of episodes,
    as `hindsight` does, the later functions are called on each episode. Functions with `get_state` and
    `set_state` are saved with the trainer.

    Args:
        *members: The functions, as in `chain(f, g)` or `chain([f, g])`.
        functions: The functions, if there are no `members`. This is for gin: `chain.functions = [@f, @g]`.
    """
    listed = members[0] if len(members) == 1 and isinstance(members[0], list | tuple) else members
    result = Chain(listed or functions)
    for function in result.functions:
        if not callable(function):
            raise UsageError(f'chain takes functions, but got {function!r}. In gin, write @name.')
    return result
