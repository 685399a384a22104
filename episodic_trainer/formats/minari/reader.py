"""Reads Minari datasets, in any of its three storages."""

import json
import pathlib
from collections.abc import Iterator
from types import ModuleType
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
from episodic_trainer.formats.minari.space_json import parse_space
from episodic_trainer.support.versions import check_version

TITLE = 'Minari'
METADATA = 'metadata.json'
MAIN_DATA = 'main_data.hdf5'

_STORAGES = {'hdf5': 'HDF5', 'arrow': 'Arrow', 'parquet': 'Parquet'}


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
    if path.name == METADATA and _is_metadata(path):
        return folder
    if (
        path.name in (METADATA, MAIN_DATA)
        and (folder / METADATA).is_file()
        and (folder / MAIN_DATA).is_file()
    ):
        return folder
    in_episode = folder.name.isdecimal() and (path.name == METADATA or path.name.startswith('part-'))
    if in_episode and _is_metadata(folder.parent / METADATA):
        return folder.parent
    if path.name == METADATA and any(folder.glob('0/part-0.*')):  # It is damaged, which opening will say.
        return folder
    return path if is_hdf5(path) and _hdf5().holds_episodes(path) else None


def _is_metadata(path: pathlib.Path) -> bool:
    try:
        content = read_text(path)
    except (DataError, OSError):
        return False
    return '"total_episodes"' in content and ('"data_format"' in content or '"minari_version"' in content)


def _hdf5() -> ModuleType:
    from episodic_trainer.formats.minari import hdf5_storage  # Importing h5py is slow.

    return hdf5_storage


def _open(home: pathlib.Path) -> Dataset:
    is_folder = home.is_dir()
    with blame(home / METADATA if is_folder else home):
        metadata = read_json(home / METADATA) if is_folder else _hdf5().read_metadata(home)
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
            **{
                key: parse_space(metadata[key])
                for key in ('observation_space', 'action_space')
                if key in metadata
            },
            **_environment(metadata.get('env_spec')),
        )
    data = home / MAIN_DATA if is_folder and storage == 'hdf5' else home
    return dataset


def _environment(stored: str | None) -> dict[str, Any]:
    """Returns the facts in an `EnvSpec`. Its entry points are left out, so nothing can import them."""
    if not stored:
        return {}
    spec = json.loads(stored)
    steps, threshold = spec.get('max_episode_steps'), spec.get('reward_threshold')
    return {
        'env_id': spec['id'].rpartition(':')[2],  # Gymnasium would import the module in 'module:Name-v0'.
        'env_kwargs': dict(spec.get('kwargs') or {}),
        'env_wrappers': tuple(str(wrapper['name']) for wrapper in spec.get('additional_wrappers') or ()),
        'max_episode_steps': None if steps is None else int(steps),
        'reward_threshold': None if threshold is None else float(threshold),
    }


def _read(dataset: Dataset, data: pathlib.Path, is_finished: bool) -> Iterator[Episode]:
    if data.is_dir():
        storage = arrow_storage.open_episodes(data)
    else:
        storage = _hdf5().open_episodes(data, is_finished=is_finished)
    declared, count, problem = dataset.n_episodes, 0, ''
    with blame(data), storage as (numbers, load):
        for number in numbers:
            try:
                with blame(data, f'episode_{number}'):
                    stored = None
                    stored = check_complete(load(number))
                    episode = decode_episode(stored, dataset)
            except DataError as error:
                # The episode that was being written when a recording was killed lacks its parts.
                if stored is not None or number != numbers[-1] or not count:
                    raise
                problem = f' The last one is left out. {error}'
                break
            count += 1
            yield episode
    if count and (problem or not is_finished or declared not in (None, count)):
        stated = '' if declared in (None, count) else f', though its metadata counts {declared}'
        warn(
            f'{dataset.path} was not recorded or copied to the end: it holds {count} whole episodes{stated}.'
            f'{problem}'
        )
