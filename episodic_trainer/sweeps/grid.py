"""What a sweep varies: axes of values, and for a search also ranges."""

import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.config.bindings import Reference, canonical
from episodic_trainer.config.registry import is_configurable
from episodic_trainer.core.errors import UsageError

Point: TypeAlias = dict[str, Any]
"""A value for each key of the grid."""

_KEY = re.compile(r'%?([A-Za-z_]\w*[./])*[A-Za-z_]\w*')
_REFERENCE = re.compile(r'@[A-Za-z_][\w./]*(\(\))?|%[A-Za-z_][\w./]*')


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`; whole ones if both are written as integers."""

    low: float
    high: float
    log: bool = False

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


@dataclasses.dataclass(frozen=True)
class GridAxis:
    """Keys that vary together, and a row of values for each choice. A range's rows are its two ends."""

    keys: tuple[str, ...]
    rows: list[tuple[Any, ...]]
    range: Range | None = None

    def __str__(self) -> str:
        if len(self.keys) > 1:
            return f'{self.keys!r}: {self.rows!r}'
        return f'{self.keys[0]!r}: {vars(self.range) if self.range else [row[0] for row in self.rows]!r}'

    def coordinate(self, point: Point) -> Any:
        """Returns the point's number in the range, or the index of its row; `None` if it has neither."""
        row, span = [point[key] for key in self.keys], self.range
        if span is None:
            return next((i for i, each in enumerate(self.rows) if canonical(each) == canonical(row)), None)
        kinds = (int,) if span.is_whole else (int, float)
        return row[0] if type(row[0]) in kinds and span.low <= row[0] <= span.high else None


@dataclasses.dataclass(frozen=True)
class Grid:
    """Every combination of one choice from each axis."""

    axes: list[GridAxis]

    @classmethod
    def parse(cls, grid: Any) -> 'Grid':
        """Checks and reads `Sweep.grid`."""
        if not isinstance(grid, Mapping):
            example = "{'mlp.output_zero_init': [False, True]}"
            raise UsageError(f'Sweep.grid must be a dict, such as {example}, but it is {grid!r:.80}.')
        return cls([_axis(key, values) for key, values in grid.items()])

    def __str__(self) -> str:
        return 'Sweep.grid = {\n' + ''.join(f'    {axis},\n' for axis in self.axes) + '}'

    @property
    def keys(self) -> list[str]:
        return [key for axis in self.axes for key in axis.keys]

    @property
    def values(self) -> list[Any]:
        """Every value of every key, axis by axis and row by row."""
        return [value for axis in self.axes for row in axis.rows for value in row]

    @property
    def size(self) -> int:
        return math.prod(len(axis.rows) for axis in self.axes)

    def holds(self, point: Point) -> bool:
        return set(point) == set(self.keys) and all(axis.coordinate(point) is not None for axis in self.axes)

    def points(self) -> Iterator[Point]:
        for rows in itertools.product(*(axis.rows for axis in self.axes)):
            yield self._point(rows)

    def diagonal(self) -> list[Point]:
        """Returns the fewest points among which every value occurs."""
        length = max((len(axis.rows) for axis in self.axes), default=1)
        return [self._point(axis.rows[i % len(axis.rows)] for axis in self.axes) for i in range(length)]

    def _point(self, rows: Iterable[tuple[Any, ...]]) -> Point:
        return dict(zip(self.keys, itertools.chain(*rows), strict=True))

    def respelt(self, keys: Sequence[str], values: Sequence[Any]) -> 'Grid':
        """Returns the grid with other spellings of its `keys` and `values`, and each choice only once."""
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise UsageError(f'Sweep.grid varies {twice} twice. Give all its values in one list.')
        new_keys, new_values, axes = iter(keys), iter(values), []
        for axis in self.axes:
            names = tuple(itertools.islice(new_keys, len(axis.keys)))
            rows: dict[str, tuple[Any, ...]] = {}
            for _ in axis.rows:
                row = tuple(itertools.islice(new_values, len(names)))
                if canonical(row) in rows and axis.range is None:
                    choice = f'{", ".join(map(repr, row))} twice for {", ".join(names)}'
                    warnings.warn(f'Sweep.grid lists {choice}. It is run once.', stacklevel=1)
                rows.setdefault(canonical(row), row)
            axes.append(GridAxis(names, list(rows.values()), axis.range))
        return Grid(axes)


def _axis(key: Any, values: Any) -> GridAxis:
    together = isinstance(key, tuple)
    keys = key if together else (key,)
    if not keys or not all(isinstance(each, str) and _KEY.fullmatch(each.strip()) for each in keys):
        raise UsageError(
            f'Sweep.grid has the key {key!r:.80}. A key is in quotes, and names a binding '
            "('scope/Name.parameter') or a macro ('discount'). A tuple of keys varies them together."
        )
    keys = tuple(each.strip().removeprefix('%') for each in keys)
    if isinstance(values, Mapping) and not together:
        span = _range(key, values)
        return GridAxis(keys, [(span.low,), (span.high,)], span)
    if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
        raise UsageError(f'Sweep.grid must give a list of values for {key!r}, but it gives {values!r:.80}.')
    rows = [_literal(key, each if together else (each,)) for each in values]
    for row in rows:
        if not isinstance(row, list | tuple) or len(row) != len(keys):
            raise UsageError(
                f'Sweep.grid varies {key!r} together, so each choice must be a tuple of {len(keys)} values, '
                f'but one is {row!r:.80}.'
            )
    return GridAxis(keys, [tuple(row) for row in rows])


def _range(key: str, fields: Mapping[str, Any]) -> Range:
    low, high, log = (_literal(key, fields.get(name)) for name in ('low', 'high', 'log'))
    are_numbers = all(type(each) in (int, float) for each in (low, high))
    if not are_numbers or set(fields) - {'low', 'high', 'log'} or low >= high or (log and low <= 0):
        raise UsageError(
            f"Sweep.grid gives {dict(fields)!r:.80} for {key!r}. A range is {{'low': 1e-4, 'high': 1e-2, "
            "'log': True}, with low below high, and above 0 if log is set. Other values go in a list."
        )
    return Range(low, high, bool(log))


def _literal(key: Any, value: Any) -> Any:
    """Returns `value` in the types whose `repr` is gin text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_literal(key, name): _literal(key, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        items = [_literal(key, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is str and _REFERENCE.fullmatch(value):
        return Reference(value)
    if type(value) in (type(None), bool, int, str, bytes, Reference):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if is_configurable(value):
        return Reference(f'@{value.__name__}')
    raise UsageError(
        f'Sweep.grid gives {value!r:.80} for {key!r}, which a gin file cannot hold. Give finite numbers, '
        "text and containers of them, or a reference such as '@Adam()'."
    )
