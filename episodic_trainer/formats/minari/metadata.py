"""What Minari's `metadata.json` says beyond its storage: the dataset's id, its environment, its authors."""

import json
import os
import pathlib
import re
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.minari import extension
from episodic_trainer.support.imports import gym

_ID = re.compile(r'([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+')
_OF_THE_STORAGE = (
    *('dataset_id', 'data_format', 'jpeg_encoding', 'minari_version', 'observation_space', 'action_space'),
    *('total_episodes', 'total_steps', 'dataset_size', extension.NAME),
)


def local_store() -> pathlib.Path:
    """Returns the folder in which Minari keeps its datasets."""
    return pathlib.Path(os.environ.get('MINARI_DATASETS_PATH') or '~/.minari/datasets').expanduser()


def dataset_id(path: pathlib.Path) -> str:
    """Returns the id for a dataset at `path`. In Minari's own folder, that must be its path from there."""
    name = re.sub(r'[^-\w]', '_', path.name)
    name = name if _ID.fullmatch(name) else f'{name}-v0'
    store, place = local_store().resolve(), path.resolve()
    if not place.is_relative_to(store):
        return name
    relative = place.relative_to(store).as_posix()
    if not _ID.fullmatch(relative):
        raise UsageError(
            f"{path} lies in Minari's folder, where '{relative}' would stop Minari from listing any dataset. "
            f"Give it a name such as '{name}' or 'project/{name}'."
        )
    return relative


def read_facts(metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns fields for a `Dataset`. Entry points stay text in its `metadata`, and are never imported."""
    facts: dict[str, Any] = {'metadata': {k: v for k, v in metadata.items() if k not in _OF_THE_STORAGE}}
    if not metadata.get('env_spec'):
        return facts
    spec = json.loads(metadata['env_spec'])
    steps, threshold = spec.get('max_episode_steps'), spec.get('reward_threshold')
    return facts | {
        'env_id': spec['id'].rpartition(':')[2],  # Gymnasium would import the module in 'module:Name-v0'.
        'env_kwargs': dict(spec.get('kwargs') or {}),
        'env_wrappers': tuple(str(wrapper['name']) for wrapper in spec.get('additional_wrappers') or ()),
        'max_episode_steps': None if steps is None else int(steps),
        'reward_threshold': None if threshold is None else float(threshold),
    }


def facts_to_write(source: Dataset) -> dict[str, Any]:
    """Returns the entries of `metadata.json` that say what `source` says."""
    entries = {key: value for key, value in source.metadata.items() if key not in _OF_THE_STORAGE}
    stored = json.loads(entries.pop('env_spec', None) or '{}')
    if source.env_id is None:
        return entries
    if stored.get('id', '').rpartition(':')[2] != source.env_id:
        entry_point = getattr(gym.registry.get(source.env_id), 'entry_point', None)
        stored = {'id': source.env_id, 'entry_point': entry_point if isinstance(entry_point, str) else None}
    wrappers = stored.get('additional_wrappers') or []
    if [each['name'] for each in wrappers] != list(source.env_wrappers):
        # Gymnasium declines to rebuild a wrapper without kwargs, where it might build the wrong environment.
        wrappers = [{'name': name, 'entry_point': '', 'kwargs': None} for name in source.env_wrappers]
    if unknown := [each['name'] for each in wrappers if each['kwargs'] is None]:
        warn(
            f'Minari will not be able to recover the environment, because the arguments of {unknown[0]} are '
            'not known as JSON. A wrapper gives them through gymnasium.utils.RecordConstructorArgs.'
        )
    spec = stored | {
        'reward_threshold': source.reward_threshold,
        'max_episode_steps': source.max_episode_steps,
        'kwargs': source.env_kwargs,
        'additional_wrappers': wrappers,
    }
    try:
        return entries | {'env_spec': json.dumps(spec)}
    except TypeError as error:
        warn(f'The dataset will not name {source.env_id}, whose arguments cannot be saved: {error}.')
        return entries
