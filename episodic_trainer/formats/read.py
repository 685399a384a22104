"""Reads episodes from files of any supported format."""

import collections
import dataclasses
import functools
import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, check_choice, wrong_value
from episodic_trainer.formats import discovery
from episodic_trainer.formats.dataset import Dataset, chain, common_path
from episodic_trainer.formats.inputs import Inputs
from episodic_trainer.formats.io import archives
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.folders import zarr_root
from episodic_trainer.formats.options import check_options, option_names


@configurable
def open_dataset(path: discovery.Paths, *, format: str | None = None, **options: Any) -> Dataset:
    """Returns a `Dataset` of the episodes at `path`. The episodes are read only when you iterate over it.

    Args:
        path: A file, a shard or sidecar of a dataset, a folder above any of these, a glob, the id of a Minari
            dataset on this machine, or a list of such.
        format: 'minari', 'lerobot', 'zarr', 'robomimic', 'imitation', 'pickle', 'rlds', 'tf_agents',
            'example_episodes', 'rllib', 'd3rlpy', 'd4rl', 'npz' or 'tables'. By default it is detected from
            the content.
        **options: The options of the format's reader, which the manual's page on that format lists. Every
            format also takes these two. `discrete_actions=True` makes actions integers, which are cloned as
            classes, and `False` makes them floats. `inputs` lists the keys of a dict observation to keep:
            paths such as 'arm/joints', whole subtrees, or slices of the last axis such as 'state[:2]'.

    Raises:
        DataError: A file is missing, damaged or of an unknown kind. Iterating may raise it too.
    """
    readers = discovery.readers()
    if format is not None:
        check_choice('format', format, readers)
    discrete_actions = options.get('discrete_actions')
    if not isinstance(discrete_actions, bool | None):
        raise wrong_value('discrete_actions', 'True, False or None', discrete_actions)
    inputs = options['inputs'] = Inputs(options.get('inputs'))
    found, left_out = discovery.find_files(path, format)
    titles = ' and '.join(readers[name].TITLE for name in found)
    known = {option for name in found for option in option_names(readers[name].open_files)}
    check_options(f'The reader for {titles}', options, sorted({*known, 'discrete_actions', 'inputs'}))
    dataset = chain([_open(name, files, options) for name, files in found.items()])
    dataset.left_out_files = collections.ChainMap({}, left_out, dataset.left_out_files)  # type: ignore[arg-type]
    dataset.inputs, dataset.left_out_inputs = inputs.keys, inputs.left_out
    return dataset


@configurable
def read_episodes(path: discovery.Paths, *, format: str | None = None, **options: Any) -> Iterator[Episode]:
    """Lazily yields the episodes at `path`.

    Args:
        path: A file, a shard or sidecar of a dataset, a folder above any of these, a glob, the id of a Minari
            dataset on this machine, or a list of such.
        format: The name of a format, as in `open_dataset`. By default it is detected from the content.
        **options: The reader's options, as in `open_dataset`.
    """
    if format is not None:  # Passing None would override a gin binding.
        options['format'] = format
    return iter(open_dataset(path, **options))


def _open(format: str, files: list[pathlib.Path], options: dict[str, Any]) -> Dataset:
    open_files = discovery.readers()[format].open_files
    own = {name: options[name] for name in option_names(open_files) if name in options}
    with blame(common_path([zarr_root(file) for file in files])):
        dataset = open_files(files, **own)
        observation_space = options['inputs'].narrow(dataset.observation_space)
    if (discrete_actions := options.get('discrete_actions')) is not None:
        dataset.discrete_actions = discrete_actions
    if discrete_actions is False and not hasattr(dataset.action_space, 'low'):
        dataset.action_space = None  # Only a Box can still be true of them.
    origins = {file: archives.origin(file) for file in dataset.files or files}
    members = collections.defaultdict(list)
    for file, origin in origins.items():
        if file != origin:
            members[origin].append(archives.as_packed(file))
    return dataclasses.replace(
        dataset,
        path=archives.origin(dataset.path),
        read=functools.partial(_read, dataset, options['inputs']),
        observation_space=observation_space,
        files=tuple(dict.fromkeys(origins.values())),
        members=dict(members),
    )


def _read(dataset: Dataset, inputs: Inputs) -> Iterator[Episode]:
    with blame(dataset.path):
        episodes = iter(dataset)
    for index in itertools.count():
        with blame(dataset.path, f'episode {index}'):
            episode = next(episodes, None)
            if episode is not None and dataset.discrete_actions is not None:
                _declare_actions(episode, dataset.discrete_actions)
            if episode is not None and inputs.keys:
                steps = episode.transition_batch
                now, following = map(inputs.select, (steps.observation, steps.next_observation))
                episode.transition_batch = steps._replace(observation=now, next_observation=following)
        if episode is None:
            break
        yield episode
    if not index:
        raise DataError(f'{dataset.path} holds no whole episode.')


def _declare_actions(episode: Episode, discrete: bool) -> None:
    def convert(rows: np.ndarray) -> np.ndarray:
        if rows.dtype.kind not in ('f' if discrete else 'biu'):
            return rows
        if discrete and not (np.isfinite(rows).all() and (rows % 1 == 0).all()):
            raise DataError('discrete_actions is set, but not every action is a whole number.')
        return rows.astype(np.int64 if discrete else np.float64)

    steps = episode.transition_batch
    episode.transition_batch = steps._replace(action=pytree.tree_map(convert, steps.action))
    if not discrete:
        episode.action_space_size = None
