"""The folders from which configs import the user's modules.

They may also hold data, or a run that someone sent. So they serve no import of a library's, such as a
try at `import jax`, and a module in a run's folder is named before it runs.
"""

import contextlib
import importlib.machinery
import inspect
import os
import pathlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import IO

from episodic_trainer.support.imports import is_users_code
from episodic_trainer.support.text import printable

_MARK = os.sep + os.curdir  # It ends such an entry of `sys.path`, and so reaches the processes started here.
_ON_BEHALF = (
    'gin.config',
    'gymnasium.envs.registration',
    'episodic_trainer.parallel',
    'episodic_trainer.replay.service',
    'pickle',
    'cloudpickle',
    'multiprocessing',
    'ray._private.serialization',
)
"""The modules that import what a config, an environment's id or a pickle of the user's names."""


_streams: list[IO[str]] = []


@contextlib.contextmanager
def notices_to(stream: IO[str]) -> Iterator[None]:
    """Inside it, modules are named on `stream` instead of standard error."""
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def path_entry(folder: str | pathlib.Path) -> str:
    """Returns the entry for `sys.path` that offers a folder to the user's imports alone."""
    return os.path.abspath(folder) + _MARK


def add_module_folder(folder: pathlib.Path, *, first: bool = False) -> None:
    """Looks for modules there too, after all that is installed; if `first`, before the other such folders."""
    path, entry = os.path.abspath(folder), path_entry(folder)
    if any(os.path.abspath(each) == path and each != entry for each in sys.path):
        sys.path_importer_cache[path] = _Finder(path, serves_libraries=True)  # That is the program's choice.
    elif entry not in sys.path:
        others = [index for index, each in enumerate(sys.path) if first and str(each).endswith(_MARK)]
        sys.path.insert(min(others, default=len(sys.path)), entry)


class _Finder(importlib.machinery.FileFinder):
    def __init__(self, folder: str, *, serves_libraries: bool) -> None:
        super().__init__(
            folder,
            (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
            (importlib.machinery.SourceFileLoader, importlib.machinery.SOURCE_SUFFIXES),
            (importlib.machinery.SourcelessFileLoader, importlib.machinery.BYTECODE_SUFFIXES),
        )
        self._serves_libraries = serves_libraries

    def find_spec(self, name: str, target: ModuleType | None = None) -> importlib.machinery.ModuleSpec | None:
        spec = super().find_spec(name, target)
        if spec is None or not (self._serves_libraries or _is_for_the_user()):
            return None
        for folder in spec.submodule_search_locations or ():
            if is_users_code(folder):
                sys.path_importer_cache[folder] = _Finder(folder, serves_libraries=True)
        if spec.origin and is_users_code(spec.origin) and _is_in_a_run(pathlib.Path(spec.origin)):
            notice = f"Importing {name} from a run's folder: {spec.origin}"
            print(printable(notice), file=_streams[-1] if _streams else sys.stderr, flush=True)
        return spec


def _is_for_the_user() -> bool:
    """Says whether the import under way is in the user's own code, or is made on its behalf."""
    frame = inspect.currentframe()
    while frame is not None:
        module, file = str(frame.f_globals.get('__name__')), frame.f_code.co_filename
        if module != __name__ and not module.startswith(('importlib', '_frozen_importlib')):
            is_own = is_users_code(file) and not file.startswith('<frozen')
            return is_own or f'{module}.'.startswith(tuple(f'{each}.' for each in _ON_BEHALF))
        frame = frame.f_back
    return False


def _is_in_a_run(file: pathlib.Path) -> bool:
    marks = ('config.gin', 'sweep.json', 'best.gin')
    return any(os.path.isfile(folder / mark) for folder in file.parents for mark in marks)


def _find_in(entry: str) -> _Finder:
    if not entry.endswith(_MARK) or not os.path.isdir(entry):
        raise ImportError
    return _Finder(entry.removesuffix(_MARK) or os.sep, serves_libraries=False)


sys.path_hooks.insert(0, _find_in)
for _entry in sys.path:  # A worker or a trial has inherited them.
    if str(_entry).endswith(_MARK):
        sys.path_importer_cache.pop(_entry, None)
