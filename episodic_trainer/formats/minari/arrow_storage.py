"""Minari's Arrow and Parquet storage: a folder for each episode, with a row for each observation."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import arrow_arrays
from episodic_trainer.formats.io.folders import natural_key
from episodic_trainer.formats.io.json_files import read_json
from episodic_trainer.formats.minari.episode_decoder import DERIVED_ATTRIBUTES

_AHEAD_EPISODES, _AHEAD_BYTES = 64, 1 << 20


@contextlib.contextmanager
def open_episodes(root: pathlib.Path) -> Iterator[tuple[list[int], Iterator[dict[str, Any]]]]:
    """Gives the numbers of the stored episodes in order, and an iterator that loads them."""
    numbers = sorted(int(name) for name in os.listdir(root) if name.isdecimal())
    yield numbers, _load_all(root, numbers)


def _load_all(root: pathlib.Path, numbers: list[int]) -> Iterator[dict[str, Any]]:
    """Short episodes cost calls and not data, so several are loaded at once, while the code is in cache."""
    start = 0
    while folders := [os.path.join(root, str(n)) for n in numbers[start : start + _AHEAD_EPISODES]]:
        try:
            loaded = _load_some(folders)
        except Exception:  # It may be a later episode's error, which must wait for its turn.
            loaded = _load_some(folders[:1])
        start += len(loaded)
        yield from loaded


def _load_some(folders: list[str]) -> list[dict[str, Any]]:
    """Loads the first of `folders`, and those after it until `_AHEAD_BYTES` are held."""
    tables, size = [], 0
    for folder in folders:
        parts = sorted((name for name in os.listdir(folder) if name.startswith('part-')), key=natural_key)
        if not parts:
            raise DataError('It has no rows.')
        tables.append(arrow_arrays.read_tables([os.path.join(folder, part) for part in parts]))
        size += tables[-1].get_total_buffer_size()
        if size > _AHEAD_BYTES:
            break
    loaded = list(map(_columns, tables))
    for folder, stored in zip(folders, loaded, strict=False):
        if os.path.exists(path := os.path.join(folder, 'metadata.json')):
            stored['attributes'] = {k: v for k, v in read_json(path).items() if k not in DERIVED_ATTRIBUTES}
    return loaded


def _columns(table: Any) -> dict[str, Any]:
    stored = arrow_arrays.to_columns(table)
    # The row of the final observation holds padding in these.
    padded = stored.keys() & {'actions', 'rewards', 'terminations', 'truncations'}
    return stored | pytree.take({name: stored[name] for name in padded}, slice(-1))
