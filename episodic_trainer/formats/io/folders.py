"""The files of a folder, in the order in which people number them."""

import pathlib
import re
from collections.abc import Callable, Iterator

ZARR_MARKS = ('meta/episode_ends/.zarray', 'meta/episode_ends/zarr.json')
"""The files that stand for a whole zarr store, in its versions 2 and 3."""


def zarr_root(path: pathlib.Path) -> pathlib.Path:
    """Returns the zarr store that `path` stands for, or else `path`."""
    return path.parents[2] if '/'.join(path.parts[-3:]) in ZARR_MARKS else path


def natural_key(path: object) -> list[str | int]:
    """Sorts 'episode_2' before 'episode_10'."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r'([0-9]{1,100})', str(path)))]


def walk(
    path: pathlib.Path,
    stand_in: Callable[[pathlib.Path], pathlib.Path | None] = lambda folder: None,
    seen: set[pathlib.Path] | None = None,
) -> Iterator[pathlib.Path]:
    """Yields the visible files at or beneath `path`. `stand_in` may give one file for a whole folder."""
    seen = set() if seen is None else seen
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in seen:  # Links can form a loop.
        seen.add(path.resolve())
        if file := stand_in(path):
            yield file
            return
        for child in sorted(path.iterdir(), key=natural_key):
            if not child.name.startswith('.') and child.name != '__MACOSX':
                yield from walk(child, stand_in, seen)
