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
    """Skips gin's wrapper, which costs more than most targets do, whenever it would change nothing.

    That is when nothing binds the function in this scope, and gin's operative config already records a
    call with the same arguments.
    """
    recorded: dict[tuple[Any, ...], Any] = {}

    @functools.wraps(function)
    def shortcut(*args: Any, **kwargs: Any) -> Any:
        config = gin.config
        scope = config.current_scope_str()
        key, call = (scope, selector), (scope, len(args), *kwargs)
        if config._get_bindings(selector) if scope else key in config._CONFIG:
            return injecting(*args, **kwargs)
        is_new = recorded.get(call, False) is not config._OPERATIVE_CONFIG.get(key)
        for value in (*args, *kwargs.values()) if kwargs else args:
            is_new |= value is config.REQUIRED
        if is_new:
            result = injecting(*args, **kwargs)
            recorded[call] = config._OPERATIVE_CONFIG.get(key, False)
            return result
        try:
            return function(*args, **kwargs)
        except Exception as error:
            where = f" in scope '{scope}'" if scope else ''
            context = f"\n  In call to configurable '{function.__name__}' ({function}){where}"
            gin.utils.augment_exception_message_and_reraise(error, context)

    return shortcut
