"""The folders from which configs import the user's modules.

They may also hold data, or a run that someone sent. So they serve no import of a library's, such as a
try at `import jax`, and a module in a run's folder is named before it runs.
"""

import contextlib
import dis
import importlib.machinery
import importlib.util
import inspect
import os
import pathlib
import sys
import warnings
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import IO

from episodic_trainer.support.imports import is_users_code
from episodic_trainer.support.text import printable

_MARK = (os.sep + os.curdir) * 3
"""It ends such an entry of `sys.path` and no other, and so reaches the processes started here."""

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


def warn_if_hidden(name: str) -> None:
    """Says so if a config's `import name` would pass over a module of the user's for an installed one."""
    name = name.partition('.')[0]
    folders = [each.removesuffix(_MARK) for each in map(str, sys.path) if each.endswith(_MARK)]
    files = [os.path.join(folder, name + end) for folder in folders for end in ('.py', '/__init__.py')]
    own = [os.path.realpath(file) for file in files if os.path.isfile(file)]
    try:
        spec = importlib.util.find_spec(name) if own else None
    except ValueError:  # The module has been made by hand.
        return
    if spec is None or spec.origin is None or os.path.realpath(spec.origin) in own:
        return
    if not (spec.has_location and is_users_code(spec.origin)):
        warnings.warn(
            f"'import {name}' takes the installed module ({spec.origin}), and not {own[0]}. To use yours, "
            'rename it, or put its folder in PYTHONPATH.',
            stacklevel=1,
        )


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
        is_in_a_run = spec.origin and is_users_code(spec.origin) and _is_in_a_run(pathlib.Path(spec.origin))
        if is_in_a_run and any(_is_in(frame, 'episodic_trainer') for frame in _importers()):
            notice = f'Importing {name} from {spec.origin}'
            print(printable(notice), file=_streams[-1] if _streams else sys.stderr, flush=True)
        return spec


def _importers() -> Iterator[FrameType]:
    """Yields the calls that have led to the import under way, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if not _is_in(frame, __name__, 'importlib', '_frozen_importlib', '_frozen_importlib_external'):
            yield frame
        frame = frame.f_back


def _is_in(frame: FrameType, *packages: str) -> bool:
    return f'{frame.f_globals.get("__name__")}.'.startswith(tuple(f'{each}.' for each in packages))


def _is_for_the_user() -> bool:
    """Says whether the user's code makes the import, or has a library look up a name, as a pickle's."""
    for depth, frame in enumerate(_importers()):
        code = frame.f_code
        if not depth and _is_in(frame, *_ON_BEHALF):
            return True
        if is_users_code(code.co_filename) and not code.co_filename.startswith('<frozen'):
            return True
        is_statement = code.co_code[frame.f_lasti] == dis.opmap['IMPORT_NAME']
        if is_statement or code.co_name == '<module>' or _is_in(frame, 'episodic_trainer'):
            return False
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
