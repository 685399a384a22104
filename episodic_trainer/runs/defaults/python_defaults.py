"""Giving an `Experiment` that was made in Python the config that the command would have."""

import dataclasses
import glob
import os
from collections.abc import Iterable
from typing import Any

from episodic_trainer.config.active import Arguments, bind, unbind, written_values
from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.config.registry import is_configurable
from episodic_trainer.core import pytree
from episodic_trainer.runs.defaults.clone_defaults import TARGET, leaves_cloning_open
from episodic_trainer.runs.defaults.data_defaults import bind_data_defaults
from episodic_trainer.runs.defaults.described import Described
from episodic_trainer.runs.defaults.saved_defaults import keep_saved_defaults, saved_config
from episodic_trainer.runs.folder.run_folder import RunFolder, settings
from episodic_trainer.support.archive import Path

_PREFIX = 'Experiment.'


def absolute_paths(paths: Iterable[Path]) -> list[str]:
    """Returns data's paths as a config has them, to work from any folder. A Minari id stays as it is."""
    expanded = map(os.path.expanduser, paths)
    return [os.path.abspath(path) if os.path.exists(path) or glob.glob(path) else path for path in expanded]


def takes_defaults(experiment: Described) -> bool:
    """Says whether the files of its data are to decide what it learns."""
    config = Config(values=written_values())
    if any(key.endswith(f'/{TARGET}') for key in config.values) or not leaves_cloning_open(
        config, experiment
    ):
        return False
    has_files = experiment.data is not None and not callable(experiment.data)
    return experiment.data_recipe is not None or (has_files and experiment.signature is None)


def bind_as_command(experiment: Any, base: type, output_dir: Path | None) -> dict[str, Any]:
    """Binds the experiment's arguments and its data's defaults. Returns the arguments that these add.

    `base` is the class that gin knows, of which the experiment's may be a subclass.
    """
    before = written_values()
    arguments = _arguments(experiment, base)
    bind(arguments)
    given = written_values()
    bind_data_defaults(experiment, output_dir, output_dir)
    if output_dir is not None and (saved := saved_config(folder := RunFolder(output_dir))):
        keep_saved_defaults(folder, given)
        unbind(arguments.keys() - before.keys() - settings(saved).keys())  # Earlier releases left them out.
    bound, added = Arguments(base), written_values().keys() - given.keys()
    return {
        field.name: getattr(bound, field.name)
        for field in dataclasses.fields(base)
        if _PREFIX + field.name in added and getattr(experiment, field.name) == field.default
    }


def _arguments(experiment: Any, base: type) -> dict[str, Any]:
    """Returns the seed, and what was given in Python as far as any process can read it from a config."""
    bound, values = Arguments(base), {}
    for field in dataclasses.fields(base):
        value = getattr(experiment, field.name)
        if is_configurable(value) and value.__module__.startswith('episodic_trainer.'):
            written: Any = Reference(f'@{value.__name__}')
        elif all(
            isinstance(leaf, bool | int | float | str | os.PathLike | None) for leaf in pytree.leaves(value)
        ):
            written = pytree.tree_map(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x, value)
        else:
            continue
        if field.name == 'data' and value and not callable(value):
            written = absolute_paths([written] if isinstance(written, str) else written)
        if value != getattr(bound, field.name) or field.name == 'seed':
            values[_PREFIX + field.name] = written
    return values
