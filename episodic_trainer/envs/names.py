"""From what a user calls an environment to the bindings that make it.

Finding a name imports the file or module in it. So names come from the command line, and never from data.
"""

import contextlib
import dataclasses
import difflib
import os
import pathlib
import re
import warnings
from collections.abc import Iterable
from typing import Any

from episodic_trainer.config.bindings import Reference
from episodic_trainer.config.module_folders import add_module_folder
from episodic_trainer.core.choices import ENV_FORMS
from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs.games.open_spiel_boards import best_view
from episodic_trainer.envs.make import is_registered, registered_ids
from episodic_trainer.envs.python_env import ENTRY_POINT, find_maker, only_maker
from episodic_trainer.parallel.user_code import import_users_module, module_name
from episodic_trainer.support.imports import import_extra, is_users_code

ENV = 'Experiment.env'

_FILE = re.compile(r'(.+\.py)(?::([^:]*))?', re.DOTALL)
_VERSION = re.compile(r'([-_]v)\d+$')


@dataclasses.dataclass(frozen=True)
class NamedEnv:
    """An environment as bindings that hold in any folder.

    Attributes:
        bindings: They say which environment it is.
        view: Further bindings, for the observations that are the easiest to learn from.
    """

    bindings: dict[str, Any]
    view: dict[str, Any] = dataclasses.field(default_factory=dict)


def find_env(name: str, *, needs_version: bool = True) -> NamedEnv:
    """Returns the environment that a name in one of the `ENV_FORMS` stands for, without making it.

    Args:
        name: If it has no prefix, Gymnasium is asked first, then OpenSpiel, then PettingZoo.
        needs_version: If false, a Gymnasium id without one stands for the latest.
    """
    prefix, _, rest = name.partition(':')
    if file := _FILE.fullmatch(name):
        return _in_file(file[1], file[2])
    if rest and prefix in ('open_spiel', 'openspiel'):
        return _open_spiel_game(rest)
    if rest and prefix == 'pettingzoo':
        return _pettingzoo_game(rest.replace('.', '/'))
    if not rest and name.startswith('pettingzoo.'):
        return _pettingzoo_game(name.removeprefix('pettingzoo.').replace('.', '/'))
    if rest and re.fullmatch(r'\w+(\.\w+)*', prefix):
        return _in_module(prefix, rest, needs_version)
    if id := _gymnasium_id(name, needs_version):
        return NamedEnv({ENV: id})
    if re.match(r'\w+\(', name) or name in _open_spiel_names():
        return _open_spiel_game(name)
    if name in _pettingzoo_names():
        return _pettingzoo_game(name)
    raise _unknown(name)


def short_name(name: str) -> str:
    """Returns a form of an environment's name that is safe as a folder's."""
    if file := _FILE.fullmatch(name):
        name = f'{pathlib.Path(file[1]).stem}-{file[2] or ""}'
    name = re.sub(r'^(open_?spiel:|pettingzoo[:.](\w+[./])?)', '', name)
    return re.sub(r'\W+', '-', name).strip('-')[:60] or 'env'


def _gymnasium_id(name: str, needs_version: bool) -> str | None:
    if is_registered(name):
        return name
    versions = [id for id in registered_ids() if _VERSION.sub('', id) == name]
    if not versions:
        return None
    latest = max(versions, key=lambda id: (len(id), id))
    if needs_version:
        raise UsageError(f"The environment '{name}' needs its version. Did you mean '{latest}'?")
    warnings.warn(f"'{name}' has no version, so it stands for '{latest}'.", stacklevel=1)
    return latest


def _in_file(text: str, name: str | None) -> NamedEnv:
    path = pathlib.Path(os.path.abspath(os.path.expanduser(text)))
    if not os.path.isfile(path):
        nearby = [os.path.join(os.path.dirname(text), each.name) for each in path.parent.glob('*.py')]
        raise UsageError(f'There is no file {text}.{_near(text, nearby)}')
    module = import_users_module(module_name(path), str(path))
    if not name:
        name = only_maker(module)
    elif hasattr(module, name) or not is_registered(name):
        find_maker(module, name)
    return _python_env(f'{module_name(path)}:{name}', str(path))


def _in_module(source: str, name: str, needs_version: bool) -> NamedEnv:
    add_module_folder(pathlib.Path(), first=True)
    module = import_users_module(source)
    file = getattr(module, '__file__', None)
    file = os.path.abspath(file) if file and is_users_code(file) else None
    if not hasattr(module, name) and (id := _gymnasium_id(name, needs_version)):
        is_plain = file is None or not ENTRY_POINT.fullmatch(f'{source}:{id}')
        return NamedEnv({ENV: f'{source}:{id}'}) if is_plain else _python_env(f'{source}:{id}', file)
    if not name.isidentifier():
        raise UsageError(
            f"Importing {source} registers no environment '{name}'.{_near(name, registered_ids())}"
        )
    find_maker(module, name)
    return _python_env(f'{source}:{name}', file)


def _python_env(entry_point: str, file: str | None) -> NamedEnv:
    bindings = {ENV: Reference('@python_env'), 'python_env.entry_point': entry_point}
    return NamedEnv(bindings | ({'python_env.file': file} if file else {}))


def _open_spiel_game(name: str) -> NamedEnv:
    from episodic_trainer.envs.games.open_spiel import load_game  # It imports Gymnasium.

    name = re.sub(r'\s*([(),=])\s*', r'\1', name)
    view = {f'open_spiel_env.{option}': value for option, value in best_view(load_game(name)).items()}
    return NamedEnv({ENV: Reference('@open_spiel_env'), 'open_spiel_env.game': name}, view)


def _pettingzoo_game(name: str) -> NamedEnv:
    from episodic_trainer.envs.games.petting_zoo import registered_id  # It imports Gymnasium.

    return NamedEnv({ENV: Reference('@pettingzoo_env'), 'pettingzoo_env.game': registered_id(name)})


def _open_spiel_names() -> list[str]:
    with contextlib.suppress(ImportError):
        import pyspiel

        return pyspiel.registered_names()
    return []


def _pettingzoo_names() -> list[str]:
    from episodic_trainer.envs.games.petting_zoo import game_ids  # It imports Gymnasium.

    with contextlib.suppress(ImportError):
        import pettingzoo

        return list(game_ids(pettingzoo.aec_registry | pettingzoo.parallel_registry))
    return []


def _unknown(name: str) -> UsageError:
    games = [*_open_spiel_names(), *(each for each in _pettingzoo_names() if not re.search('[/-]', each))]
    files = [each.name for each in pathlib.Path().glob('*.py')]
    near = f" Did you mean '{name}.py'?" if os.path.isfile(f'{name}.py') else ''
    lines = [f"There is no environment '{name}'.{near or _near(name, [*registered_ids(), *games, *files])}"]
    if re.fullmatch(r'[a-z0-9_/]+(-v\d+)?', name):  # So are games named.
        module, extra = ('pettingzoo',) * 2 if _VERSION.search(name) else ('pyspiel', 'open_spiel')
        try:
            import_extra(module, extra, 'If it is a game, it')
        except UsageError as error:
            lines.append(str(error))
    return UsageError('\n'.join([*lines, f'Give {ENV_FORMS}.']))


def _near(name: str, choices: Iterable[str]) -> str:
    """Is `suggestion` with up to three answers, whatever their case, punctuation and version."""

    def plain(text: str) -> str:
        return re.sub(r'[\W_]|\.py$', '', _VERSION.sub('', text).lower())

    latest = {_VERSION.sub(r'\1', each): each for each in sorted(choices, key=lambda each: (len(each), each))}
    forms = [plain(each) for each in latest.values()]
    close = [plain(name)] if plain(name) in forms else difflib.get_close_matches(plain(name), forms, 3, 0.7)
    found = [repr(each) for form in dict.fromkeys(close) for each in latest.values() if plain(each) == form]
    return f' Did you mean {" or ".join(found[:3])}?' if found else ''
