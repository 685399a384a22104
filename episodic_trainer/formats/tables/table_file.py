"""Reads one table file as blocks of rows. A first pass settles dtypes, which later rows can change."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows.blocks import Rows
from episodic_trainer.formats.rows.columns import FLAG_ROLES, NESTED_ROLES, Layout, Path, nest, used_names
from episodic_trainer.formats.rows.interleaved import IdOrder
from episodic_trainer.formats.tables import cells
from episodic_trainer.formats.tables.cells import CellError, Numbers, pa
from episodic_trainer.formats.tables.file_kinds import Block, Delimited, Parquet, RawTable

_OPTIONAL_ROLES = ('agent_info', 'time')
"""Columns that are left out if they turn out not to hold numbers."""

_MAY_BE_BLANK = ('action', 'reward', 'discount', 'next_observation')

_Parsed = dict[Path, tuple[np.ndarray, np.ndarray]]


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
        self, source: RawTable, layout: Layout, decimal: str | None, leaves: dict[Path, LeafType]
    ) -> None:
        """`leaves` is shared by all the files of a dataset, so that they agree on shapes and dtypes."""
        self.source, self.layout, self._leaves = source, layout, leaves
        has_semicolons = isinstance(source, Delimited) and source.delimiter == ';'
        self._scalars = Numbers(decimal, None if has_semicolons else '.')
        # pandas writes lists with points whatever the decimal mark.
        self._items = Numbers(None, decimal or '.')
        self._doubts: dict[str, str] = {}
        self.ids = IdOrder()
        self.first: dict[str, Any] = {}
        self.last: dict[str, Any] = {}

    def survey(self) -> None:
        """Reads the file once, checking every cell."""
        skipped = self._survey_typed() if isinstance(self.source, Parquet) else []
        seen, gapped = set(skipped), set()
        for block in self.source.blocks(self._names([path for path in self.layout if path not in skipped])):
            parsed, numbers = self._parse(block, skipped)
            if not len(numbers):
                continue
            closes = _blank_rows(parsed, 'action', len(numbers))
            for path, (values, blank) in parsed.items():
                if path != ('episode',) and not blank.all():
                    seen.add(path)
                    self._learn(path, values)
                if (blank if path == ('time',) else blank & ~closes).any():
                    gapped.add(path)
            if ('episode',) in parsed:
                self.ids.update(parsed['episode',][0])
            marks = {
                path[0]: values for path, (values, _) in parsed.items() if path[0] in ('step', *FLAG_ROLES)
            }
            marks['closes'] = closes
            self.first = self.first or {role: values[0] for role, values in marks.items()}
            self.last = {role: values[-1] for role, values in marks.items()}
        seen -= gapped & {('time',)}
        for path in seen & gapped:
            if path[0] == 'agent_info':  # Its gaps become NaN.
                self._leaves[path].dtype = np.result_type(self._leaves[path].dtype, np.float32)
        self.layout = {p: leaf for p, leaf in self.layout.items() if p in seen or p[0] not in _OPTIONAL_ROLES}
        for mark, doubt in self._doubts.items():
            if not self._scalars.is_settled(mark):
                raise DataError(
                    f"{doubt} may have a decimal mark or a thousands separator. Set decimal='.' or "
                    "decimal=',' to say which is the decimal mark in this file."
                )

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
        for block in self.source.blocks(self._names([path for path in self.layout if path not in skipped])):
            parsed, numbers = self._parse(block, skipped)
            if count := len(numbers):
                rows = nest({path: self._conform(path, *pair) for path, pair in parsed.items()})
                blank = {role: _blank_rows(parsed, role, count) for role in _MAY_BE_BLANK}
                yield {**rows, 'row': numbers, 'blank': blank}

    def _names(self, paths: list[Path]) -> list[str]:
        return list(dict.fromkeys(used_names({path: self.layout[path] for path in paths})))

    def _learn(self, path: Path, values: np.ndarray) -> None:
        leaf = self._leaves.setdefault(_shared(path), LeafType(values.shape[1:], values.dtype))
        leaf.dtype = np.result_type(leaf.dtype, values.dtype)
        if path[0] == 'action' and leaf.is_index:
            with np.errstate(invalid='ignore'):
                leaf.is_index = bool(((values >= 0) & (values < 2**53) & (values % 1 == 0)).all())

    def _conform(self, path: Path, values: np.ndarray, blank: np.ndarray) -> np.ndarray:
        if path[0] in FLAG_ROLES or path == ('episode',):
            return values
        leaf = self._leaves.get(_shared(path)) or LeafType((), values.dtype)
        values = (
            np.zeros((len(blank), *leaf.shape), leaf.dtype) if blank.all() else values.astype(leaf.dtype, 'C')
        )
        if path[0] == 'agent_info' and leaf.dtype.kind == 'f':
            values[blank] = np.nan
        return values

    def _parse(self, block: Block, skipped: list[Path]) -> tuple[_Parsed, np.ndarray]:
        """Returns values and blank flags by path, and the line numbers, without the empty rows."""
        parsed: _Parsed = {}
        count = len(block.numbers)
        for path in sorted(self.layout if count else (), key=lambda path: path[0] in _OPTIONAL_ROLES):
            if path not in skipped:
                try:
                    parsed[path] = self._parse_leaf(path, block)
                except DataError as error:
                    if path[0] not in _OPTIONAL_ROLES:
                        raise
                    columns = [block.cells[name] for name in self._names([path]) if name in block.cells]
                    if path[0] == 'agent_info' and (
                        path in self._leaves or any(map(cells.looks_numeric, columns))
                    ):
                        warn(f'{error} The column is left out of agent_info.')
                    del self.layout[path]
        if not parsed:
            return parsed, block.numbers
        _blank_out_nans(parsed, count)
        filled = ~np.logical_and.reduce(
            [blank for path, (_, blank) in parsed.items() if path[0] != 'agent_info']
        )
        acts = ~_blank_rows(parsed, 'action', count)
        for path, (_, blank) in parsed.items():
            if path[0] in ('observation', 'episode', 'step') and (blank & filled).any():
                raise self._error(
                    block, self._names([path])[0], int((blank & filled).argmax()), 'needs a value'
                )
        if isinstance(self.source, Delimited):
            self._check_short_rows(block, parsed, acts)
        if not filled.all():
            parsed = {path: (values[filled], blank[filled]) for path, (values, blank) in parsed.items()}
        return parsed, block.numbers[filled]

    def _check_short_rows(self, block: Block, parsed: _Parsed, acts: np.ndarray) -> None:
        """Refuses a step with too few cells: if one in the middle was lost, the rest have shifted."""
        for name in self._names(list(parsed)):
            if block.cells[name].null_count:
                short = block.cells[name].is_null().to_numpy(zero_copy_only=False) & acts
                if short.any():
                    raise DataError(
                        f'{self.source.where(block.numbers[short.argmax()])}: the row ends before the column '
                        f'{name!r}. Give it as many cells as the header has.'
                    )

    def _parse_leaf(self, path: Path, block: Block) -> tuple[np.ndarray, np.ndarray]:
        role, leaf, count = path[0], self.layout[path], len(block.numbers)
        names = [leaf] if isinstance(leaf, str) else leaf
        columns = [
            block.cells[name] if name in block.cells else pa.nulls(count, pa.string()) for name in names
        ]
        if role == 'episode':
            return cells.parse_ids(columns[0])
        if isinstance(leaf, str):
            values, blank = self._parse_columns(block, names, columns[0], role)
        else:
            values, blank = self._stack(block, names, columns, role)
        known = self._leaves.get(_shared(path))
        expected = known.shape if known else values.shape[1:] if role in NESTED_ROLES else ()
        if values.shape[1:] != expected and not blank.all():
            others = f'the other rows of the {_shared(path)[0]} have {expected}'
            problem = others if role in NESTED_ROLES else 'a table has one row per step'
            raise self._error(
                block, names[0], int(blank.argmin()), f'has shape {values.shape[1:]}, but {problem}'
            )
        if role not in FLAG_ROLES:
            return values, blank
        values = np.zeros(count) if blank.all() else np.nan_to_num(values, nan=0)
        if (wrong := (values != 0) & (values != 1)).any():
            problem = (
                f"is not a flag such as 1 or true. If it is something else, set columns={{'{role}': None}}"
            )
            raise self._error(block, names[0], int(wrong.argmax()), problem)
        return values != 0, blank

    def _stack(
        self, block: Block, names: list[str], columns: list[Any], role: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[N, K]` values side by side. Only in agent info may some cells of a row be blank."""
        count = len(block.numbers)
        if all(map(cells.is_text, columns)) and not any(map(cells.holds_lists, columns[:8])):
            values, gaps = self._parse_columns(block, names, pa.concat_arrays(columns), 'scalars')
            values, gaps = values.reshape(-1, count).T, gaps.reshape(-1, count).T
            widths = [1] * len(names)
        else:
            parts = [
                self._parse_columns(block, [name], column, role)
                for name, column in zip(names, columns, strict=True)
            ]
            values = np.concatenate([part.reshape(count, -1) for part, _ in parts], axis=1)
            gaps = np.stack([blank for _, blank in parts], axis=1)
            widths = [part.size // count for part, _ in parts]
        blank = np.asarray(gaps.all(axis=1))
        if (partial := gaps & ~blank[:, None]).any():
            if role != 'agent_info':
                row, column = np.argwhere(partial)[0]
                raise self._error(block, names[column], int(row), 'needs a value')
            values = np.where(np.repeat(gaps, widths, axis=1), np.nan, values)
        return values, blank

    def _parse_columns(
        self, block: Block, names: list[str], column: Any, role: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Parses the cells of `names`, which `column` holds one after another."""
        count = len(block.numbers)
        try:
            parsed = cells.parse(column, self._scalars, None if role == 'scalars' else self._items)
        except CellError as error:
            self._scalars.doubts = {
                m: doubt for m, doubt in self._scalars.doubts.items() if m in self._doubts
            }
            raise self._error(
                block, names[error.index // count], error.index % count, error.problem
            ) from None
        for mark, index in self._scalars.doubts.items():
            if mark not in self._doubts:
                self._doubts[mark] = self._describe(block, names[index // count], index % count)
        return parsed

    def _describe(self, block: Block, name: str, index: int) -> str:
        cell = block.cells[name][index].as_py() if name in block.cells else None
        value = 'the empty cell' if cell in (None, '') else f'{cell!r:.60}'
        return f'{self.source.where(block.numbers[index])}, column {name!r}: {value}'

    def _error(self, block: Block, name: str, index: int, problem: str) -> DataError:
        return DataError(f'{self._describe(block, name, index)} {problem}.')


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
