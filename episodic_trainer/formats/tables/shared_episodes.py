"""Finds the tables that share episodes, as when a writer starts a new file every so many rows.

An id may come back in a later file because its episode goes on there, or because that file counts its
own episodes from 0. Files are joined only where their rows show the first.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows.blocks import END_FLAGS, Rows, ended
from episodic_trainer.formats.rows.cutter import Alignment
from episodic_trainer.formats.rows.interleaved import id_rank, rows_by_id
from episodic_trainer.formats.tables.table_file import TableFile

FileRun: TypeAlias = list[TableFile]
"""Files that are read as one table."""

_MARKS = ('episode', 'step', 'start', *END_FLAGS, 'action', 'reward')


def join_files(files: list[TableFile], alignment: Alignment) -> list[FileRun]:
    """Groups surveyed files, in order, so that no episode is known to span two groups."""
    runs = [[files[0]]]
    for file in files[1:]:
        if _runs_on(runs[-1], file):
            runs[-1].append(file)
        else:
            runs.append([file])
    ends = [id_ for file in files for id_ in (file.ids.first, file.ids.last)]
    rises = ids_rise(files) and all(a[-1].ids.last != b[0].ids.first for a, b in itertools.pairwise(runs))
    has_one_id = len(set(ends)) == 1 and all(file.ids.rises for file in files)
    if len(runs) == 1 or rises or has_one_id:  # This saves reading the ids again.
        return runs
    joiner = _Joiner()
    for run in runs:
        joiner.add(run, _pieces(run, alignment))
    joiner.close({})
    if joiner.doubts:
        id_, file = joiner.doubts[0]
        warn(
            f'{file.source.path}: episode {id_} has not ended, and its id comes back in a later '
            'file, but nothing shows that it goes on there. The parts are read as separate episodes. If they '
            "are one, add a step column that counts each episode's rows, or put them in one file; if not, "
            'give each episode an id of its own or an end flag.'
        )
    return joiner.runs


def ids_rise(files: list[TableFile]) -> bool:
    """Says whether episode ids never fall, within the files or from one to the next."""
    return all(file.ids.rises for file in files) and all(
        before.ids.last is None or id_rank(before.ids.last) <= id_rank(after.ids.first)
        for before, after in itertools.pairwise(files)
    )


def _runs_on(run: FileRun, file: TableFile) -> bool:
    """Says whether the first row of `file` follows the last row of `run` in one episode."""
    before = run[-1]
    is_over = any(before.last.get(role) for role in (*END_FLAGS, 'closes'))
    if is_over or before.source.cut_at or file.ids.first != before.ids.last:
        return False
    if 'step' in file.first:
        return file.first['step'] == before.last['step'] + 1
    # Files of one episode each may all call it 0.
    return run[0].ids.first != before.ids.last or file.ids.first != file.ids.last


@dataclasses.dataclass(frozen=True, slots=True)
class _Piece:
    """Some rows of one id.

    Attributes:
        file: That of the first row.
        count: Their number.
        steps: Their least and greatest step number, if there is such a column.
        starts: Whether a flag starts the episode among them, if there is such a column.
        ends: Whether the episode ends among them.
    """

    file: TableFile
    count: int
    steps: tuple[float, float] | None
    starts: bool | None
    ends: bool

    def __add__(self, other: '_Piece') -> '_Piece':
        steps = self.steps and other.steps and _extremes([*self.steps, *other.steps])
        starts, ends = self.starts or other.starts, self.ends or other.ends
        return _Piece(self.file, self.count + other.count, steps, starts, ends)

    def fits(self, later: '_Piece') -> bool:
        """Says whether these rows and those of a later file could be of one episode."""
        if not (self.steps and later.steps):
            return not (self.ends or later.starts)
        lower = self if self.steps[1] <= later.steps[1] else later
        return not lower.ends and self.steps[0] != later.steps[0] and (self + later).n_missing >= 0

    @property
    def n_missing(self) -> float:
        """How many step numbers it skips; below 0 if it repeats some."""
        return self.steps[1] - self.steps[0] + 1 - self.count if self.steps else 0

    @property
    def is_unbroken(self) -> bool:
        """Whether step numbers, or else start flags, show that pieces which fit are one episode."""
        return not self.n_missing if self.steps else self.starts is not None


class _Joiner:
    """Finds recordings: consecutive files in which no id is known to stand for two episodes.

    Attributes:
        runs: The files of those that are closed; as one run where episodes span them.
        doubts: For some of them, an id that may be left in parts, and the file of the first part.
    """

    def __init__(self) -> None:
        self.runs: list[FileRun] = []
        self.doubts: list[tuple[Any, TableFile]] = []
        self._open: list[FileRun] = []
        self._pieces: dict[Any, _Piece] = {}
        self._shared: dict[Any, None] = {}

    def add(self, run: FileRun, pieces: dict[Any, _Piece]) -> None:
        """Adds the next files to the open recording if they may belong to it, and otherwise to a new one."""
        was_killed = self._open and self._open[-1][-1].source.cut_at
        if was_killed or not all(old.fits(new) for _, old, new in self._pairs(pieces)):
            self.close(pieces)
        joined = {id_: old + new for id_, old, new in self._pairs(pieces)}
        self._open.append(run)
        self._pieces |= pieces | joined
        self._shared |= dict.fromkeys(joined)

    def close(self, following: dict[Any, _Piece]) -> None:
        """Ends the open recording, given the pieces that it did not take."""
        doubts = [id_ for id_ in self._shared if not self._pieces[id_].is_unbroken]
        is_one_run = self._shared and not doubts
        self.runs += [list(itertools.chain.from_iterable(self._open))] if is_one_run else self._open
        # Some ids may be used again in the very file in which others go on.
        pairs = self._pairs(following)
        doubts += [id_ for id_, old, new in pairs if old.fits(new) and (old + new).is_unbroken]
        self.doubts += [(id_, self._pieces[id_].file) for id_ in doubts[:1]]
        self._open, self._pieces, self._shared = [], {}, {}

    def _pairs(self, pieces: dict[Any, _Piece]) -> Iterator[tuple[Any, _Piece, _Piece]]:
        return ((id_, self._pieces[id_], new) for id_, new in pieces.items() if id_ in self._pieces)


def _pieces(run: FileRun, alignment: Alignment) -> dict[Any, _Piece]:
    """Returns what a run holds of each id."""
    pieces: dict[Any, _Piece] = {}
    for file in run:
        with blame(file.source.path):
            for block in file.rows(_MARKS):
                for id_, piece in _block_pieces(file, block, alignment):
                    pieces[id_] = pieces[id_] + piece if id_ in pieces else piece
    return pieces


def _block_pieces(file: TableFile, block: Rows, alignment: Alignment) -> Iterator[tuple[Any, _Piece]]:
    ends = ended(block) | (block['blank']['action'] & (not alignment.action_offset))
    for id_, rows in rows_by_id(block['episode']):
        steps = _extremes(block['step'][rows]) if 'step' in block else None
        starts = bool(block['start'][rows].any()) if 'start' in block else None
        yield id_, _Piece(file, len(rows), steps, starts, bool(ends[rows].any()))


def _extremes(steps: Any) -> tuple[float, float]:
    return float(np.min(steps)), float(np.max(steps))
