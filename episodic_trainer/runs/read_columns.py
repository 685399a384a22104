"""Which columns of a table a run has read, and whether other data has them in the same places."""

import contextlib
import itertools
import os
import pathlib
import warnings

from episodic_trainer.config.active import Arguments
from episodic_trainer.config.bindings import Config
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.formats.rows.columns import Layout, feature, given_roles
from episodic_trainer.formats.tables.reader import first_layout
from episodic_trainer.runs.folder.data_intake import stamp
from episodic_trainer.runs.folder.saved_states import saved_part
from episodic_trainer.support.archive import Path

_COLUMNS = 'open_dataset.columns'


def read_layout(run: Path) -> Layout:
    """Returns what a run's first table shows, if that is unchanged, or else the lists in its config."""
    path = pathlib.Path(run).expanduser()
    with contextlib.suppress(UsageError):  # It had no files, or is from before they were recorded.
        stamps, settings = saved_part(path, 'data')['stamps'], saved_part(path, 'settings')
        needed = {key: text for key, text in settings.items() if key == _COLUMNS or '.' not in key}  # Macros.
        config = Config.from_plain_texts(needed)
        columns = pytree.tree_map(config.expand, config.expand(config.values.get(_COLUMNS)))
        unchanged = itertools.takewhile(lambda x: os.path.isfile(x) and stamp(x) == stamps[x], stamps)
        return first_layout(map(pathlib.Path, unchanged), columns) or {
            (role,): list(names)
            for role, names in given_roles(columns).items()
            if isinstance(names, list | tuple) and '*' not in str(names)
        }
    return {}


def check_columns(run: Path, dataset: Dataset) -> None:
    """Refuses a table that stacks a run's columns in another order, and warns if it stacks others."""
    if not dataset.format.startswith('Table'):
        return
    old = read_layout(run)
    new = first_layout(dataset.files, Arguments(open_dataset).from_config().get('columns'))
    for path, ours in new.items():
        theirs = old.get(path)
        if path[0] not in ('observation', 'action') or not isinstance(theirs, list):
            continue
        now, before = list(map(feature, ours)), list(map(feature, theirs))
        if not isinstance(ours, list) or len(now) != len(before) or now == before:
            continue  # Another size shows in the layers.
        facts = f'{run} read its {"/".join(path)} from {theirs}, but {dataset.path} gives {ours}.'
        if sorted(now) == sorted(before):
            raise UsageError(
                f'{facts} The network would take one column for another. List them in the old order, '
                f'under {path[0]!r} in {_COLUMNS}.'
            )
        warnings.warn(f'{facts} The network takes each for the old column in its place.', stacklevel=1)
