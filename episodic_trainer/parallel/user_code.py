"""Importing the user's own modules, and giving them to a worker, whose machine may not have them."""

import contextlib
import dataclasses
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pathlib
import re
import sys
import types
import zlib
from typing import Any

from episodic_trainer.config.gin_internals import imported_by_configs
from episodic_trainer.config.module_folders import add_module_folder, path_entry
from episodic_trainer.core.errors import UsageError, suggestion
from episodic_trainer.parallel import variables
from episodic_trainer.parallel.transfer import Deferred
from episodic_trainer.support.imports import gym, is_users_code

_TENSORFLOW = ('tensorflow', 'keras')


def module_name(file: pathlib.Path) -> str:
    """Returns the name by which to import a file. In a package, it begins with the package's."""
    parts = [re.sub(r'\W', '_', file.stem)]
    for folder in file.parents if parts == [file.stem] else ():
        if not (folder.name.isidentifier() and (folder / '__init__.py').is_file()):
            break
        parts.insert(0, folder.name)
    return '.'.join(parts).removesuffix('.__init__')


def import_users_module(name: str, file: str | None = None) -> types.ModuleType:
    """Imports a module that the user has named; with a `file`, from there, whatever else has that name."""
    try:
        return importlib.import_module(name) if file is None else _import_file(name, file)
    except ModuleNotFoundError as error:
        if not f'{name}.'.startswith(f'{error.name}.'):
            raise UsageError(f'{file or name} needs a package that is missing: {error}.') from error
        hint = suggestion(name, [each.stem for each in pathlib.Path().glob('*.py')])
        raise UsageError(
            f"There is no module '{name}', installed or in this folder.{hint} For a file elsewhere, give its "
            'path, as in path/to/my_env.py:make.'
        ) from error


def _import_file(name: str, file: str) -> types.ModuleType:
    path = pathlib.Path(os.path.abspath(os.path.expanduser(file)))
    names = name, f'{name.replace(".", "_")}_{zlib.crc32(bytes(path)):08x}'
    for module in filter(None, map(sys.modules.get, names)):
        if _is_file(getattr(module, '__file__', None), path):
            return module
    root = path.parents[min(name.count('.') + (path.stem == '__init__'), len(path.parents) - 1)]
    add_module_folder(root)
    top = name.partition('.')[0]
    if top != name and _is_inside(_find(top), root / top):
        return importlib.import_module(name)
    for each in names[top != name :]:
        spec = _find(each)  # In a worker, `UserCode` answers.
        if spec is None or _is_file(spec.origin, path):
            break
    if spec is None or not _is_file(spec.origin, path):
        if not path.is_file():
            raise UsageError(f'There is no file {path}. If it has moved, say where it is with --env.')
        importlib.machinery.PathFinder.find_spec(path.stem, [path_entry(path.parent)])  # Names one in a run.
        spec = importlib.util.spec_from_file_location(each, path)
    return _execute(spec)


def _find(name: str) -> Any:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # The module has been made by hand, as `__main__` is.
        return importlib.machinery.ModuleSpec(name, None)


def _is_file(origin: str | None, path: pathlib.Path) -> bool:
    return origin is not None and (origin == str(path) or os.path.realpath(origin) == os.path.realpath(path))


def _is_inside(package: Any, folder: pathlib.Path) -> bool:
    """Says whether the package is that folder's. A worker's stand-in for a namespace names none."""
    places = getattr(package, 'submodule_search_locations', None)
    return places is not None and (not places or any(_is_file(each, folder) for each in places))


def _execute(spec: Any) -> types.ModuleType:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


class UserCode(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Every imported Python module that is not part of an installed package. In a worker, it serves imports.

    Attributes:
        sources: By module name, the file's path and content.
        imports: The modules to import at once, for what they register.
        env_specs: The environments that are registered with Gymnasium, apart from its own.
        folder: The working directory, which the worker enters if its machine has it too.
        carried: The environment variables that the worker sets.
        variables: By module name, the script's too, those that it reads.
    """

    def __init__(self) -> None:
        self.sources: dict[str, tuple[str, bytes]] = {}
        for name, module in list(sys.modules.items()):
            if path := _own_file(name, module):
                with contextlib.suppress(OSError):
                    self.sources[name] = path, pathlib.Path(path).read_bytes()
        imported = [name for name in imported_by_configs() if name in sys.modules]
        self.imports = [name for name in imported if not _needs_tensorflow(name, self.sources, set())]
        specs = gym.registry.values() if 'gymnasium' in sys.modules else ()
        self.env_specs = [_portable(s) for s in specs if not str(s.entry_point).startswith('gymnasium.')]
        self.folder, self.carried = os.getcwd(), variables.carried()
        self.variables = {name: variables.read_by([source]) for name, (_, source) in self.sources.items()}
        if script := _own_file('', sys.modules.get('__main__')):
            with contextlib.suppress(OSError):
                self.variables['__main__'] = variables.read_by([pathlib.Path(script).read_bytes()])

    def differences(self) -> list[str]:
        """In a worker, returns a warning for each variable that differs, of the modules imported so far."""
        imported = [self.variables.pop(name) for name in self.variables.keys() & sys.modules.keys()]
        return [message for expected in imported for message in variables.differences(expected)]

    def install(self) -> None:
        os.environ.update(self.carried)
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        sys.meta_path.insert(0, self)
        sys.meta_path.append(_Namespaces(self.sources))
        for name in self.imports:
            importlib.import_module(name)
        for spec in self.env_specs:
            gym.registry[spec.id] = spec

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self.sources:
            return None
        return importlib.util.spec_from_file_location(name, self.get_filename(name), loader=self)

    def get_filename(self, name: str) -> str:
        return self.sources[name][0]

    def get_data(self, path: str) -> bytes:
        contents = dict(self.sources.values())
        return contents[path] if path in contents else pathlib.Path(path).read_bytes()


@dataclasses.dataclass
class _Namespaces(importlib.abc.MetaPathFinder):
    """Stands in for the folders without an `__init__.py` that hold the user's modules."""

    sources: dict[str, Any]

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_folder = any(each.startswith(f'{name}.') for each in self.sources)
        return importlib.machinery.ModuleSpec(name, None, is_package=True) if is_folder else None


def _own_file(name: str, module: Any) -> str:
    """Returns the module's source file if the module is the user's, and otherwise ''."""
    path = getattr(module, '__dict__', {}).get('__file__')
    if not isinstance(path, str) or name.partition('.')[0] in ('__main__', '__mp_main__', 'episodic_trainer'):
        return ''
    return path if path.endswith('.py') and is_users_code(path) else ''


def _needs_tensorflow(name: str, own: dict[str, Any], seen: set[str]) -> bool:
    """Says whether the module, or one of the user's that it names, holds something of TensorFlow's."""
    module = sys.modules[name]
    homes = {
        each.__name__ if isinstance(each, types.ModuleType) else str(getattr(each, '__module__', ''))
        for each in [module, *vars(module).values()]
    }
    unseen = homes & own.keys() - seen
    seen |= homes
    holds_it = any(home.partition('.')[0] in _TENSORFLOW for home in homes)
    return holds_it or any(_needs_tensorflow(home, own, seen) for home in unseen)


def _portable(spec: Any) -> Any:
    """Defers an entry point that is a class or a function, since most are never used."""
    if not callable(spec.entry_point) and not callable(spec.vector_entry_point):
        return spec
    entry_point = spec.entry_point
    if callable(entry_point):
        entry_point = Deferred(entry_point, f"the environment '{spec.id}'")
    return dataclasses.replace(spec, entry_point=entry_point, vector_entry_point=None)
