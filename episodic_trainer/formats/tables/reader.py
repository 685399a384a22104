"""Tables with one row per step: CSV, TSV, JSON Lines and Parquet."""

import functools
import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, check_choice, wrong_value
from episodic_trainer.formats.dataset import Dataset, common_path
from episodic_trainer.formats.io import arrow_arrays
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows import conventions, interleaved
from episodic_trainer.formats.rows.blocks import Rows, ended
from episodic_trainer.formats.rows.columns import Columns, Path, has_borders, normalise, resolve, roles_in
from episodic_trainer.formats.rows.cutter import Alignment, Cutter
from episodic_trainer.formats.tables import sniffer
from episodic_trainer.formats.tables.file_kinds import Delimited, JsonLines, Parquet, RawTable
from episodic_trainer.formats.tables.shared_episodes import ids_rise, join_files
from episodic_trainer.formats.tables.table_file import OPTIONAL_ROLES, LeafType, TableFile
from episodic_trainer.support.imports import import_extra

TITLE = 'tables (CSV, TSV, JSON Lines, Parquet)'
_LINE_BITS = 40  # A value of 'row' holds the line in these bits, and the index of the file above them.


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is Parquet, or text with names above rows of numbers, or lines of JSON objects."""
    try:
        return arrow_arrays.is_parquet(path) or sniffer.open_table(path) is not None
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

    The options from `action_offset` to `max_episode_steps` are those of `Alignment`.

    Args:
        paths: The files, which have the same columns.
        columns: Maps roles to the names of columns, where those are not the usual ones.
        decimal: '.' or ',', for files whose numbers do not show their decimal mark.
        discrete_actions: Whether actions are integers or floats. By default they are integers if they
            are written as such, or if there is one per row and all are whole numbers from 0 up.
    """
    alignment = Alignment(action_offset, reward_offset, closing_row, max_episode_steps)
    if decimal is not None:
        check_choice('decimal', decimal, ('.', ','))
    if not isinstance(discrete_actions, bool | None):
        raise wrong_value('discrete_actions', 'True, False or None', discrete_actions)
    import_extra('pyarrow', 'formats', 'Reading tables')
    root, sources = common_path(paths), _open_sources(paths, columns)
    if not isinstance(sources[0], JsonLines):  # Whose keys are known only when it has been read.
        with blame(sources[0].path):
            resolve(sources[0].names, columns, is_table=True)

    @functools.cache
    def survey() -> list[list[TableFile]]:
        leaves: dict[Path, LeafType] = {}
        files = _survey(sources, columns, decimal, leaves)
        _keep_common_leaves(files, leaves)
        is_typed = all(isinstance(file.source, Parquet) for file in files)
        for path, leaf in leaves.items():
            if path[0] == 'action':
                with blame(files[0].source.path):
                    leaf.settle_actions(discrete_actions, may_guess=not is_typed and path == ('action',))
        if not has_borders(files[0].layout, columns) and not max_episode_steps:
            conventions.report_no_borders(root, is_alone=len(files) == 1)
        return join_files(files, alignment)

    def read() -> Iterator[Episode]:
        for files in survey():
            yield from _episodes(files, columns, alignment)

    kinds = ', '.join(dict.fromkeys(source.format for source in sources))
    return Dataset(root, f'Table ({kinds})', read, max_episode_steps=max_episode_steps)


def _open_sources(paths: list[pathlib.Path], columns: Columns | None) -> list[RawTable]:
    """Opens the files, leaving out logs and summaries that lie beside tables of steps."""
    sources = []
    for path in paths:
        with blame(path):
            source = sniffer.open_table(path)
        if source is None or (isinstance(source, Delimited) and not source.has_header):
            raise DataError(
                f'{path} has no header above rows of numbers in its first {sniffer.MAX_TITLE_LINES} '
                'lines. Name its columns in a line such as: episode,observation_0,action,reward,terminated'
            )
        sources.append(source)
    chosen = [source for source in sources if _may_hold_steps(source, columns)] or sources
    for source in sources:
        if source not in chosen:
            warn(f'{source.path} is left out: it has no observations or actions.')
    return chosen


def _may_hold_steps(source: RawTable, columns: Columns | None) -> bool:
    try:
        return bool(roles_in(source.names) - {'reward'} or resolve(source.names, columns, is_table=True))
    except DataError:
        return False


def _survey(
    sources: list[RawTable], columns: Columns | None, decimal: str | None, leaves: dict[Path, LeafType]
) -> list[TableFile]:
    """Reads every file once, which fills in `leaves`, and returns those that have rows."""
    files = []
    for source in sources:
        with blame(source.path):
            if isinstance(source, JsonLines):
                next(source.blocks([]), None)  # Learns the keys that the first line lacks.
            known = None
            while known != source.names:  # Later lines may bring more.
                known = source.names
                # Columns such as obs_x and obs_y are stacked in the order that they have in the first file.
                order = {normalise(name): index for index, name in enumerate(sources[0].names)}
                names = sorted(known, key=lambda name: order.get(normalise(name), len(order)))
                file = TableFile(source, resolve(names, columns, is_table=True), decimal, leaves)
                file.survey()
        if file.first:
            files.append(file)
        elif len(sources) > 1:
            warn(f'{source.path} has no rows.')
    if not files:
        raise DataError(f'{sources[0].path} has a header but no whole row below it.')
    return files


def _keep_common_leaves(files: list[TableFile], leaves: dict[Path, LeafType]) -> None:
    common = set.intersection(*(set(file.layout) for file in files))
    for file in files:
        for path in sorted(file.layout.keys() - common):
            lacking = next(other.source.path for other in files if path not in other.layout)
            problem = f'{file.source.path} has {"/".join(path)}, but {lacking} has not'
            if path[0] not in OPTIONAL_ROLES:
                raise DataError(f'{problem}. Give the tables the same columns, or read them one by one.')
            if leaves.pop(path, None):
                warn(f'{problem}, so it is left out.')
            del file.layout[path]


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
    if not ids_rise(files):
        blocks = interleaved.regroup(blocks, rows(('episode',)), path)
    cutter, source = Cutter(alignment, where), files[-1].source
    pieces = cutter.cut(blocks)
    if source.cut_at is not None:
        warn(f'{source.where(source.cut_at)}: the file is cut off here. An unfinished episode is left out.')
        pairs = itertools.pairwise(itertools.chain(pieces, [None]))
        pieces = (piece for piece, following in pairs if piece and (following or ended(piece)[-2:].any()))
    return filter(None, map(cutter.build, pieces))
