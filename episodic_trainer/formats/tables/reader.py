"""Tables with one row per step: CSV, TSV, Excel, JSON, Parquet and Feather."""

import contextlib
import functools
import itertools
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, check_choice
from episodic_trainer.formats.dataset import Dataset, common_path
from episodic_trainer.formats.inventory import brief, warn_left_out
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows import conventions, interleaved, leaks
from episodic_trainer.formats.rows.blocks import Rows, ended
from episodic_trainer.formats.rows.columns import (
    Columns,
    Layout,
    Path,
    check_alike,
    given_roles,
    has_borders,
    roles_in,
    used_names,
)
from episodic_trainer.formats.rows.cutter import Alignment, Cutter
from episodic_trainer.formats.rows.demonstrations import report_no_rewards, resolve
from episodic_trainer.formats.rows.names import later_twins, normalise
from episodic_trainer.formats.rows.times import DATE_ORDERS, Times, holds_times
from episodic_trainer.formats.rows.usage import ColumnUsage
from episodic_trainer.formats.tables import sniffer
from episodic_trainer.formats.tables.action_words import ActionWords
from episodic_trainer.formats.tables.file_kinds import Parquet, RawTable
from episodic_trainer.formats.tables.json_tables import JsonLines
from episodic_trainer.formats.tables.shared_episodes import ids_rise, join_files
from episodic_trainer.formats.tables.table_file import OPTIONAL_ROLES, LeafType, TableFile
from episodic_trainer.support.imports import import_extra

TITLE = 'tables (CSV, TSV, .xlsx, JSON, Parquet, Feather)'
_LINE_BITS = 40  # A value of 'row' holds the line in these bits, and the index of the file above them.
_SMALL_FILE_BYTES = 1 << 16
_MAX_KEPT_BYTES = 32 << 20
"""Small files of this size in all are parsed only once, as opening one costs more than its rows do."""

detect = sniffer.is_table


def open_files(
    paths: list[pathlib.Path],
    *,
    columns: Columns | None = None,
    action_offset: int = 0,
    reward_offset: int = 0,
    closing_row: bool = False,
    max_episode_steps: int | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    discrete_actions: bool | None = None,
    action_words: Sequence[str] | None = None,
) -> Dataset:
    """Opens tables. The first iteration reads them twice, as the last row can change a column's dtype.

    The options from `action_offset` to `max_episode_steps` are those of `Alignment`.

    Args:
        paths: The files, which have the same columns.
        columns: Maps roles to the names of columns, where those are not the usual ones.
        decimal: '.' or ',', for files whose numbers do not show their decimal mark.
        date_order: 'dmy', 'mdy' or 'ymd', for dates such as 01/02/2026 that do not show it.
        discrete_actions: Whether actions are integers or floats. By default they are integers if they
            are written as such, or if there is one per row and all are whole numbers from 0 up.
        action_words: For actions that are words, the word of action 0, 1 and so on. By default they are
            those that occur in any of the files, in sorted order.
    """
    alignment = Alignment(action_offset, reward_offset, closing_row, max_episode_steps)
    if decimal is not None:
        check_choice('decimal', decimal, ('.', ','))
    if date_order is not None:
        check_choice('date_order', date_order, DATE_ORDERS)
    import_extra('pyarrow', 'formats', 'Reading tables')
    left_out: dict[pathlib.Path, str] = {}
    root, sources = common_path(paths), _open_sources(paths, columns, left_out)
    times, usage, words = Times(date_order), ColumnUsage(), ActionWords(action_words)
    if not isinstance(sources[0], JsonLines):  # Whose keys are known only when it has been read.
        with blame(sources[0].path):
            usage.update(resolve(sources[0].names, columns, is_table=True), sources[0].names, {})

    @functools.cache
    def survey() -> list[list[TableFile]]:
        leaves: dict[Path, LeafType] = {}
        reasons: dict[str, str] = {}
        files = _survey(sources, columns, decimal, leaves, times, words, reasons)
        words.settle()
        if words.numbers and len(used_names(files[0].layout, 'action')) > 1:
            raise DataError('action_words is set, but the action has several columns.')
        empty = dict.fromkeys((source.path for source in sources), 'no rows')
        for file in files:
            empty.pop(file.source.path, None)
        warn_left_out(empty)
        left_out.update(empty)
        conventions.report_unread_rewards(reasons, columns, root)
        reasons |= _keep_common_leaves(files, leaves)
        report_no_rewards(files[0].layout, columns, root)
        usage.update(files[0].layout, dict.fromkeys([*files[0].source.names, *reasons]), reasons)
        is_typed = all(isinstance(file.source, Parquet) for file in files)
        for path, leaf in leaves.items():
            if path[0] == 'action':
                with blame(files[0].source.path):
                    leaf.settle_actions(discrete_actions, may_guess=not is_typed and path == ('action',))
        if not has_borders(files[0].layout, columns) and not max_episode_steps:
            conventions.report_no_borders(root, is_alone=len(files) == 1)
        return join_files(files, alignment)

    def read() -> Iterator[Episode]:
        runs = survey()
        episodes = itertools.chain.from_iterable(
            _episodes(files, columns, alignment, times) for files in runs
        )
        for episode in leaks.watch(episodes, runs[0][0].layout, columns, root):
            episode.action_space_size = len(words.numbers) or None
            yield episode

    kinds = ', '.join(dict.fromkeys(source.format for source in sources))
    return Dataset(
        root,
        f'Table ({kinds})',
        read,
        max_episode_steps=max_episode_steps,
        left_out_files=left_out,
        columns=usage.used,
        left_out_columns=usage.left_out,
        action_words=words.numbers,
    )


def first_layout(paths: Iterable[pathlib.Path], columns: Columns | None) -> Layout:
    """Returns the layout of the first table of steps, which sets the order for all; empty without one."""
    for path in itertools.takewhile(detect, paths):
        with contextlib.suppress(DataError):
            for source in sniffer.open_tables(path, columns):
                if _may_hold_steps(source, columns):
                    return resolve(source.names, columns, is_table=True)
    return {}


def _open_sources(
    paths: list[pathlib.Path], columns: Columns | None, left_out: dict[pathlib.Path, str]
) -> list[RawTable]:
    """Opens the files. Logs and summaries that lie beside tables of steps are added to `left_out`."""
    sources: list[RawTable] = []
    for path in paths:
        with blame(path):
            sources += sniffer.open_tables(path, columns)
    chosen = [source for source in sources if _may_hold_steps(source, columns)] or sources
    kept = set(map(id, chosen))
    left_out |= {source.path: 'no observations or actions' for source in sources if id(source) not in kept}
    warn_left_out(left_out)
    return chosen


def _may_hold_steps(source: RawTable, columns: Columns | None) -> bool:
    try:
        return bool(roles_in(source.names) - {'reward'} or resolve(source.names, columns, is_table=True))
    except DataError:
        return False


def _survey(
    sources: list[RawTable],
    columns: Columns | None,
    decimal: str | None,
    leaves: dict[Path, LeafType],
    times: Times,
    words: ActionWords,
    reasons: dict[str, str],
) -> list[TableFile]:
    """Reads every file once, and returns those that have rows.

    It fills in `leaves`, `times` and `words`, and the `reasons` for which columns are left out.
    """

    @functools.cache
    def layout_of(names: tuple[str, ...]) -> Layout:
        # Columns such as obs_x and obs_y are stacked in the order that they have in the first file.
        later = later_twins(sources[0].names)
        order = {normalise(name): index for index, name in enumerate(sources[0].names) if name not in later}
        ordered = sorted(names, key=lambda name: order.get(normalise(name), len(order)))
        layout = resolve(ordered, columns, is_table=True)
        if layout.get(('step',)) == 't' and _column_of_dates(sources[0], ['t']):
            layout['time',] = layout.pop(('step',))
        if ('step',) in layout and (unused := used_names(layout, 'time')):
            reasons.update(dict.fromkeys(unused, 'the step orders the rows'))
            del layout['time',]
        elif not layout.keys() & {('step',), ('time',)} and 'time' not in given_roles(columns):
            extras = [leaf for path, leaf in layout.items() if path[0] == 'agent_info']
            unnamed = [name for name in names if not normalise(name)]  # As a pandas index is.
            times.guessed = times.guessed or _column_of_dates(sources[0], extras + unnamed)
            layout |= {('time',): times.guessed} if times.guessed in names else {}
        return layout

    files, unordered = [], []
    room = _MAX_KEPT_BYTES
    for source in sources:
        with blame(source.path):
            size = source.text_size()
            keep = size is not None and size <= min(room, _SMALL_FILE_BYTES)
            room -= size if size and keep else 0
            if isinstance(source, JsonLines):
                next(source.blocks([]), None)  # Learns the keys that the first line lacks.
            known = None
            while known != source.names:  # Later lines may bring more.
                known = source.names
                layout = layout_of(tuple(known))
                file = TableFile(source, dict(layout), decimal, leaves, times, words)
                file.survey(keep=keep)
        if file.first:
            files.append(file)
            reasons |= source.unread
            lost = {path: leaf for path, leaf in layout.items() if path not in file.layout}
            reasons |= dict.fromkeys(used_names(lost), 'not numbers')
            if not times.guessed and ('time',) in lost:
                reasons |= dict.fromkeys(used_names(lost, 'time'), 'not a number or a date in every row')
                unordered.append((source.path, brief(map(repr, used_names(lost, 'time')))))
    for path, names in unordered[:1]:
        warn(
            f'{path}: {names} is not a number or a date of one kind in every row, so the rows keep the '
            "file's order. Write dates as 2026-01-31 14:05:00 or, if the rows are in order, set "
            "columns={'time': None}."
        )
    if not files:
        raise DataError(f'{sources[0].path} has a header but no whole row below it.')
    return files


def _column_of_dates(source: RawTable, candidates: Sequence[object]) -> str | None:
    """Returns the first column that is among `candidates` and holds dates."""
    names = [name for name in source.names if name in candidates]
    block = next(source.blocks(names), None) if names else None
    return next((name for name in names if block and holds_times(block.column(name))), None)


def _keep_common_leaves(files: list[TableFile], leaves: dict[Path, LeafType]) -> dict[str, str]:
    """Makes the files' layouts agree, and returns why that leaves out some columns."""
    common = set.intersection(*(set(file.layout) for file in files))
    dropped: dict[str, str] = {}
    for file in files:
        for path in sorted(file.layout.keys() - common):
            if path[0] not in OPTIONAL_ROLES:
                lacking = next(other.source.path for other in files if path not in other.layout)
                raise DataError(
                    f'{file.source.path} has {"/".join(path)}, but {lacking} has not. Give the tables the '
                    'same columns, or read them one by one.'
                )
            leaves.pop(path, None)
            dropped |= dict.fromkeys(used_names({path: file.layout.pop(path)}), 'not in every file')
        check_alike(files[0].layout, file.layout, files[0].source.path, file.source.path)
    if dropped:
        root = common_path([file.source.path for file in files])
        warn(f'{root}: not every table has {brief(map(repr, dropped))}, so it is left out.')
    return dropped


def _episodes(
    files: list[TableFile], columns: Columns | None, alignment: Alignment, times: Times
) -> Iterator[Episode]:
    def where(row: Any) -> str:
        return files[row >> _LINE_BITS].source.where(row % (1 << _LINE_BITS))

    def rows(roles: tuple[str, ...] | None = None) -> Iterator[Rows]:
        for index, file in enumerate(files):
            with blame(file.source.path):
                for block in file.rows(roles):
                    yield {**block, 'row': block['row'] + (index << _LINE_BITS)}

    path, layout = files[0].source.path, files[0].layout
    blocks = conventions.watch_flags(rows(), layout, columns, alignment, path)
    blocks = conventions.watch_rewards(blocks, layout, columns, path)
    streams: Iterable[Iterable[Rows]] = [blocks]
    if ('env',) in layout and (ends := interleaved.env_ends(rows(('env', 'episode', 'action')))):
        by_env = interleaved.split_envs(blocks, ends, path)
        has_ids = ('episode',) in layout
        streams = (interleaved.regroup(each, each, path) if has_ids else each for each in by_env)
    elif not ids_rise(files):
        streams = [interleaved.regroup(blocks, rows(('episode',)), path)]
    cutter, source = Cutter(alignment, where, times), files[-1].source
    if source.cut_at is not None:
        warn(f'{source.where(source.cut_at)}: the file is cut off here. An unfinished episode is left out.')
    for pieces in map(cutter.cut, streams):
        if source.cut_at is not None:
            pairs = itertools.pairwise(itertools.chain(pieces, [None]))
            pieces = (piece for piece, later in pairs if piece and (later or ended(piece)[-2:].any()))
        yield from filter(None, map(cutter.build, pieces))
