"""Tables with one row per step: CSV, TSV, JSON Lines and Parquet."""

import functools
import pathlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.data.episodes import Episode
from episodic_trainer.data.errors import DataError, UsageError, check_choice
from episodic_trainer.data.imports import import_extra
from episodic_trainer.formats import conventions, grouping, tables_sniffing
from episodic_trainer.formats.blame import blame
from episodic_trainer.formats.columns import Columns, Path, has_borders, normalise, resolve, roles_in
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.steps import Alignment, Cutter, Rows, ended
from episodic_trainer.formats.tables_file import Leaf, TableFile
from episodic_trainer.formats.tables_sources import Delimited, JsonLines, Parquet, Source

_LINE_BITS = 40  # A value of 'row' holds the line in these bits, and the index of the file above them.


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is Parquet, or text with names above rows of numbers, or lines of JSON objects."""
    try:
        return tables_sniffing.is_parquet(path) or tables_sniffing.open_source(path) is not None
    except Exception:  # Damaged gzip, for one.
        return False


def open_files(
    paths: list[pathlib.Path],
    *,
    columns: Columns | None = None,
    action_offset: int = 0,
    reward_offset: int = 0,
    closing_row: bool = False,
    max_episode_steps: int | None = None,
    decimal: str | None = None,
    discrete_actions: bool | None = None,
) -> Dataset:
    """Opens tables. The first iteration reads them twice, as the last row can change a column's dtype.

    Args:
        paths: The files, which have the same columns.
        columns: Maps roles to the names of columns, where those are not the usual ones.
        action_offset: See `steps.Alignment`, as for the next three.
        reward_offset: Likewise.
        closing_row: Likewise.
        max_episode_steps: Likewise.
        decimal: '.' or ',', for files whose numbers do not show their decimal mark.
        discrete_actions: Whether actions are integers or floats. By default they are integers if they
            are written as such, or if there is one per row and all are whole numbers from 0 up.
    """
    alignment = Alignment(action_offset, reward_offset, closing_row, max_episode_steps)
    if decimal is not None:
        check_choice('decimal', decimal, ('.', ','))
    if not isinstance(discrete_actions, bool | None):
        raise UsageError(f'discrete_actions must be True, False or None, but it is {discrete_actions!r}.')
    import_extra('pyarrow', 'formats', 'Reading tables')
    root, sources = conventions.common_path(paths), _open_sources(paths, columns)
    if not isinstance(sources[0], JsonLines):  # Whose keys are known only when it has been read.
        with blame(sources[0].path):
            resolve(sources[0].names, columns, is_table=True)

    @functools.cache
    def survey() -> list[list[TableFile]]:
        files = _survey(sources, columns, decimal, discrete_actions)
        if not has_borders(files[0].layout, columns) and not max_episode_steps:
            conventions.report_no_borders(root, is_alone=len(files) == 1)
        return _join_files(files)

    def read() -> Iterator[Episode]:
        for files in survey():
            yield from _episodes(files, columns, alignment)

    kinds = ', '.join(dict.fromkeys(source.format for source in sources))
    return Dataset(root, f'Table ({kinds})', read, max_episode_steps=max_episode_steps)


def _open_sources(paths: list[pathlib.Path], columns: Columns | None) -> list[Source]:
    """Opens the files, leaving out logs and summaries that lie beside tables of steps."""
    sources = []
    for path in paths:
        with blame(path):
            source = tables_sniffing.open_source(path)
        if source is None or (isinstance(source, Delimited) and not source.has_header):
            raise DataError(
                f'{path} has no header above rows of numbers in its first {tables_sniffing.MAX_TITLE_LINES} '
                'lines. Name its columns in a line such as: episode,observation_0,action,reward,terminated'
            )
        sources.append(source)
    chosen = [source for source in sources if _may_hold_steps(source, columns)] or sources
    for source in sources:
        if source not in chosen:
            warnings.warn(f'{source.path} is left out: it has no observations or actions.', stacklevel=2)
    return chosen


def _may_hold_steps(source: Source, columns: Columns | None) -> bool:
    try:
        return bool(
            roles_in(source.names) & {'observation', 'action'}
            or resolve(source.names, columns, is_table=True)
        )
    except DataError:
        return False


def _survey(
    sources: list[Source], columns: Columns | None, decimal: str | None, discrete_actions: bool | None
) -> list[TableFile]:
    """Reads every file once, and makes them agree on their leaves."""
    leaves: dict[Path, Leaf] = {}
    files = []
    for source in sources:
        with blame(source.path):
            file = _survey_file(source, sources[0], columns, decimal, leaves)
        if file.first:
            files.append(file)
        elif len(sources) > 1:
            warnings.warn(f'{source.path} has no rows.', stacklevel=2)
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
                warnings.warn(f'{problem}, so it is left out.', stacklevel=2)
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
    source: Source, first: Source, columns: Columns | None, decimal: str | None, leaves: dict[Path, Leaf]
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


def _settle_actions(leaf: Leaf, discrete: bool | None, may_guess: bool, what: object) -> None:
    if discrete and not leaf.is_index and leaf.dtype.kind == 'f':
        raise DataError(f'{what}: discrete_actions is set, but not every action is a whole number from 0 up.')
    # pandas writes 1.0 for 1 in a column with a blank, and spreadsheets write 1 for 1.0.
    if discrete or (discrete is None and may_guess and leaf.is_index and not leaf.shape):
        leaf.dtype = leaf.dtype if leaf.dtype.kind in 'iu' else np.dtype(np.int64)
    elif discrete is not None and leaf.dtype.kind != 'f':
        leaf.dtype = np.dtype(np.float64)


def _join_files(files: list[TableFile]) -> list[list[TableFile]]:
    """Groups the files between which an episode runs on, as when a writer splits by size."""
    groups = [[files[0]]]
    for file in files[1:]:
        before = groups[-1][-1]
        is_over = before.source.cut_at or any(
            before.last.get(role) for role in ('terminated', 'truncated', 'end', 'closes')
        )
        if 'step' in file.first:
            runs_on = file.first['step'] == before.last['step'] + 1
        else:  # Files of one episode each may all call it 0.
            runs_on = groups[-1][0].ids.first != before.ids.last or file.ids.first != file.ids.last
        if runs_on and not is_over and file.ids.first == before.ids.last:
            groups[-1].append(file)
        else:
            groups.append([file])
    return groups


def _episodes(files: list[TableFile], columns: Columns | None, alignment: Alignment) -> Iterator[Episode]:
    def where(row: Any) -> str:
        return files[row >> _LINE_BITS].source.where(row % (1 << _LINE_BITS))

    def rows(roles: tuple[str, ...] | None = None) -> Iterator[Rows]:
        for index, file in enumerate(files):
            with blame(file.source.path):
                for block in file.rows(roles):
                    yield {**block, 'row': block['row'] + (index << _LINE_BITS)}

    path, layout = files[0].source.path, files[0].layout
    blocks = conventions.watch_flags(rows(), layout, columns, alignment, path)
    if not all(file.ids.rises for file in files) and (
        last := grouping.last_rows(block['episode'] for block in rows(('episode',)))
    ):
        blocks = grouping.regroup(blocks, last, path)
    cutter, source = Cutter(alignment, where), files[-1].source
    if source.cut_at is None:
        yield from cutter.episodes(blocks)
        return
    warnings.warn(
        f'{source.where(source.cut_at)}: the file is cut off here. An unfinished episode is left out.',
        stacklevel=2,
    )
    waiting = None
    for following in cutter.cut(blocks):
        if waiting and (episode := cutter.build(waiting)):
            yield episode
        waiting = following
    if waiting and ended(waiting)[-2:].any() and (episode := cutter.build(waiting)):
        yield episode
