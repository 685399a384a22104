"""Reads Minari datasets, in any of its three storages."""

import pathlib
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.dataset import Dataset, chain
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.hdf5 import is_hdf5
from episodic_trainer.formats.io.json_files import read_json, read_text
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.minari import arrow_storage, extension
from episodic_trainer.formats.minari.episode_decoder import check_complete, decode_episode
from episodic_trainer.formats.minari.metadata import read_facts
from episodic_trainer.formats.minari.space_json import parse_space
from episodic_trainer.support.imports import LazyModule
from episodic_trainer.support.versions import check_version

TITLE = 'Minari'
METADATA = 'metadata.json'
MAIN_DATA = 'main_data.hdf5'

_STORAGES = {'hdf5': 'HDF5', 'arrow': 'Arrow', 'parquet': 'Parquet'}
_SPACES = ('observation_space', 'action_space')
hdf5_storage: Any = LazyModule(f'{__package__}.hdf5_storage')  # Importing h5py is slow.


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a file of a Minari dataset."""
    return _home(path) is not None


def open_files(paths: list[pathlib.Path]) -> Dataset:
    """Opens the datasets to which the files belong, each of them whole and once."""
    homes = [_home(path) or (path.parent if path.name == METADATA else path) for path in paths]
    return chain([_open(home) for home in {home.resolve(): home for home in homes}.values()])


def _home(path: pathlib.Path) -> pathlib.Path | None:
    """Returns the folder with the dataset's metadata, or `path` itself for an HDF5 file without any."""
    folder = path.parent if path.parent.name else path.parent.absolute()
    # Beside the data it may be damaged, which opening will say.
    if path.name == METADATA and (_is_metadata(path) or any(folder.glob('0/part-0.*'))):
        return folder
    pair = (folder / METADATA, folder / MAIN_DATA)
    if folder / path.name in pair and all(file.is_file() for file in pair):
        return folder
    in_episode = folder.name.isdecimal() and (path.name == METADATA or path.name.startswith('part-'))
    if in_episode and _is_metadata(folder.parent / METADATA):
        return folder.parent
    return path if is_hdf5(path) and hdf5_storage.holds_episodes(path) else None


def _is_metadata(path: pathlib.Path) -> bool:
    try:
        content = read_text(path)
    except (DataError, OSError):
        return False
    return '"total_episodes"' in content and ('"data_format"' in content or '"minari_version"' in content)


def _open(home: pathlib.Path) -> Dataset:
    is_folder = home.is_dir()
    with blame(home / METADATA if is_folder else home):
        metadata = read_json(home / METADATA) if is_folder else hdf5_storage.read_metadata(home)
        storage = metadata.get('data_format', 'hdf5')
        if storage not in _STORAGES:
            raise DataError(f'Its data_format is {storage!r:.40}, not one of {", ".join(_STORAGES)}.')
        ours = metadata.get(extension.NAME)
        if ours is not None:
            check_version('What episodic_trainer added to it', ours['version'], extension.VERSION)
        is_finished = ours is None or ours['finished']
        count = metadata.get('total_episodes') if is_finished else None
        dataset = Dataset(
            path=home,
            format=f'Minari ({_STORAGES[storage]})',
            read=lambda: _read(dataset, data, is_finished),
            n_episodes=None if count is None else int(count),
            **{key: parse_space(metadata[key]) for key in _SPACES if key in metadata},
            **read_facts(metadata),
        )
    data = home / MAIN_DATA if is_folder and storage == 'hdf5' else home
    return dataset


def _read(dataset: Dataset, data: pathlib.Path, is_finished: bool) -> Iterator[Episode]:
    if data.is_dir():
        opened = arrow_storage.open_episodes(data)
    else:
        opened = hdf5_storage.open_episodes(data, is_finished)
    declared, count, problem = dataset.n_episodes, 0, ''
    with blame(data), opened as (numbers, loaded):
        for number in numbers:
            try:
                with blame(data, f'episode_{number}'):
                    stored = check_complete(next(loaded))
            except DataError as error:
                # The episode that was being written when a recording was killed lacks its parts.
                if number != numbers[-1] or not count:
                    raise
                problem = f' The last one is left out. {error}'
                break
            with blame(data, f'episode_{number}'):
                yield decode_episode(stored, dataset)
            count += 1
    if count and (problem or not is_finished or declared not in (None, count)):
        stated = '' if declared in (None, count) else f', though its metadata counts {declared}'
        warn(
            f'{dataset.path} was not recorded or copied to the end: it holds {count} whole episodes{stated}.'
            f'{problem}'
        )
