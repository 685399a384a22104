"""Reads episodes from files of any supported format."""

import dataclasses
import functools
import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, check_choice
from episodic_trainer.formats import discovery
from episodic_trainer.formats.dataset import Dataset, chain, common_path
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.options import check_options, option_names


@configurable
def open_dataset(path: discovery.Paths, *, format: str | None = None, **options: Any) -> Dataset:
    """Finds the episodes at `path`, and reads what their files say about them.

    Args:
        path: A file, a shard or sidecar of a dataset, a folder above any of these, a glob, the id of
            a Minari dataset on this machine, or a list of such.
        format: 'minari', 'rlds', 'tf_agents', 'example_episodes', 'rllib', 'd3rlpy', 'd4rl', 'npz'
            or 'tables'. By default it is detected from the content.
        **options: Those of the format's reader.

    Raises:
        DataError: A file is missing, damaged or of an unknown kind. Iterating may raise it too.
    """
    readers = discovery.readers()
    if format is not None:
        check_choice('format', format, readers)
    found = discovery.find_files(path, format)
    titles = ' and '.join(readers[name].TITLE for name in found)
    known = {option for name in found for option in option_names(readers[name].open_files)}
    check_options(f'The reader for {titles}', options, sorted(known))
    return chain([_open(name, files, options) for name, files in found.items()])


@configurable
def read_episodes(path: discovery.Paths, *, format: str | None = None, **options: Any) -> Iterator[Episode]:
    """Lazily yields the episodes at `path`. The arguments are those of `open_dataset`."""
    if format is not None:  # Passing None would override a gin binding.
        options['format'] = format
    return iter(open_dataset(path, **options))


def _open(format: str, files: list[pathlib.Path], options: dict[str, Any]) -> Dataset:
    open_files = discovery.readers()[format].open_files
    own = {name: options[name] for name in option_names(open_files) if name in options}
    with blame(common_path(files)):
        dataset = open_files(files, **own)
    return dataclasses.replace(dataset, read=functools.partial(_read, dataset), files=tuple(files))


def _read(dataset: Dataset) -> Iterator[Episode]:
    with blame(dataset.path):
        episodes = iter(dataset)
    for index in itertools.count():
        with blame(dataset.path, f'episode {index}'):
            episode = next(episodes, None)
        if episode is None:
            break
        yield episode
    if not index:
        raise DataError(f'{dataset.path} holds no whole episode.')
