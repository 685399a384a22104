"""Makes public names configurable from gin."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import gin

from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature

T = TypeVar('T')

_IN_RUN, _IN_SWEEP = 'may change when a run resumes', 'may change when a sweep resumes'

MayChange: TypeAlias = Annotated[T, _IN_RUN, _IN_SWEEP]
"""Declares that a parameter may have another value when a run or a sweep resumes: `n: MayChange[int]`."""

MayChangeInRun: TypeAlias = Annotated[T, _IN_RUN]
"""Declares that a parameter may change when a run resumes, but not in a sweep, whose scores it affects."""

_registered: list[Any] = []


def configurable(target: T) -> T:
    """Registers a function or class as `episodic_trainer.<its name>`, keeping its type for checkers."""
    _registered.append(target)
    injecting = gin.configurable(module='episodic_trainer')(target)
    if not inspect.isfunction(target):
        return injecting
    entry = gin.config._INVERSE_REGISTRY[target]
    shortcut = _with_shortcut(target, injecting, entry.selector)
    # So that `@name` in a config is the very function that the package exports.
    entry = entry._replace(wrapper=shortcut)
    gin.config._REGISTRY[entry.selector] = gin.config._INVERSE_REGISTRY[target] = entry
    return cast(T, shortcut)


def changeable_keys(*, in_sweep: bool = False) -> set[str]:
    """Returns each 'Name.parameter' that is declared to be free to change on a resume."""
    mark = _IN_SWEEP if in_sweep else _IN_RUN
    return {
        f'{target.__name__}.{name}'
        for target in _registered
        for name, parameter in inspect.signature(target).parameters.items()
        if mark in getattr(parameter.annotation, '__metadata__', ())
    }


def _with_shortcut(function: Callable[..., Any], injecting: Any, selector: str) -> Callable[..., Any]:
    """Skips gin's wrapper, which costs more than most targets do, where it would change nothing.

    That is outside any scope, when nothing binds the function, and once gin's operative config has recorded
    a call with the same arguments.
    """
    key = ('', selector)
    recorded: dict[Any, Any] = {}  # By the arguments given, the entry of the operative config that saw them.

    @functools.wraps(function)
    def shortcut(*args: Any, **kwargs: Any) -> Any:
        config = gin.config
        if key in config._CONFIG or config._SCOPE_MANAGER.current_scope:
            return injecting(*args, **kwargs)
        call, values = ((len(args), *kwargs), (*args, *kwargs.values())) if kwargs else (len(args), args)
        for value in values:
            if value is config.REQUIRED:
                return injecting(*args, **kwargs)
        if recorded.get(call, False) is not config._OPERATIVE_CONFIG.get(key):
            result = injecting(*args, **kwargs)
            recorded[call] = config._OPERATIVE_CONFIG.get(key, False)
            return result
        try:
            return function(*args, **kwargs)
        except Exception as error:
            context = f"\n  In call to configurable '{function.__name__}' ({function})"
            gin.utils.augment_exception_message_and_reraise(error, context)

    return shortcut


# `core` knows nothing of configs.
configurable(NetworkSignature)
configurable(RunningMoments)
configurable(TensorSignature)
