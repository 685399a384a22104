"""Environments from the user's own Python: a function, a class, or an id that a module registers."""

import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from types import ModuleType
from typing import Any

from episodic_trainer.config.active import Arguments
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, suggestion, wrong_value
from episodic_trainer.envs.games.factories import open_spiel_env, pettingzoo_env
from episodic_trainer.envs.games.open_spiel_boards import best_view
from episodic_trainer.envs.make import is_registered, make_env
from episodic_trainer.parallel.user_code import import_users_module
from episodic_trainer.support.imports import gym

ENTRY_POINT = re.compile(r'([\w.]+):([A-Za-z_][\w./-]*)')

_MAKER_NAME = re.compile(r'(make|create|build|new|get|load)$|(.*_)?(env|environment|game)(_.*)?$|make_')


@configurable
def python_env(
    entry_point: str | None = None, *, file: str | None = None, kwargs: dict[str, Any] | None = None
) -> Any:
    """Returns the environment that a function or a class of your own makes.

    It imports and runs that code, so never take its arguments from a file that you do not trust. A PettingZoo
    `AECEnv` or a `pyspiel.Game` is wrapped as an environment.

    Args:
        entry_point: 'module:function', 'module:Class', or 'module:Id-v0' for an id that the module registers.
        file: The module's file, if it is not installed. It may import its neighbours.
        kwargs: Arguments of the function or class.
    """
    if entry_point is None:
        raise UsageError(
            'python_env.entry_point is not set, and a checkpoint without its config.gin never names code to '
            'run. Name the environment, as in --env my_env.py:make.'
        )
    if not (parts := isinstance(entry_point, str) and ENTRY_POINT.fullmatch(entry_point)):
        raise wrong_value('python_env.entry_point', "a name such as 'my_env:make'", entry_point)
    module, name = import_users_module(parts[1], file), parts[2]
    if not hasattr(module, name) and is_registered(name):
        return make_env(name) if kwargs is None else make_env(name, kwargs=kwargs)
    return _as_env(_call(find_maker(module, name), name, kwargs or {}), name)


def find_maker(module: ModuleType, name: str) -> Callable[..., Any]:
    """Returns the module's function or class of that name."""
    if not hasattr(module, name):
        own = [*_definitions(module), *_registered_by(module)]
        listed = textwrap.shorten(', '.join(own), 200) or 'nothing'
        raise UsageError(f"{_title(module)} has no '{name}'.{suggestion(name, own)} It defines {listed}.")
    if not callable(maker := getattr(module, name)):
        raise UsageError(
            f"'{name}' in {_title(module)} is {maker!r:.60}. Several environments are played at once, so "
            'name a function or a class that makes a new one each time.'
        )
    return maker


def only_maker(module: ModuleType) -> str:
    """Returns the name of the module's one environment. An id stands for the class that it registers."""
    own, ids = _definitions(module), _registered_by(module)
    classes = [each for each in own.values() if _is_env_class(each)]
    bases = {base for each in classes for base in each.__mro__[1:]}
    names = [name for name, each in own.items() if each in classes and each not in bases]
    functions = [name for name, each in own.items() if not inspect.isclass(each) and name != 'main']
    plain = [name for name in functions if not _mismatch(own[name], {})]
    names += [name for name in plain if _MAKER_NAME.match(name)]
    names = [*ids, *(name for name in names if name not in ids.values())] or plain or functions
    if len(names) != 1:
        found = f'several that may: {", ".join(names)}' if names else 'none'
        raise UsageError(
            f'Name the function or class that makes the environment, as in {_title(module)}:'
            f'{names[0] if names else "make"}. The file defines {found}.'
        )
    return names[0]


def _title(module: ModuleType) -> str:
    return getattr(module, '__file__', None) or module.__name__


def _definitions(module: ModuleType) -> dict[str, Any]:
    """Returns the public functions and classes that the module has not merely imported."""
    public = {name: each for name, each in vars(module).items() if callable(each) and name[0] != '_'}
    return {name: x for name, x in public.items() if getattr(x, '__module__', '') == module.__name__}


def _registered_by(module: ModuleType) -> dict[str, str]:
    """Returns, by Gymnasium id, the name of each entry point that is in the module."""
    found = {}
    for id, spec in gym.registry.items():
        entry = spec.entry_point
        if callable(entry):
            entry = f'{getattr(entry, "__module__", "")}:{getattr(entry, "__name__", "")}'
        if (parts := str(entry).partition(':'))[0] == module.__name__:
            found[id] = parts[2]
    return found


def _is_env_class(value: Any) -> bool:
    if not inspect.isclass(value) or issubclass(value, gym.Wrapper):
        return False
    return hasattr(value, 'new_initial_state') or (hasattr(value, 'reset') and hasattr(value, 'step'))


def _mismatch(maker: Callable[..., Any], kwargs: dict[str, Any]) -> str:
    """Says why `maker` cannot be called with these arguments; '' if it can, or if that cannot be told."""
    try:
        inspect.signature(maker).bind(**kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # It is compiled.
        pass
    return ''


def _call(maker: Callable[..., Any], name: str, kwargs: dict[str, Any]) -> Any:
    try:
        return maker(**kwargs)
    except TypeError:  # Only now is it sure that neither gin nor a decorator fills in the arguments.
        if not (mismatch := _mismatch(maker, kwargs)):
            raise
    names = list(inspect.signature(maker).parameters)
    example = (re.findall(r"missing .*'(\w+)'", mismatch) or names or ['name'])[0]
    raise UsageError(
        f"'{name}' cannot be called with {kwargs or 'no arguments'}: {mismatch}. "
        f'It takes {", ".join(names) or "none"}. Give its arguments as in '
        f'--gin_param "python_env.kwargs={{{example!r}: ...}}".'
    )


def _as_env(made: Any, name: str) -> Any:
    pettingzoo, pyspiel = sys.modules.get('pettingzoo'), sys.modules.get('pyspiel')
    if pettingzoo and isinstance(made, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
        return pettingzoo_env(lambda: made, kwargs=None, render_mode=None)
    if pyspiel and isinstance(made, pyspiel.Game):
        return open_spiel_env(made, **Arguments(open_spiel_env).unless_bound(**best_view(made)))
    if isinstance(made, gym.vector.VectorEnv):
        raise UsageError(
            f"'{name}' makes a vector environment. Have it make a single one, of which Experiment.n_envs are "
            'then played at once.'
        )
    if not (hasattr(made, 'reset') and hasattr(made, 'step')) or inspect.isclass(made):
        raise UsageError(
            f"'{name}' must return a Gymnasium environment, a PettingZoo AECEnv or a pyspiel.Game, but it "
            f'returned {made!r:.80}.'
        )
    if missing := [each for each in ('observation_space', 'action_space') if not hasattr(made, each)]:
        raise UsageError(
            f"The environment from '{name}' has no {' or '.join(missing)}. Set both in its __init__, to "
            'spaces from gymnasium.spaces.'
        )
    return made
