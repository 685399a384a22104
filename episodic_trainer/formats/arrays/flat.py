"""Episodes from named arrays whose first axis runs over all the steps, as in .npz and HDF5 files."""

import dataclasses
import math
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager

import numpy as np

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.dataset import Dataset, common_path
from episodic_trainer.formats.inputs import EVERYTHING, Inputs
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.folders import zarr_root
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows import conventions, demonstrations, interleaved, leaks
from episodic_trainer.formats.rows.blocks import Rows
from episodic_trainer.formats.rows.columns import (
    FLAG_ROLES,
    NESTED_ROLES,
    Columns,
    Layout,
    Path,
    check_alike,
    has_borders,
    nest,
    used_names,
)
from episodic_trainer.formats.rows.cutter import Alignment, Cutter
from episodic_trainer.formats.rows.usage import ColumnUsage

BLOCK_BYTES = 4 << 20
_MAX_BLOCK_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class Array:
    """An array in a file.

    Attributes:
        shape: Its declared shape.
        dtype: Its dtype.
        read: Returns the rows from a start to a stop. Going backwards may be slow.
        chunk_rows: How many rows are compressed together.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]
    chunk_rows: int = 1

    @classmethod
    def of(cls, values: np.ndarray) -> 'Array':
        """Stands for an array that is in memory."""
        return cls(values.shape, values.dtype, lambda start, stop: np.atleast_1d(values)[start:stop].copy())

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0

    def load(self, start: int, stop: int, what: str) -> np.ndarray:
        """Returns some rows in this machine's byte order, if they are within the limits."""
        limits.check_array((stop - start, *self.shape[1:]), self.dtype.itemsize, what)
        return self.read(start, stop).astype(self.dtype.newbyteorder('='), copy=False)


class Arrays(dict[str, Array]):
    """The arrays of one file by name, with what its format says about them.

    Attributes:
        borders: The first row of each episode, and then the number of rows, if the format stores that apart.
        borders_name: Where it does, for messages.
        observes_the_rest: Whether the observation is a dict of all the arrays that have no other role.
        unread: Why each of the file's other entries is not among the arrays.
    """

    borders: np.ndarray | None = None
    borders_name = 'the lengths of the episodes'
    observes_the_rest = False
    unread: Mapping[str, str] = {}


def open_files(
    format: str,
    open_arrays: Callable[[pathlib.Path], AbstractContextManager[dict[str, Array]]],
    paths: list[pathlib.Path],
    *,
    expects_timeouts: bool,
    inputs: Inputs = EVERYTHING,
    columns: Columns | None = None,
    action_offset: int = 0,
    reward_offset: int = 0,
    closing_row: bool = False,
    max_episode_steps: int | None = None,
) -> Dataset:
    """Opens files, each of which holds whole episodes. The options after `columns` are those of `Alignment`.

    Args:
        format: Their format, in words.
        open_arrays: Gives the arrays of one file by name.
        paths: The files.
        expects_timeouts: Whether to warn if only termination shows where episodes end.
        inputs: The keys of the observation to read.
        columns: Maps roles to the names of arrays, where those are not the usual ones.
    """
    alignment = Alignment(action_offset, reward_offset, closing_row, max_episode_steps)
    paths = [zarr_root(path) for path in paths]
    root = common_path(paths)
    with blame(paths[0]), open_arrays(paths[0]) as arrays:
        first = FlatFile(paths[0], arrays, columns, alignment, inputs)
        if not first.has_borders():
            conventions.report_no_borders(root, is_alone=len(paths) == 1)
        elif expects_timeouts and not first.has_borders(without='terminated'):
            warn(
                f"{root} has no 'timeouts', so an episode that hit a time limit runs on into the next. "
                'If the environment has one, give it as max_episode_steps.'
            )

    usage = ColumnUsage()
    usage.update(first.layout, first.names, first.unread)
    conventions.report_unread_rewards(first.unread, columns, root)
    demonstrations.report_no_rewards(first.layout, columns, root)

    def episodes() -> Iterator[Episode]:
        for path in paths:
            with blame(path), open_arrays(path) as arrays:
                file = FlatFile(path, arrays, columns, alignment, inputs)
                check_alike(first.layout, file.layout, paths[0], path)
                if (('reward',) in file.layout) != (('reward',) in first.layout):
                    raise DataError(
                        f'Only one of {paths[0]} and {path} has rewards. Read them apart, or do without: '
                        "columns={'reward': None}."
                    )
                yield from file

    return Dataset(
        root,
        format,
        lambda: leaks.watch(episodes(), first.layout, columns, root),
        max_episode_steps=max_episode_steps,
        columns=usage.used,
        left_out_columns=usage.left_out,
    )


class FlatFile:
    """The arrays of one file, each with its role. Nothing is read until it is iterated over.

    Attributes:
        names: All its entries, except for those that `inputs` leaves out.
        layout: The roles of those that are read.
        unread: Why some of the others are not.
    """

    def __init__(
        self,
        path: pathlib.Path,
        arrays: dict[str, Array],
        columns: Columns | None,
        alignment: Alignment,
        inputs: Inputs = EVERYTHING,
    ) -> None:
        arrays = arrays if isinstance(arrays, Arrays) else Arrays(arrays)
        self._path, self._arrays, self._columns, self._alignment = path, arrays, columns, alignment
        # A scalar describes the whole file, even if it is called 'discount' or 'episodes'.
        names = [name for name, array in arrays.items() if array.shape]
        if arrays.observes_the_rest:
            numbers = [name for name in names if arrays[name].dtype.kind in 'biuf']
            columns = demonstrations.observing_the_rest(numbers, columns)
        layout = demonstrations.resolve(names, columns, is_table=False)
        skipped = demonstrations.skip_inputs(layout, inputs)
        actions = used_names(layout, 'action')[0]
        self._count = len(arrays[actions])
        resolved = dict(layout)
        self._starts = self._take_starts(layout)
        self._per_episode: dict[str, np.ndarray] = {}
        self._n_observations = len(arrays[used_names(layout, 'observation')[0]])
        self._layout = {
            path: leaf
            for path, leaf in layout.items()
            if all(self._is_per_row(path[0], name, actions) for name in used_names({path: leaf}))
        }
        unread = {
            path: resolved.pop(path)
            for path in layout
            if path not in self._layout and path[0] not in self._per_episode
        }
        self.names, self.layout = (
            [name for name in (*arrays, *arrays.unread) if name not in skipped],
            resolved,
        )
        scalars = [name for name, array in arrays.items() if not array.shape]
        self.unread = {
            **dict.fromkeys(used_names(unread) + scalars, 'not numbers for each step'),
            **arrays.unread,
        }

    def has_borders(self, without: str | None = None) -> bool:
        """Says whether anything but the role `without` shows where its episodes end."""
        layout = {path: leaf for path, leaf in self._layout.items() if path != (without,)}
        is_implied = self._starts is not None or self._n_observations != self._count
        return is_implied or bool(self._alignment.max_episode_steps) or has_borders(layout, self._columns)

    def __iter__(self) -> Iterator[Episode]:
        cutter = Cutter(self._alignment, lambda row: f'{self._path}, row {row}')
        roles = {path[0] for path in self._layout}
        is_apart = self._n_observations != self._count
        blocks = self._blocks(roles - {'observation', 'next_observation'} if is_apart else roles)
        blocks = conventions.watch_flags(blocks, self._layout, self._columns, self._alignment, self._path)
        blocks = conventions.watch_rewards(blocks, self._layout, self._columns, self._path)
        if is_apart:
            return self._with_final_observations(cutter, blocks)
        order = interleaved.IdOrder()
        for block in self._blocks({'episode'}) if 'episode' in roles else ():
            order.update(block['episode'])
        if not order.rises:
            blocks = interleaved.regroup(blocks, self._blocks({'episode'}), self._path)
        return cutter.episodes(blocks)

    def _with_final_observations(self, cutter: Cutter, blocks: Iterable[Rows]) -> Iterator[Episode]:
        """Reads a file that has T+1 observations for each episode of T rows."""
        n_episodes = sum(1 for _ in cutter.cut(self._blocks({*FLAG_ROLES, 'episode', 'step'})))
        if self._n_observations != self._count + n_episodes or self._alignment.always_closes:
            raise DataError(
                f'{self._path} has {self._n_observations} observations for {self._count} actions in '
                f'{n_episodes} episodes. It needs one for each action, and may have one more for each '
                'episode unless an offset or closing_row is set.'
            )
        for index, rows in enumerate(cutter.cut(blocks)):
            start, stop = int(rows['row'][0]) + index, int(rows['row'][-1]) + index + 2
            if episode := cutter.build(rows, self._read({'observation'}, start, stop)['observation']):
                yield episode

    def _blocks(self, roles: set[str]) -> Iterator[Rows]:
        arrays = [self._arrays[name] for role in roles for name in used_names(self._layout, role)]
        row_bytes = 8 + sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays)
        chunk_rows = max((array.chunk_rows for array in arrays), default=1)
        size = max(1, BLOCK_BYTES // row_bytes, min(chunk_rows, _MAX_BLOCK_BYTES // row_bytes))
        for start in range(0, self._count, size):
            numbers = np.arange(start, min(start + size, self._count))
            rows = {'row': numbers, **self._read(roles, start, start + len(numbers))}
            if self._starts is not None:
                index = np.searchsorted(self._starts, numbers, 'right') - 1
                rows['start'] = self._starts[index] == numbers
                is_last = np.searchsorted(self._starts, numbers + 1, 'right') - 1 > index
                is_last |= numbers == self._count - 1
                rows |= {role: flags[index] & is_last for role, flags in self._per_episode.items()}
            yield rows

    def _read(self, roles: set[str], start: int, stop: int) -> Rows:
        leaves: dict[Path, np.ndarray] = {}
        for path, leaf in self._layout.items():
            if path[0] in roles and isinstance(leaf, str):
                leaves[path] = self._rows(path[0], leaf, start, stop)
            elif path[0] in roles:
                parts = [self._rows(path[0], name, start, stop).reshape(stop - start, -1) for name in leaf]
                leaves[path] = np.concatenate(parts, axis=1)
        conventions.check_next_shapes(leaves, self._path)
        return nest(leaves)

    def _rows(self, role: str, name: str, start: int, stop: int) -> np.ndarray:
        values = self._arrays[name].load(start, stop, f'{self._path}: {name!r}')
        if role in NESTED_ROLES:
            return values
        values = values.reshape(stop - start)
        if role in FLAG_ROLES:
            wrong, expected = (values != 0) & (values != 1), 'a flag is 0 or 1'
        else:
            wrong, expected = (values != values) & (role in ('episode', 'step', 'time')), 'it needs a value'
        if wrong.any():
            raise DataError(
                f'{self._path}, row {start + wrong.argmax()}: {name!r} is {values[wrong][0]}, but '
                f'{expected}. If it is something else, set columns={{{role!r}: None}}.'
            )
        return values != 0 if role in FLAG_ROLES else values

    def _is_per_row(self, role: str, name: str, actions: str) -> bool:
        """Checks an array against its role. Flags with one entry per episode are set aside."""
        array = self._arrays[name]
        is_numeric = array.dtype.kind in {'episode': 'biufSU', 'time': 'biufMm'}.get(role, 'biuf')
        if role in ('agent_info', 'time') and not (is_numeric and len(array) == self._count):
            return False
        if not is_numeric:
            held = 'pickled objects, which are never loaded' if array.dtype.hasobject else f'{array.dtype}'
            raise DataError(
                f'{self._path}: {name!r} holds {held}. Save it as an array of numbers, or the parts of a '
                f"dict as '{name}/key'."
            )
        if role not in NESTED_ROLES and math.prod(array.shape[1:]) != 1:
            raise DataError(
                f'{self._path}: {name!r} has shape {array.shape}, but needs one number per step. Put the '
                'episodes or environments one after another on the first axis.'
            )
        if len(array) == (self._n_observations if role == 'observation' else self._count):
            return True
        if self._starts is not None and len(array) == len(self._starts):
            if role in FLAG_ROLES:
                self._per_episode[role] = self._rows(role, name, 0, len(array))
            if role in (*FLAG_ROLES, 'episode', 'step'):
                return False
        raise DataError(
            f'{self._path}: {name!r} has {len(array)} rows, but {actions!r} has {self._count}. Each needs '
            f'one row per step. If it is not the {role}, map that role with the option columns.'
        )

    def _take_starts(self, layout: Layout) -> np.ndarray | None:
        """Takes arrays of indices or lengths out of `layout`, and returns the episodes' first rows."""
        found: dict[str, np.ndarray] = {}
        if (borders := self._arrays.borders) is not None:
            if borders[-1] != self._count or (np.diff(borders) <= 0).any():
                raise DataError(
                    f'{self._path}: {self._arrays.borders_name} puts the ends of episodes at '
                    f'{np.array2string(borders[1:], threshold=8)}, which does not divide its {self._count} '
                    'rows into episodes. It is damaged, or its recording was cut off.'
                )
            found[self._arrays.borders_name] = borders[:-1]
        for role in ('start', 'end', 'length'):
            name = layout.get((role,))
            if not isinstance(name, str) or self._arrays[name].dtype.kind not in 'iuf':
                continue
            array = self._arrays[name]
            if len(array) == self._count and role != 'length' and self._is_flags(array):
                continue
            limits.check_array(array.shape, 8, f'{self._path}: {name!r}')
            values = array.read(0, len(array)).reshape(-1).astype(np.float64)
            del layout[role,]
            found[name] = self._as_starts(role, name, values)
        starts = next(iter(found.values()), None)
        if starts is not None and not all(np.array_equal(starts, other) for other in found.values()):
            names = ' and '.join(map(repr, found))
            raise DataError(f'{self._path}: {names} disagree on where episodes start.')
        return starts

    def _is_flags(self, array: Array) -> bool:
        # As many indices as rows would have to count up from 0 or 1.
        return bool((array.read(0, min(3, len(array))) <= 1).all()) and math.prod(array.shape[1:]) == 1

    def _as_starts(self, role: str, name: str, values: np.ndarray) -> np.ndarray:
        with np.errstate(all='ignore'):
            borders = np.cumsum(values) if role == 'length' else values
            if role == 'end' and len(borders) and borders[-1] == self._count - 1:
                borders = borders + 1  # They point at the last rows, and not past them.
            if role != 'start':
                borders = np.append(0, borders)
            elif not len(borders) or borders[-1] != self._count:
                borders = np.append(borders, self._count)
            is_valid = (np.diff(borders) > 0).all() and (borders % 1 == 0).all()
        if not is_valid or borders[0] != 0 or borders[-1] != self._count:
            shown = np.array2string(values, threshold=8, formatter={'all': '{:g}'.format})
            raise DataError(
                f'{self._path}: {name!r} is {shown}, which does not divide the rows 0 to {self._count - 1} '
                f'into episodes. If it is something else, set columns={{{role!r}: None}}.'
            )
        return borders[:-1].astype(np.int64)
