"""Finding networks' states wherever a user may point: a run's folder, any checkpoint, or a `save`d file."""

import os
import pathlib
import warnings
from typing import Any

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.runs.folder.checkpoints import FOLDER, KIND, SET_ASIDE, Checkpoints
from episodic_trainer.support.archive import Path, read_archive


def saved_states(path: Path, *, best: bool = False) -> dict[str, dict[str, Any]]:
    """Returns each network's state by its name, which is '' for a lone one. A folder gives its latest."""
    path = pathlib.Path(path)
    if (path / 'network.ckpt').is_file():
        return {'': read_archive(path, 'network')}
    if path.suffix == '.ckpt' and not path.exists():
        others = ', '.join(sorted(each.name for each in path.parent.glob('*.ckpt')))
        raise DataError(f'There is no checkpoint {path}.' + f' Its folder has: {others}.' * bool(others))
    if not path.is_file():
        return saved_part(path, 'networks', best=best)
    if best and not path.name.startswith('best'):
        warnings.warn(
            f"{path} holds one epoch, which is used. For the best, name a run's folder.", stacklevel=1
        )
    try:
        return {'': read_archive(path, 'network')}
    except DataError:
        raise
    except UsageError:  # It is whole, and of another kind.
        return saved_part(path, 'networks')


def saved_state(path: Path, name: str | None = None, *, best: bool = False) -> dict[str, Any]:
    """Returns the one of `saved_states` that has this name, or the only one."""
    states = saved_states(path, best=best)
    if name is None and len(states) == 1:
        return next(iter(states.values()))
    if name not in states:
        if '' in states:
            raise UsageError(f'{path} holds one network, so give no name.')
        raise UsageError(f'{path} holds the networks {list(states)}: name one of them.')
    return states[name]


def saved_part(path: pathlib.Path, part: str, *, best: bool = False) -> Any:
    """Returns a part of a checkpoint, or of the latest or best in a run or in any folder of checkpoints."""
    if path.is_file():
        return read_archive(path, KIND, (part,))
    checkpoints = Checkpoints(path, FOLDER if (path / FOLDER).is_dir() else '')
    return checkpoints.read((part,), best=True) if best else checkpoints.read_latest((part,))


def home_of(path: pathlib.Path) -> pathlib.Path:
    """Returns the folder of the run that `path` is, or is in. For a copy, that is where it lies."""
    folder = path.parent if path.is_file() else path
    is_inner = folder.absolute().name in (FOLDER, SET_ASIDE) and not (folder / FOLDER).is_dir()
    return pathlib.Path(os.path.normpath(folder / '..')) if is_inner else folder
