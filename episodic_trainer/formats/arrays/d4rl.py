"""HDF5 files of flat arrays with one row per step, as D4RL lays them out."""

import contextlib
import functools
import pathlib
from collections.abc import Iterator

from episodic_trainer.formats.arrays import flat, hdf5_arrays
from episodic_trainer.formats.io import hdf5
from episodic_trainer.formats.rows.columns import roles_in

TITLE = 'D4RL'


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is HDF5 with arrays of steps at its top. A damaged one counts, to be reported."""
    if not hdf5.is_hdf5(path):
        return False
    try:
        with hdf5.open_file(path) as file:
            names = list(file)
            if len(roles_in(names)) > 1:
                return True
            arrays = [name for name in names[:100] if hdf5_arrays.is_array(file, name)]
            lengths = [len(hdf5_arrays.array(file, name)) for name in arrays]
            return any(length > 1 and lengths.count(length) > 2 for length in lengths)
    except Exception:
        return True


@contextlib.contextmanager
def _open(path: pathlib.Path) -> Iterator[dict[str, flat.Array]]:
    with hdf5.open_file(path) as file:
        yield dict(hdf5_arrays.arrays_in(file))


open_files = functools.partial(flat.open_files, 'D4RL (flat HDF5)', _open, expects_timeouts=True)
