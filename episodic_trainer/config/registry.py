"""Makes public names configurable from gin."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import gin

T = TypeVar('T')


def configurable(target: T) -> T:
    """Registers a function or class as `episodic_trainer.<its name>`, keeping its type for checkers."""
    injecting = gin.configurable(module='episodic_trainer')(target)
    if not inspect.isfunction(target):
        return injecting
    entry = gin.config._INVERSE_REGISTRY[target]
    shortcut = _with_shortcut(target, injecting, entry.selector)
    # So that `@name` in a config is the very function that the package exports.
    entry = entry._replace(wrapper=shortcut)
    gin.config._REGISTRY[entry.selector] = gin.config._INVERSE_REGISTRY[target] = entry
    return cast(T, shortcut)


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
