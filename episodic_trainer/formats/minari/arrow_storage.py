"""Minari's Arrow and Parquet storage: a folder for each episode, with a row for each observation."""

import bisect
import contextlib
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

from episodic_trainer.core import pytree
from episodic_trainer.formats.io import arrow_arrays
from episodic_trainer.formats.io.folders import natural_key
from episodic_trainer.formats.io.json_files import read_json
from episodic_trainer.formats.minari.episode_decoder import DERIVED_ATTRIBUTES

_AHEAD_EPISODES, _AHEAD_BYTES = 64, 1 << 20


@contextlib.contextmanager
def open_episodes(folder: pathlib.Path) -> Iterator[tuple[list[int], Callable[[int], dict[str, Any]]]]:
    """Gives the numbers of the stored episodes in order, and a function that loads one.

    Short episodes are loaded several at a time. Their cost is that of calls and not of data, and a call that
    is repeated at once finds its code in the processor's cache.
    """
    numbers = sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    ahead: dict[int, dict[str, Any]] = {}

    def load(number: int) -> dict[str, Any]:
        if number not in ahead:
            start = bisect.bisect_left(numbers, number)
            try:
                ahead.update(_load_episodes(folder, numbers[start : start + _AHEAD_EPISODES]))
            except Exception:  # It may be a later episode's error, which must wait for its turn.
                ahead.update(_load_episodes(folder, [number]))
        return ahead.pop(number)

    yield numbers, load


def _load_episodes(root: pathlib.Path, numbers: list[int]) -> dict[int, dict[str, Any]]:
    """Loads the first of `numbers`, and those after it until `_AHEAD_BYTES` are held."""
    folders = {number: os.path.join(root, str(number)) for number in numbers}
    tables, size = {}, 0
    for number, folder in folders.items():
        tables[number] = table = _read_table(folder)
        if (size := size + (0 if table is None else table.get_total_buffer_size())) > _AHEAD_BYTES:
            break
    loaded = {number: {} if table is None else _columns(table) for number, table in tables.items()}
    for number, stored in loaded.items():
        if stored and os.path.exists(path := os.path.join(folders[number], 'metadata.json')):
            stored['attributes'] = {k: v for k, v in read_json(path).items() if k not in DERIVED_ATTRIBUTES}
    return loaded


def _read_table(folder: str) -> Any:
    """Returns an episode's rows, or `None` if none were written."""
    parts = sorted((name for name in os.listdir(folder) if name.startswith('part-')), key=natural_key)
    return arrow_arrays.read_tables([os.path.join(folder, part) for part in parts]) if parts else None


def _columns(table: Any) -> dict[str, Any]:
    stored = arrow_arrays.to_columns(table)
    # The row of the final observation holds padding in these.
    padded = stored.keys() & {'actions', 'rewards', 'terminations', 'truncations'}
    return stored | pytree.take({name: stored[name] for name in padded}, slice(-1))
