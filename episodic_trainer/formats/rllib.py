"""Reads RLlib's offline data: JSON batches, and rows of steps or of episode chunks from Ray Data."""

import hashlib
import itertools
import pathlib
import re
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from episodic_trainer.data.episodes import Episode
from episodic_trainer.data.errors import DataError, UsageError
from episodic_trainer.formats import arrow_arrays, json_files, limits, rllib_fragments, rllib_values
from episodic_trainer.formats.blame import blame
from episodic_trainer.formats.dataset import Dataset, common_path
from episodic_trainer.formats.rllib_fragments import Fragment

_HEAD_CHARACTERS = 1 << 16
_JSON_LINE = re.compile(r'^[ \t]*[{\[]', re.MULTILINE)
_BATCH = re.compile(r'"type"\s*:\s*"(Sample|MultiAgent)Batch"|"policy_batches"\s*:')
_ROW = re.compile(r'"eps_id"\s*:[^\n]*"(module_id|new_obs)"\s*:')
_RUN_FOLDER = re.compile(r'run-\d+-\d+')


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a file that RLlib wrote."""
    if _is_parquet(path):
        try:
            with arrow_arrays.open_parquet(path) as file:
                schema = file.schema_arrow
            return {'eps_id', 'obs', 'new_obs'} <= set(schema.names) or schema.names == ['item']
        except Exception as error:
            if isinstance(error.__cause__, ImportError):
                raise
            return False
    with json_files.open_text(path) as file:
        head = file.read(_HEAD_CHARACTERS)
    return bool(_JSON_LINE.search(head) and (_BATCH.search(head) or _ROW.search(head)))


def open_files(paths: list[pathlib.Path], *, module_id: str | None = None) -> Dataset:
    """Opens the files of a recording. In multi-agent data, each agent has episodes of its own.

    Args:
        paths: The files, in the order in which they were written.
        module_id: Keeps only the episodes of the policy with this id.
    """
    root = common_path(paths)
    kinds = dict.fromkeys('Parquet' if _is_parquet(path) else 'JSON' for path in paths)
    return Dataset(root, f'RLlib ({" and ".join(kinds)})', lambda: _read(paths, root, module_id))


def _is_parquet(path: pathlib.Path) -> bool:
    with path.open('rb') as file:
        return file.read(len(arrow_arrays.PARQUET_MAGIC)) == arrow_arrays.PARQUET_MAGIC


def _read(paths: list[pathlib.Path], root: pathlib.Path, module_id: str | None) -> Iterator[Episode]:
    joiner = rllib_fragments.Joiner()
    modules = set()
    for path in _without_repeats(paths):
        for place, batch in _batches(path):
            with blame(path, place):
                for fragment in _fragments(batch):
                    modules.add(module := dict(fragment.identity).get('module_id'))
                    if module_id in (None, module):
                        yield from joiner.add(fragment)
    yield from joiner.finish()
    if module_id not in (None, *modules):
        raise UsageError(f'{root} has no module_id {module_id!r}, only {sorted(map(str, modules))}.')
    if joiner.n_broken:
        warnings.warn(
            f'{root}: steps are missing from {joiner.n_broken} episodes, so each unbroken stretch is read as '
            'an episode of its own. Check that all the files of the recording are there.',
            stacklevel=2,
        )


def _fragments(batch: dict[str, Any]) -> Iterator[Fragment]:
    if 'policy_batches' in batch:
        for policy_id, columns in batch['policy_batches'].items():
            yield from rllib_fragments.from_columns(columns, policy_id)
    elif list(batch) == ['item']:
        for item in batch['item']:
            yield from rllib_fragments.from_state(rllib_values.load_state(item))
    else:
        yield from rllib_fragments.from_columns(batch)


def _batches(path: pathlib.Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the batches in a file as undecoded columns, each with its place for messages."""
    with blame(path):
        if _is_parquet(path):
            row = 0
            for batch in arrow_arrays.parquet_batches(path):
                columns = {f.name: arrow_arrays.to_numpy(batch[f.name], f) for f in batch.schema}
                yield f'rows {row} to {(row := row + len(batch)) - 1}', columns
            return
        with json_files.open_text(path) as file:
            for place, record in _records(file, path):
                is_batch = (
                    'type' in record or 'policy_batches' in record or isinstance(record.get('rewards'), list)
                )
                yield place, record if is_batch else {name: [value] for name, value in record.items()}


def _records(file: TextIO, path: pathlib.Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the JSON objects in a file: one to a line, or a whole document that someone has reformatted."""
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(limits.MAX_RECORD_BYTES + 1), ''), 1):
        limits.check_record_size(len(line), f'Line {number}')
        if not (content := line.strip('\ufeff\x1a \t\n')):
            continue
        if is_first and (content == '{' or content.startswith('[')):
            for index, record in enumerate(json_files.parse_sequence(json_files.read_text(path))):
                yield f'batch {index}', record
            return
        try:
            record = json_files.parse_object(content, f'Line {number}')
        except DataError:
            if is_first or line.endswith('\n'):
                raise
            warnings.warn(
                f'{path} is cut off in line {number}, as when a recording is killed. That line is left out.',
                stacklevel=2,
            )
            return
        is_first = False
        yield f'line {number}', record


def _without_repeats(paths: list[pathlib.Path]) -> list[pathlib.Path]:
    """Leaves out each write that a later one repeats.

    Unless `output_max_rows_per_file` is set, RLlib never empties its buffer, so every write of a worker
    starts with all the rows of the one before. Ray Data may split a write over the files of its folder.
    """
    writes: dict[pathlib.Path, list[pathlib.Path]] = {}
    for path in paths:
        writes.setdefault(path.parent if _RUN_FOLDER.fullmatch(path.parent.name) else path, []).append(path)
    if len(writes) == 1:
        return paths
    alike: dict[Any, list[list[pathlib.Path]]] = {}
    for name, files in writes.items():
        alike.setdefault(_first_row(files[0]) or name, []).append(files)
    repeated: set[pathlib.Path] = set()
    for group in alike.values():
        if len(group) > 1:
            sizes, have_ends = zip(*map(_measure, group), strict=True)
            # An agent that is stuck can start several writes alike, but then they neither grow nor end.
            grows = any(earlier < later for earlier, later in itertools.pairwise(sizes))
            if grows or have_ends[0]:
                longest = group[sizes.index(max(sizes))]
                repeated.update(path for files in group if files is not longest for path in files)
    return [path for path in paths if path not in repeated]


def _first_row(path: pathlib.Path) -> bytes | None:
    """Returns a fingerprint of the first row of a file from Ray Data, and `None` for any other file."""
    for _, batch in _batches(path):
        if 'type' in batch or not batch.keys() & {'item', 'eps_id'}:
            return None
        with blame(path):
            return hashlib.sha256(repr(_first(batch)).encode()).digest()
    return None


def _first(column: Any) -> Any:
    if isinstance(column, dict):
        return {name: _first(child) for name, child in column.items()}
    return column[:1].tolist() if isinstance(column, np.ndarray) else column[:1]


def _measure(files: list[pathlib.Path]) -> tuple[int, bool]:
    """Returns the number of rows in a write, and whether any of them can occur only once in a recording."""
    size, has_end = 0, False
    for path in files:
        for place, batch in _batches(path):
            with blame(path, place):
                size += len(batch['item' if 'item' in batch else 'eps_id'])
                has_end |= 'item' in batch or any(
                    np.any(batch.get(name)) for name in ('terminateds', 'truncateds')
                )
    return size, has_end
