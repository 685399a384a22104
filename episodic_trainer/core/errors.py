"""The errors that mean "the input is wrong" rather than "the library is broken"."""

import difflib
import functools
import numbers
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


class DataError(UsageError):
    """A file that cannot be read: missing, damaged, of an unknown kind or beyond a limit."""


class DivergenceError(UsageError, FloatingPointError):
    """Training produced NaN or infinity."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the choice closest to `word`, or '' if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ''


def counted(count: int, noun: str) -> str:
    """Returns '1 seed' or '2 seeds'."""
    return f'{count:,} {noun}{"s" * (count != 1)}'


def function_name(function: Any) -> str:
    """Returns what to call a function, a partial or a callable object in a message."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, '__name__', type(function).__name__)


def wrong_value(name: str, expected: str, value: Any, fix: str = '') -> UsageError:
    """Returns the error "<name> must be <expected>, but it is <value>.<fix>"."""
    return UsageError(f'{name} must be {expected}, but it is {value!r:.80}.{fix}')


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int. A whole float passes, because gin reads `1e6` as one."""
    if type(value) is int and value >= minimum:
        return value
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value).is_integer()
    if not whole or value < minimum:
        raise wrong_value(name, f'a whole number of at least {minimum}', value)
    return int(value)


def check_range(name: str, value: Any, low: float = 0.0, high: float = float('inf')) -> float:
    """Returns `value` as a float, which must lie between `low` and `high` inclusive."""
    if not (type(value) is float or isinstance(value, numbers.Real)) or not low <= float(value) <= high:
        bounds = f'of at least {low:g}' if high == float('inf') else f'from {low:g} to {high:g}'
        raise wrong_value(name, f'a number {bounds}', value)
    return float(value)


def check_choice(name: str, value: Any, choices: Iterable[str]) -> str:
    """Returns `value`, which must be one of `choices`."""
    choices = list(choices)
    if value not in choices:
        listed = ', '.join(map(repr, choices))
        raise wrong_value(name, f'one of {listed}', value, suggestion(str(value), choices))
    return value
