"""Reads Minari datasets, in any of its three storages."""

import functools
import json
import math
import pathlib
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from episodic_trainer.data import pytree
from episodic_trainer.data.episodes import Episode
from episodic_trainer.data.errors import DataError
from episodic_trainer.data.imports import gym
from episodic_trainer.data.pytree import PyTree
from episodic_trainer.formats import images, limits, minari_arrow, minari_extension
from episodic_trainer.formats.blame import blame
from episodic_trainer.formats.dataset import Dataset, chain
from episodic_trainer.formats.json_files import read_json, read_text
from episodic_trainer.formats.minari_spaces import parse_space, subspaces

METADATA = 'metadata.json'
MAIN_DATA = 'main_data.hdf5'

_HDF5_MAGIC = b'\x89HDF\r\n\x1a\n'
_REQUIRED = ('observations', 'actions', 'rewards', 'terminations', 'truncations')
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
    with path.open('rb') as file:
        return path if file.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC and _hdf5().holds_episodes(path) else None


def _is_metadata(path: pathlib.Path) -> bool:
    try:
        content = read_text(path)
    except (DataError, OSError, UnicodeError):
        return False
    return '"total_episodes"' in content and ('"data_format"' in content or '"minari_version"' in content)


def _hdf5() -> ModuleType:
    from episodic_trainer.formats import minari_hdf5  # Importing h5py is slow.

    return minari_hdf5


def _open(home: pathlib.Path) -> Dataset:
    is_folder = home.is_dir()
    with blame(home / METADATA if is_folder else home):
        metadata = read_json(home / METADATA) if is_folder else _hdf5().read_metadata(home)
        storage = metadata.get('data_format', 'hdf5')
        if storage not in _STORAGES:
            raise DataError(f'Its data_format is {storage!r:.40}, not one of {", ".join(_STORAGES)}.')
        extension = metadata.get(minari_extension.NAME)
        if extension is not None:
            minari_extension.check_version(extension['version'])
        is_finished = extension is None or extension['finished']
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
        storage = minari_arrow.open_episodes(data)
    else:
        storage = _hdf5().open_episodes(data, is_finished=is_finished)
    declared, count, problem = dataset.n_episodes, 0, ''
    with blame(data), storage as (numbers, load):
        for number in numbers:
            try:
                with blame(data, f'episode_{number}'):
                    stored = None
                    stored = _complete(load(number))
                    episode = _episode(stored, dataset)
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
        warnings.warn(
            f'{dataset.path} was not recorded or copied to the end: it holds {count} whole episodes{stated}.'
            f'{problem}',
            stacklevel=2,
        )


def _complete(stored: dict[str, Any]) -> dict[str, Any]:
    if missing := [name for name in _REQUIRED if name not in stored]:
        raise DataError(f'It has no {", ".join(missing)}.')
    return stored


def _episode(stored: dict[str, Any], dataset: Dataset) -> Episode:
    rewards, terminations, truncations = (_per_step(stored[name], name) for name in _REQUIRED[2:])
    length = len(rewards)
    if not length or not length == len(terminations) == len(truncations):
        raise DataError(
            f'It has {length} rewards, {len(terminations)} terminations and {len(truncations)} truncations, '
            'but needs one of each for every step.'
        )
    if terminations[:-1].any() or truncations[:-1].any():
        warnings.warn(
            f'{dataset.path} has end flags before the ends of episodes; they are ignored.', stacklevel=2
        )
    observations = _decode(stored['observations'], dataset.observation_space, 'observations', length, 1)
    actions = _decode(stored['actions'], dataset.action_space, 'actions', length, 0)
    agent_info, final_agent_info, info = _split_infos(stored.get('infos', {}), length)
    fields: dict[str, Any] = {
        'action_space_size': _count_actions(dataset.action_space),
        'info': {**info, **_nest(stored.get('attributes', {}))},
        'final_agent_info': final_agent_info or None,
    }
    if minari_extension.NAME in stored:
        fields = minari_extension.decode(stored[minari_extension.NAME])
        if not fields.pop('has_final_observation'):
            observations = pytree.take(observations, slice(length))
    episode = Episode.from_arrays(
        observations,
        actions,
        rewards,
        terminated=bool(terminations[-1]),
        agent_info=agent_info,
        discount=stored.get('discounts'),
        **fields,
    )
    if episode.solved is None and dataset.reward_threshold is not None and episode.return_ is not None:
        episode.solved = episode.return_ >= dataset.reward_threshold
    return episode


def _count_actions(space: Any) -> int | None:
    return int(space.n) if isinstance(space, gym.spaces.Discrete) and space.start == 0 else None


def _per_step(array: Any, name: str) -> np.ndarray:
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind not in 'biuf'
        or array.shape[1:] not in ((), (1,))
    ):
        raise DataError(f'Its {name} are not one number for each step.')
    return array.reshape(-1)


def _decode(node: PyTree, space: Any, name: str, length: int, extra: int) -> PyTree:
    """Returns stored observations or actions as `length + extra` rows, nested and shaped like `space`."""
    if isinstance(node, dict):
        children = _children(node)
        parts = dict.fromkeys(children) if space is None else subspaces(space) or {}
        if list(parts)[:1] == [0]:  # Arrow names the items of a tuple '0', '1', ...
            children = {int(key) if str(key).isdecimal() else key: child for key, child in children.items()}
        if parts.keys() != children.keys():
            raise DataError(f'Its {name} have the parts {list(children)}, but their space has {list(parts)}.')
        return _container(
            {key: _decode(children[key], parts[key], f'{name}/{key}', length, extra) for key in parts}
        )
    if subspaces(space):
        raise DataError(
            f'Its {name} are one array, but their space has the parts {list(subspaces(space) or ())}.'
        )
    if node.shape[:1] != (length + extra,):
        raise DataError(
            f'It has {len(node) if node.ndim else 1} {name}, but its {length} steps need {length + extra}'
            + (': Minari stores the final observation too.' if extra else '.')
        )
    return _decode_leaf(node, getattr(space, 'shape', None), name)


def _decode_leaf(array: np.ndarray, shape: tuple[int, ...] | None, name: str) -> np.ndarray:
    if array.dtype.kind in 'biuf' and shape is not None and array.size == len(array) * math.prod(shape):
        return array.reshape(len(array), *shape)
    # Nothing marks JPEG frames. They are rows of bytes, all of one length if their sizes happen to agree.
    first = array[0]
    is_bytes = isinstance(first, bytes) or (
        isinstance(first, np.ndarray) and first.dtype == np.uint8 and first.ndim == 1
    )
    if is_bytes and bytes(first[:3]) == images.JPEG_MAGIC:
        return images.decode_images([bytes(frame) for frame in array], f'Its {name}', shape)
    array = _as_text(array)
    if array.dtype.kind not in ('biufU' if shape is None else 'biuf'):
        raise DataError(f'Its {name} are neither numbers of one shape, nor text, nor JPEG frames.')
    if shape is not None:
        raise DataError(f'Its {name} have the shape {array.shape[1:]}, but their space has {shape}.')
    return array


def _as_text(array: np.ndarray) -> np.ndarray:
    is_text = array.dtype == object and all(isinstance(item, str) for item in array.flat)
    if not is_text:
        return array
    limits.check_array(array.shape, 4 * max(map(len, array.flat), default=0), 'An array of text')
    return array.astype(str)


def _split_infos(infos: dict[str, Any], length: int) -> tuple[PyTree, PyTree, PyTree]:
    """Returns what Minari's infos say of each step, of the final observation, and of the whole episode."""
    steps: dict[Any, PyTree] = {}
    final: dict[Any, PyTree] = {}
    whole: dict[Any, PyTree] = {}
    for key, node in _children(infos).items():
        if isinstance(node, dict):
            for part, child in zip((steps, final, whole), _split_infos(node, length), strict=True):
                if child:
                    part[key] = child
        elif (array := _as_text(node)).shape[:1] in ((length,), (length + 1,)):
            steps[key] = array[:length]
            if len(array) > length:
                final[key] = array[length]
        else:
            whole[key] = array if array.ndim else array.item()
    return _container(steps), _container(final), _container(whole)


def _children(node: dict[str, PyTree]) -> dict[Any, PyTree]:
    """Undoes the naming of HDF5 members: a tuple's items are '_index_0', ..., and '/' is '%2F'."""
    if node.keys() == {f'_index_{index}' for index in range(len(node))}:
        return {index: node[f'_index_{index}'] for index in range(len(node))}
    return {key.replace('%2F', '/'): child for key, child in node.items()}


def _container(children: dict[Any, PyTree]) -> PyTree:
    return tuple(children.values()) if children and list(children) == list(range(len(children))) else children


def _nest(attributes: dict[str, Any]) -> dict[str, Any]:
    """Turns {'options/level': 3} into {'options': {'level': 3}}."""
    nested: dict[str, Any] = {}
    for path, value in attributes.items():
        *parents, key = path.split('/')
        functools.reduce(lambda node, parent: node.setdefault(parent, {}), parents, nested)[key] = value
    return nested
