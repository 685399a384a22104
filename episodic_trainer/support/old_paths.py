"""Keeps the module paths of earlier releases importable, because pickles and saved files name them."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import types
from collections.abc import Callable
from typing import Any

_PACKAGE = 'episodic_trainer'

_WITH_OTHER_NAMES = {
    'data.archive': 'support.archive',
    'data.compression': 'support.compression',
    'data.protocols': 'core.protocols',
    'data.pytree': 'core.pytree',
    'data.signatures': 'core.signatures',
    'envs.in_a_row': 'envs.games.in_a_row',
    'envs.open_spiel': 'envs.games.open_spiel',
    'envs.sokoban': 'envs.sokoban.env',
    'functions.chaining': 'functions.chain',
    'networks.activations': 'networks.heads.activations',
    'networks.layers': 'networks.models.layers',
}
"""For each old module, where its names that are not in the public API now live."""

_WITH_PUBLIC_NAMES = """
    agents.best_first agents.copying agents.gumbel agents.learned_model agents.models agents.puct
    agents.shooting agents.simple collection.playing data data.batches data.episodes data.errors
    data.statistics envs.making envs.sokoban_files envs.sokoban_generator formats.reading
    formats.writing functions.dynamics functions.sequences networks.exporting
    replay.limiter replay.mixing replay.remote runs.configs runs.loading runs.reports runs.reports.writing
    runs.sweeps runs.sweeps.results runs.sweeps.sweep trainers.inferring
"""


def moved_names(module: str) -> Callable[[str], Any]:
    """Returns a module's `__getattr__`, which finds what was once defined under the name `module`."""
    new_home = _WITH_OTHER_NAMES.get(module.removeprefix(f'{_PACKAGE}.'))

    def find(name: str) -> Any:
        package = importlib.import_module(_PACKAGE)
        if name in getattr(package, '__all__', ()):  # It has none while it is being imported.
            return getattr(package, name)
        is_submodule = importlib.util.find_spec(f'{module}.{name}') is not None
        if new_home is None or name.startswith('__') or is_submodule:
            raise AttributeError(f"module '{module}' has no attribute '{name}'")
        return getattr(importlib.import_module(f'{_PACKAGE}.{new_home}'), name)

    return find


class OldPathFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports an old path as an empty module that looks its names up in their new places."""

    _paths = frozenset(f'{_PACKAGE}.{path}' for path in [*_WITH_OTHER_NAMES, *_WITH_PUBLIC_NAMES.split()])

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self, is_package=True) if name in self._paths else None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)['__getattr__'] = moved_names(module.__name__)
