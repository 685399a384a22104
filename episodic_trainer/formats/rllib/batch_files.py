"""Reads the batches in RLlib's files, and finds the files that only repeat others."""

import hashlib
import itertools
import pathlib
import re
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import arrow_arrays, json_files, limits
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.support.text import open_text

_RUN_FOLDER = re.compile(r'run-\d+-\d+')


def read_batches(path: pathlib.Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the batches in a file as undecoded columns, each with its place for messages."""
    with blame(path):
        if arrow_arrays.is_parquet(path):
            row = 0
            with arrow_arrays.open_parquet(path) as file:
                for batch in arrow_arrays.parquet_batches(file):
                    yield f'rows {row} to {(row := row + len(batch)) - 1}', arrow_arrays.to_columns(batch)
            return
        with open_text(path) as file:
            for place, record in _records(file, path):
                is_labelled = 'type' in record or 'policy_batches' in record
                is_batch = is_labelled or isinstance(record.get('rewards'), list)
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
            warn(f'{path} is cut off in line {number}, as when a recording is killed. That line is left out.')
            return
        is_first = False
        yield f'line {number}', record


def without_repeats(paths: list[pathlib.Path]) -> list[pathlib.Path]:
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
    _, batch = next(read_batches(path), ('', {}))
    if 'type' in batch or not batch.keys() & {'item', 'eps_id'}:
        return None
    with blame(path):
        return hashlib.sha256(repr(_first(batch)).encode()).digest()


def _first(column: Any) -> Any:
    if isinstance(column, dict):
        return {name: _first(child) for name, child in column.items()}
    return column[:1].tolist() if isinstance(column, np.ndarray) else column[:1]


def _measure(files: list[pathlib.Path]) -> tuple[int, bool]:
    """Returns the number of rows in a write, and whether any of them can occur only once in a recording."""
    size, has_end = 0, False
    for path in files:
        for place, batch in read_batches(path):
            with blame(path, place):
                size += len(batch['item' if 'item' in batch else 'eps_id'])
                flags = batch.get('terminateds'), batch.get('truncateds')
                has_end |= 'item' in batch or any(map(np.any, flags))
    return size, has_end
