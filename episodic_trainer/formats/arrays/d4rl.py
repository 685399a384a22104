"""HDF5 files of flat arrays with one row per step, as D4RL lays them out."""

import pathlib
import warnings
from collections.abc import Iterator

from episodic_trainer.core.episodes import Episode
from episodic_trainer.formats.arrays import hdf5_arrays
from episodic_trainer.formats.arrays.flat import FlatFile
from episodic_trainer.formats.dataset import Dataset, common_path
from episodic_trainer.formats.io import hdf5
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.rows import conventions
from episodic_trainer.formats.rows.columns import Columns, roles_in
from episodic_trainer.formats.rows.cutter import Alignment


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is HDF5 with arrays of steps at its top. A damaged one counts, to be reported."""
    if not hdf5.is_hdf5(path):
        return False
    try:
        with hdf5.open_file(path) as file:
            names = list(file)
            if len(roles_in(names) & {'observation', 'action', 'reward'}) > 1:
                return True
            lengths = [
                len(hdf5_arrays.array(file, name)) for name in names[:100] if hdf5_arrays.is_array(file, name)
            ]
            return any(length > 1 and lengths.count(length) > 2 for length in lengths)
    except Exception:
        return True


def open_files(
    paths: list[pathlib.Path],
    *,
    columns: Columns | None = None,
    action_offset: int = 0,
    reward_offset: int = 0,
    closing_row: bool = False,
    max_episode_steps: int | None = None,
) -> Dataset:
    """Opens files, each of which holds whole episodes. The options are those of `npz.open_files`."""
    alignment = Alignment(action_offset, reward_offset, closing_row, max_episode_steps)
    root = common_path(paths)
    with blame(paths[0]), hdf5.open_file(paths[0]) as file:
        first = FlatFile(paths[0], dict(hdf5_arrays.arrays_in(file)), columns, alignment)
        if not first.has_borders:
            conventions.report_no_borders(root, is_alone=len(paths) == 1)
        elif first.hides_time_limits:
            warnings.warn(
                f"{root} has no 'timeouts', so an episode that hit a time limit runs on into the next. "
                'If the environment has one, give it as max_episode_steps.',
                stacklevel=2,
            )

    def read() -> Iterator[Episode]:
        for path in paths:
            with blame(path), hdf5.open_file(path) as file:
                yield from FlatFile(path, dict(hdf5_arrays.arrays_in(file)), columns, alignment)

    return Dataset(root, 'D4RL (flat HDF5)', read, max_episode_steps=max_episode_steps)
