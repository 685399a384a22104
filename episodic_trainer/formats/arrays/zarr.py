"""Diffusion Policy's replay buffers: a zarr store with flat arrays in `data`, and `meta/episode_ends`."""

import contextlib
import functools
import pathlib
import zipfile
from collections.abc import Iterator

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays import flat
from episodic_trainer.formats.arrays.zarr_arrays import Store
from episodic_trainer.formats.io import archives
from episodic_trainer.formats.io.folders import ZARR_MARKS, zarr_root

TITLE = 'zarr (Diffusion Policy)'


def stand_in(folder: pathlib.Path) -> pathlib.Path | None:
    """Returns the file that speaks for a whole store. It changes whenever an episode is added."""
    return next((folder / name for name in ZARR_MARKS if (folder / name).is_file()), None)


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is what `stand_in` returns, or a store in a zip."""
    return zarr_root(path) != path or archives.zip_kind(path) == 'a zarr store'


@contextlib.contextmanager
def _open(path: pathlib.Path) -> Iterator[flat.Arrays]:
    with contextlib.nullcontext() if path.is_dir() else zipfile.ZipFile(path) as archive:
        store = Store(path, archive)
        arrays, meta = flat.Arrays(store.arrays('data')), store.arrays('meta')
        stored = meta.pop('episode_ends', None)
        if stored is None or not arrays or stored.dtype.kind not in 'iu' or len(stored.shape) != 1:
            raise DataError("it needs arrays of steps in 'data', and whole numbers in 'meta/episode_ends'.")
        arrays.borders = np.append(0, stored.load(0, len(stored), "'meta/episode_ends'").astype(np.int64))
        arrays.borders_name, arrays.observes_the_rest = 'meta/episode_ends', True
        arrays.unread = {f'meta/{name}': 'not numbers for each step' for name in meta}
        yield arrays


open_files = functools.partial(flat.open_files, TITLE, _open, expects_timeouts=False)
