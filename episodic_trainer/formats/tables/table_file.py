"""Reads one table file as blocks of rows. A first pass settles dtypes, which later rows can change."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows.blocks import Rows
from episodic_trainer.formats.rows.columns import FLAG_ROLES, NESTED_ROLES, Layout, Path, nest, used_names
from episodic_trainer.formats.rows.interleaved import IdOrder
from episodic_trainer.formats.rows.times import Times
from episodic_trainer.formats.tables import cells
from episodic_trainer.formats.tables.action_words import ActionWords
from episodic_trainer.formats.tables.cells import Describe, Numbers, Values, pa, refuse
from episodic_trainer.formats.tables.file_kinds import Block, Delimited, Parquet, RawTable

OPTIONAL_ROLES = ('agent_info', 'time', 'env')
"""Columns that are left out if they turn out not to hold numbers."""

_NEEDS_VALUE = 'needs a value. Fill the gap, or delete the row'
_MAY_BE_BLANK = ('action', 'reward', 'discount', 'next_observation')
_MARK_ROLES = ('step', *FLAG_ROLES)

_Parsed = dict[Path, Values]


@dataclasses.dataclass
class LeafType:
    """What the rows of all the files have shown about one leaf.

    Attributes:
        shape: That of one row.
        dtype: The narrowest that holds every value.
        is_index: Whether every value is a whole number from 0 up.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    is_index: bool = True

    def settle_actions(self, discrete: bool | None, *, may_guess: bool) -> None:
        """Makes the dtype an integer or a float one, as the option `discrete_actions` says."""
        if discrete and not self.is_index and self.dtype.kind == 'f':
            raise DataError('discrete_actions is set, but not every action is a whole number from 0 up.')
        # pandas writes 1.0 for 1 in a column with a blank, and spreadsheets write 1 for 1.0.
        if discrete or (discrete is None and may_guess and self.is_index and not self.shape):
            self.dtype = self.dtype if self.dtype.kind in 'iu' else np.dtype(np.int64)
        elif discrete is not None and self.dtype.kind != 'f':
            self.dtype = np.dtype(np.float64)


class TableFile:
    """A raw table with a role for each column.

    Attributes:
        source: Its cells.
        layout: Their roles. `survey` removes the optional columns that hold no numbers.
        ids: The order of its episode ids, after `survey`.
        first: The first row's step number and end flags, after `survey`; empty if it has no rows.
        last: Those of the last row.
    """

    def __init__(
        self,
        source: RawTable,
        layout: Layout,
        decimal: str | None,
        leaves: dict[Path, LeafType],
        times: Times,
        words: ActionWords,
    ) -> None:
        """All the files of a dataset share `leaves`, `times` and `words`, so that they are read alike."""
        self.source, self.layout, self._leaves = source, layout, leaves
        self._times, self._words = times, words
        self._kept: list[tuple[_Parsed, np.ndarray, Block]] = []
        has_semicolons = isinstance(source, Delimited) and source.delimiter == ';'
        has_points = isinstance(source, Delimited) and source.has_points
        self._scalars = Numbers(decimal or ('.' if has_points else None), None if has_semicolons else '.')
        # pandas writes lists with points whatever the decimal mark.
        self._items = Numbers(None, decimal or '.')
        self.ids = IdOrder()
        self.first: dict[str, Any] = {}
        self.last: dict[str, Any] = {}

    def survey(self, *, keep: bool = False) -> None:
        """Reads the file once, checking every cell. With `keep`, its values wait in memory for `rows`."""
        skipped = self._survey_typed() if isinstance(self.source, Parquet) else []
        seen, gapped = set(skipped), set()
        for parsed, filled, block in self._blocks(skipped):
            if keep and not skipped:
                self._kept.append((parsed, filled, block))
            closes = _blank_rows(parsed, 'action', int(filled.sum()))
            for path, (values, blank) in parsed.items():
                if not blank.all():
                    seen.add(path)
                    self._learn(path, values)
                if (blank if path[0] in ('time', 'env') else blank & ~closes).any():
                    gapped.add(path)
            marks = {path[0]: values for path, (values, _) in parsed.items() if path[0] in _MARK_ROLES}
            marks['closes'] = closes
            self.first = self.first or {role: values[0] for role, values in marks.items()}
            self.last = {role: values[-1] for role, values in marks.items()}
        seen -= gapped & {('time',), ('env',)}
        for path in seen & gapped:
            if path[0] == 'agent_info':  # Its gaps become NaN.
                self._leaves[path].dtype = np.result_type(self._leaves[path].dtype, np.float32)
        self.layout = {p: leaf for p, leaf in self.layout.items() if p in seen or p[0] not in OPTIONAL_ROLES}
        self._scalars.check_settled()
        if self._scalars.doubts or self._items.doubts:  # They were read before the decimal mark was known.
            self._kept = []

    def _survey_typed(self) -> list[Path]:
        """Returns the observations whose first block tells all, so that most of a file is read only once."""
        paths = [path for path in self.layout if path[0] in ('observation', 'next_observation')]
        names = self._names(paths)
        block = next(self.source.blocks(names), None)
        if block is None or any(cells.is_text(block.cells[name]) for name in names):
            return []
        for path in paths:
            values, blank = self._parse_leaf(path, block)
            if not blank.all():
                self._learn(path, values)
        return paths

    def rows(self, roles: tuple[str, ...] | None = None) -> Iterator[Rows]:
        """Yields the rows, after `survey`; if `roles` is given, with only those."""
        skipped = [path for path in self.layout if roles and path[0] not in roles]
        for parsed, filled, block in self._take_kept(skipped) or self._blocks(skipped):
            numbers = block.numbers[filled]
            rows = nest({path: self._conform(path, *pair) for path, pair in parsed.items()})
            blank = {role: _blank_rows(parsed, role, len(numbers)) for role in _MAY_BE_BLANK}
            yield {**rows, 'row': numbers, 'blank': blank}

    def _take_kept(self, skipped: list[Path]) -> list[tuple[_Parsed, np.ndarray, Block]]:
        """Returns the blocks that `survey` has kept, and lets go of them once all their leaves are read."""
        # Dates and words may mean something else once all the files have been seen.
        stale = [('time',), ('action',)] if self._words.numbers else [('time',)]
        blocks = []
        for parsed, filled, block in self._kept:
            wanted = {path: parsed[path] for path in self.layout if path not in skipped}
            for path in wanted.keys() & stale:
                wanted[path] = pytree.take(self._parse_leaf(path, block), filled)
            blocks.append((wanted, filled, block))
        self._kept = self._kept if skipped else []
        return blocks

    def _names(self, paths: list[Path]) -> list[str]:
        return list(dict.fromkeys(used_names({path: self.layout[path] for path in paths})))

    def _learn(self, path: Path, values: np.ndarray) -> None:
        if path == ('episode',):
            self.ids.update(values)
            return
        leaf = self._leaves.setdefault(_shared(path), LeafType(values.shape[1:], values.dtype))
        leaf.dtype = np.result_type(leaf.dtype, values.dtype)
        if path[0] == 'action' and leaf.is_index:
            with np.errstate(invalid='ignore'):
                leaf.is_index = bool(((values >= 0) & (values < 2**53) & (values % 1 == 0)).all())

    def _conform(self, path: Path, values: np.ndarray, blank: np.ndarray) -> np.ndarray:
        if path[0] in FLAG_ROLES or path == ('episode',):
            return values
        leaf = self._leaves.get(_shared(path)) or LeafType((), values.dtype)
        if blank.all():
            values = np.zeros((len(blank), *leaf.shape))
        values = values.astype(leaf.dtype, 'C')
        if path[0] == 'agent_info' and leaf.dtype.kind == 'f':
            values[blank] = np.nan
        return values

    def _blocks(self, skipped: list[Path]) -> Iterator[tuple[_Parsed, np.ndarray, Block]]:
        """Yields the values by path of the rows that are not empty, a mask of those rows, and their block."""
        for block in self.source.blocks(self._names([path for path in self.layout if path not in skipped])):
            if not len(block.numbers):
                continue
            parsed = self._parse(block, skipped)
            blanks = [blank for path, (_, blank) in parsed.items() if path[0] not in ('agent_info', 'env')]
            filled = ~np.logical_and.reduce(blanks)
            self._check_complete(block, parsed, filled)
            if filled.any():
                yield (parsed if filled.all() else pytree.take(parsed, filled)), filled, block

    def _parse(self, block: Block, skipped: list[Path]) -> _Parsed:
        """Reads the leaves that are not `skipped`, and drops optional ones that hold no numbers."""
        parsed: _Parsed = {}
        for path in sorted(self.layout, key=lambda path: path[0] in OPTIONAL_ROLES):
            if path in skipped:
                continue
            if path[0] == 'agent_info' and path not in self._leaves and self._is_prose(path, block):
                del self.layout[path]
                continue
            doubts = self._scalars.doubts.copy()
            try:
                parsed[path] = self._parse_leaf(path, block)
            except DataError as error:
                if path[0] == 'observation' and str(error).endswith('is not a number.'):
                    raise DataError(
                        f'{error} If the column holds words, replace it with a 0/1 column for each word, or '
                        "leave it out of columns['observation']."
                    ) from None
                if path[0] not in OPTIONAL_ROLES:
                    raise
                columns = map(block.column, self._names([path]))
                if path[0] == 'agent_info' and (path in self._leaves or any(map(cells.has_numbers, columns))):
                    warn(f'{error} The column is left out of agent_info.')
                del self.layout[path]
                self._scalars.doubts = doubts
        _blank_out_nans(parsed, len(block.numbers))
        return parsed

    def _is_prose(self, path: Path, block: Block) -> bool:
        """Tells a few cells that hold only words, which saves trying to parse them."""
        strings = block.strings(self._names([path]))
        if not strings or not (first := strings[0].strip())[:1].isalpha() or cells.is_keyword(first):
            return False
        return not any(map(str.isdigit, ''.join(strings)))

    def _check_complete(self, block: Block, parsed: _Parsed, filled: np.ndarray) -> None:
        """Refuses a row that lacks a value which every row needs, and a step with too few cells."""
        for path, (_, blank) in parsed.items():
            if path[0] in ('observation', 'episode', 'step'):
                refuse(blank & filled, self._describer(block, self._names([path])), _NEEDS_VALUE)
        acts = ~_blank_rows(parsed, 'action', len(filled))
        for name in self._names(list(parsed)) if isinstance(self.source, Delimited) else ():
            # If a cell in the middle was lost, the rest have shifted.
            if getattr(block.cells[name], 'null_count', 0):
                refuse(
                    block.cells[name].is_null().to_numpy(zero_copy_only=False) & acts,
                    lambda row: f'{self.source.where(block.numbers[row])}: the row',
                    f'ends before the column {name!r}. Give it as many cells as the header has',
                )

    def _parse_leaf(self, path: Path, block: Block) -> Values:
        role, leaf = path[0], self.layout[path]
        names = [leaf] if isinstance(leaf, str) else leaf
        describe = self._describer(block, names)
        if role in ('episode', 'env'):
            return cells.parse_ids(block.strings(names[:1]) or block.column(names[0]))
        if role == 'time':
            parts = [
                self._times.parse(block.column(name), functools.partial(self._column, block, name))
                for name in names
            ]
            return np.stack([times for times, _ in parts], axis=1), np.logical_or.reduce(
                [gaps for _, gaps in parts]
            )
        if (
            path == ('action',)
            and len(names) == 1
            and not self._words.has_numbers
            and (words := self._words.parse(block.strings(names) or block.column(names[0]), describe))
        ):
            return words
        values, blank = self._numbers(block, leaf, role, describe)
        known = self._leaves.get(_shared(path))
        expected = known.shape if known else values.shape[1:] if role in NESTED_ROLES else ()
        if values.shape[1:] != expected:
            others = f'the other rows of the {_shared(path)[0]} have {expected}'
            problem = others if role in NESTED_ROLES else 'a table has one row per step'
            refuse(~blank, describe, f'has shape {values.shape[1:]}, but {problem}')
        if role not in FLAG_ROLES:
            return values, blank
        values = np.zeros(len(blank)) if blank.all() else np.where(values == values, values, 0)
        fix = f"If it is something else, set columns={{'{role}': None}}"
        refuse((values != 0) & (values != 1), describe, f'is not a flag such as 1 or true. {fix}')
        return values != 0, blank

    def _numbers(self, block: Block, leaf: str | list[str], role: str, describe: Describe) -> Values:
        strings, count = block.strings([leaf] if isinstance(leaf, str) else leaf), len(block.numbers)
        if strings and (values := self._scalars.parse_few(strings, describe)) is not None:
            return values if isinstance(leaf, str) else values.reshape(-1, count).T, np.zeros(count, bool)
        if strings and isinstance(leaf, str) and (values := self._items.parse_few_lists(strings)) is not None:
            return values, np.zeros(count, bool)
        if not isinstance(leaf, str):
            return self._stack(block, leaf, role)
        if role in FLAG_ROLES:
            block = block._replace(cells={leaf: cells.spell_out_flags(block.column(leaf))})
        return self._column(block, leaf)

    def _column(self, block: Block, name: str) -> Values:
        return cells.parse(block.column(name), self._describer(block, [name]), self._scalars, self._items)

    def _stack(self, block: Block, names: list[str], role: str) -> Values:
        """Returns `[N, K]` values side by side. Only in agent info may some cells of a row be blank."""
        count, describe = len(block.numbers), self._describer(block, names)
        columns = [block.column(name) for name in names]
        if all(map(cells.is_text, columns)) and not any(map(cells.holds_lists, columns[:8])):
            values, gaps = self._scalars.parse(pa.concat_arrays(columns), describe)
            values, gaps = values.reshape(-1, count).T, gaps.reshape(-1, count).T
            widths = [1] * len(names)
        else:
            parts = [self._column(block, name) for name in names]
            values = np.concatenate([part.reshape(count, -1) for part, _ in parts], axis=1)
            gaps = np.stack([blank for _, blank in parts], axis=1)
            widths = [part.size // count for part, _ in parts]
        blank = np.asarray(gaps.all(axis=1))
        if (partial := gaps & ~blank[:, None]).any():
            if role != 'agent_info':
                row, column = np.argwhere(partial)[0]
                raise DataError(f'{describe(column * count + row)} {_NEEDS_VALUE}.')
            values = np.where(np.repeat(gaps, widths, axis=1), np.nan, values)
        return values, blank

    def _describer(self, block: Block, names: list[str]) -> Describe:
        """Returns what describes the cells of the columns `names`, counted one column after another."""

        def describe(position: int) -> str:
            column, row = divmod(position, len(block.numbers))
            cell = block.column(names[column])[row].as_py()
            value = 'the empty cell' if cell in (None, '') else f'{cell!r:.60}'
            return f'{self.source.where(block.numbers[row])}, column {names[column]!r}: {value}'

        return describe


def _shared(path: Path) -> Path:
    """A next observation has the shape and dtype of an observation."""
    return ('observation', *path[1:]) if path[0] == 'next_observation' else path


def _blank_rows(parsed: _Parsed, role: str, count: int) -> np.ndarray:
    masks = [blank for path, (_, blank) in parsed.items() if path[0] == role]
    return np.logical_or.reduce(masks) if masks else np.zeros(count, bool)


def _blank_out_nans(parsed: _Parsed, count: int) -> None:
    """Takes NaN for blank where a row has neither action nor reward: NumPy cannot write a blank."""
    paths = [path for path in parsed if path[0] in ('action', 'reward')]
    idle = np.full(count, len(paths) > 1)
    for values, blank in map(parsed.__getitem__, paths):
        idle &= blank | (values != values).reshape(count, -1).all(axis=1)
    if idle.any():
        for path in paths:
            values, blank = parsed[path][0].copy(), parsed[path][1] | idle
            values[idle] = 0
            parsed[path] = values, blank
