"""The first pass over the tables of a dataset, which settles their columns and dtypes."""

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows.columns import Columns, Path, normalise, resolve
from episodic_trainer.formats.tables.file_kinds import JsonLines, Parquet, RawTable
from episodic_trainer.formats.tables.table_file import LeafType, TableFile


def survey_files(
    sources: list[RawTable], columns: Columns | None, decimal: str | None, discrete_actions: bool | None
) -> list[TableFile]:
    """Reads every file once, and makes them agree on their leaves."""
    leaves: dict[Path, LeafType] = {}
    files = []
    for source in sources:
        with blame(source.path):
            file = _survey_file(source, sources[0], columns, decimal, leaves)
        if file.first:
            files.append(file)
        elif len(sources) > 1:
            warn(f'{source.path} has no rows.')
    if not files:
        raise DataError(f'{sources[0].path} has a header but no whole row below it.')
    common = set.intersection(*(set(file.layout) for file in files))
    for file in files:
        for path in sorted(file.layout.keys() - common):
            lacking = next(other.source.path for other in files if path not in other.layout)
            problem = f'{file.source.path} has {"/".join(path)}, but {lacking} has not'
            if path[0] not in ('agent_info', 'time'):
                raise DataError(f'{problem}. Give the tables the same columns, or read them one by one.')
            if path in leaves:
                warn(f'{problem}, so it is left out.')
            del file.layout[path]
            leaves.pop(path, None)
    is_typed = all(isinstance(file.source, Parquet) for file in files)
    for path, leaf in leaves.items():
        if path[0] == 'action':
            _settle_actions(
                leaf,
                discrete_actions,
                may_guess=not is_typed and path == ('action',),
                what=files[0].source.path,
            )
    return files


def _survey_file(
    source: RawTable,
    first: RawTable,
    columns: Columns | None,
    decimal: str | None,
    leaves: dict[Path, LeafType],
) -> TableFile:
    if isinstance(source, JsonLines):
        next(source.blocks([]), None)  # Learns the keys that the first line lacks.
    while True:
        # Columns such as obs_x and obs_y are stacked in the order that they have in the first file.
        order = {normalise(name): index for index, name in enumerate(first.names)}
        names = sorted(source.names, key=lambda name: order.get(normalise(name), len(order)))
        file = TableFile(source, resolve(names, columns, is_table=True), decimal, leaves)
        file.survey()
        if len(source.names) == len(names):
            return file


def _settle_actions(leaf: LeafType, discrete: bool | None, may_guess: bool, what: object) -> None:
    if discrete and not leaf.is_index and leaf.dtype.kind == 'f':
        raise DataError(f'{what}: discrete_actions is set, but not every action is a whole number from 0 up.')
    # pandas writes 1.0 for 1 in a column with a blank, and spreadsheets write 1 for 1.0.
    if discrete or (discrete is None and may_guess and leaf.is_index and not leaf.shape):
        leaf.dtype = leaf.dtype if leaf.dtype.kind in 'iu' else np.dtype(np.int64)
    elif discrete is not None and leaf.dtype.kind != 'f':
        leaf.dtype = np.dtype(np.float64)
