"""d3rlpy's HDF5 dumps: arrays for each episode since version 2, and flat arrays before."""

import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays import hdf5_arrays
from episodic_trainer.formats.arrays.flat import Array, FlatFile
from episodic_trainer.formats.dataset import Dataset, common_path
from episodic_trainer.formats.io import hdf5
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows.cutter import Alignment

TITLE = 'd3rlpy'
_MARKS = (('num_episodes', 'columns'), ('num_episodes', 'actions_0'), ('discrete_action', 'terminals'))


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a dump of either kind."""
    if not hdf5.is_hdf5(path):
        return False
    try:
        with hdf5.open_file(path) as file:
            return any(first in file and second in file for first, second in _MARKS)
    except Exception:
        return False


def open_files(paths: list[pathlib.Path]) -> Dataset:
    """Opens dumps, which are read in turn."""
    counts = []
    for path in paths:
        with blame(path), hdf5.open_file(path) as file:
            counts.append(int(_load(file, 'num_episodes')[0]) if 'num_episodes' in file else None)

    def read() -> Iterator[Episode]:
        for path, count in zip(paths, counts, strict=True):
            with blame(path), hdf5.open_file(path) as file:
                if count is None:
                    yield from _flat_episodes(path, file)
                for index in range(count or 0):
                    with blame(path, f'episode {index}'):
                        episode = _episode(file, index)
                    yield episode

    total = None if None in counts else sum(filter(None, counts))
    return Dataset(common_path(paths), 'd3rlpy (HDF5)', read, n_episodes=total)


def _episode(file: Any, index: int) -> Episode:
    name = f'observations_{index}'
    actions, rewards = _load(file, f'actions_{index}'), _load(file, f'rewards_{index}')
    parts = itertools.takewhile(lambda part: part in file, (f'{name}_{i}' for i in itertools.count()))
    return Episode.from_arrays(
        tuple(_load(file, part) for part in parts) or _load(file, name),
        actions[:, 0] if actions.dtype.kind in 'iu' and actions.shape[1:] == (1,) else actions,
        rewards[:, 0] if rewards.shape[1:] == (1,) else rewards,
        terminated=bool(_load(file, f'terminated_{index}')[0]),
    )


def _flat_episodes(path: pathlib.Path, file: Any) -> Iterator[Episode]:
    arrays = dict(hdf5_arrays.arrays_in(file))
    if _load(file, 'discrete_action')[0]:
        stored = hdf5_arrays.array(file, 'actions')
        arrays['actions'] = Array(stored.shape[:1], np.dtype(np.int64), lambda *at: stored.read(*at).ravel())
    # Version 1 began to store its number, and moved each reward to the row of the action that earned it.
    is_early = 'version' not in arrays
    if is_early:
        warn(
            f"{path} has no 'version', so each reward is taken from the row after its action, as d3rlpy did "
            "before 1.0. To take it from the same row, set format='d4rl'."
        )
    yield from FlatFile(path, arrays, {'agent_info': None}, Alignment(reward_offset=int(is_early)))


def _load(file: Any, name: str) -> np.ndarray:
    array = hdf5_arrays.array(file, name)
    if array.dtype.kind not in 'biuf':
        raise DataError(f'{name!r} holds {array.dtype}, not numbers.')
    return array.load(0, len(array), repr(name))
