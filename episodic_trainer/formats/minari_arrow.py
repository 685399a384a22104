"""Minari's Arrow and Parquet storage: a folder for each episode, with a row for each observation."""

import concurrent.futures
import contextlib
import itertools
import os
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from episodic_trainer.data import pytree
from episodic_trainer.formats import arrow_arrays, finding
from episodic_trainer.formats.json_files import read_json

_DERIVED_ATTRIBUTE = re.compile(r'id|total_steps|rewards_(sum|mean|std|max|min)')


@contextlib.contextmanager
def open_episodes(folder: pathlib.Path) -> Iterator[tuple[list[int], Callable[[int], dict[str, Any]]]]:
    """Gives the numbers of the stored episodes in order, and a function that loads one."""
    numbers = sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    following = dict(itertools.pairwise(numbers))
    ahead: dict[int, concurrent.futures.Future[Any]] = {}

    def load(number: int) -> dict[str, Any]:
        """Converts one episode while a thread decodes the next, which Arrow does without the GIL."""
        table = ahead.pop(number).result() if number in ahead else _read_table(folder, number)
        if number in following and is_parquet:
            ahead[following[number]] = thread.submit(_read_table, folder, following[number])
        return {} if table is None else _convert(table, os.path.join(folder, str(number), 'metadata.json'))

    is_parquet = any(folder.glob('0/part-0.parquet'))  # Arrow files need no decoding.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        yield numbers, load


def _read_table(folder: pathlib.Path, number: int) -> Any:
    own = os.path.join(folder, str(number))
    parts = sorted((name for name in os.listdir(own) if name.startswith('part-')), key=finding.natural_key)
    return arrow_arrays.read_tables([os.path.join(own, part) for part in parts]) if parts else None


def _convert(table: Any, metadata: str) -> dict[str, Any]:
    stored = {field.name: arrow_arrays.to_numpy(table[field.name], field) for field in table.schema}
    for name in stored.keys() & {'actions', 'rewards', 'terminations', 'truncations'}:
        # The row of the final observation holds padding in these.
        stored[name] = pytree.take(stored[name], slice(-1))
    if os.path.exists(metadata):
        attributes = read_json(metadata)
        stored['attributes'] = {k: v for k, v in attributes.items() if not _DERIVED_ATTRIBUTE.fullmatch(k)}
    return stored
