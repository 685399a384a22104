"""Minari's Arrow and Parquet storage: a folder for each episode, with a row for each observation."""

import contextlib
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

from episodic_trainer.data import pytree
from episodic_trainer.formats import arrow_arrays, finding
from episodic_trainer.formats.json_files import read_json
from episodic_trainer.formats.minari.decoding import DERIVED_ATTRIBUTES


@contextlib.contextmanager
def open_episodes(folder: pathlib.Path) -> Iterator[tuple[list[int], Callable[[int], dict[str, Any]]]]:
    """Gives the numbers of the stored episodes in order, and a function that loads one."""
    numbers = sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    yield numbers, lambda number: _load_episode(os.path.join(folder, str(number)))


def _load_episode(folder: str) -> dict[str, Any]:
    names = os.listdir(folder)
    parts = sorted((name for name in names if name.startswith('part-')), key=finding.natural_key)
    if not parts:
        return {}
    table = arrow_arrays.read_tables([os.path.join(folder, part) for part in parts])
    stored = arrow_arrays.to_columns(table)
    for name in stored.keys() & {'actions', 'rewards', 'terminations', 'truncations'}:
        # The row of the final observation holds padding in these.
        stored[name] = pytree.take(stored[name], slice(-1))
    if 'metadata.json' in names:
        attributes = read_json(os.path.join(folder, 'metadata.json'))
        stored['attributes'] = {k: v for k, v in attributes.items() if k not in DERIVED_ATTRIBUTES}
    return stored
