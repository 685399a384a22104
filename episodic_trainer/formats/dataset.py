"""What every reader gives back."""

import collections
import dataclasses
import itertools
import json
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.support.imports import gym

ENV_FACTS = ('env_id', 'env_kwargs', 'env_wrappers', 'max_episode_steps', 'reward_threshold')
"""The attributes of `Dataset` that describe its environment."""


@dataclasses.dataclass
class Dataset:
    """Episodes on disk, with what their files say about them. Each iteration reads them afresh.

    Attributes:
        path: The file or folder.
        format: Its format, as it is shown to people, such as 'Minari (HDF5)'.
        read: A function that starts a lazy pass over the episodes. Iterating over the dataset calls it.
        n_episodes: The number of episodes, if the files state it.
        observation_space: The Gymnasium space of the observations, if the files state it.
        action_space: The Gymnasium space of the actions, if the files state it.
        env_id: The Gymnasium id that the files name. It may not be registered here.
        env_kwargs: The arguments that the environment was made with.
        env_wrappers: The names of the further wrappers that the environment had during the recording.
        max_episode_steps: The environment's time limit.
        reward_threshold: The return from which an episode counts as solved.
        files: The files by which the dataset was found.
        metadata: Whatever else the files say of the whole dataset, such as its author, as JSON data under
            Minari's names. A conversion keeps it.
        left_out_files: The files at its path that are not read, each with the reason.
        columns: For tables and flat arrays, the names of the columns that are read for each role, such as
            'reward'. For a table, they are final once its first episode has been read.
        left_out_columns: The columns that are not read, each with the reason.
        discrete_actions: True if the user has said that actions are classes, and False for quantities;
            otherwise `None`.
        action_words: If a table has words for its actions, the number of each word. It is filled once an
            episode has been read.
        members: For each zip among `files`, the files in it that are read, as in 'steps.zip/a.csv'.
        inputs: The keys of the observation that the user has chosen, if any.
        left_out_inputs: The other keys of the observation, once an episode has been read.
        splits: The number of episodes in each split that the files name, whether it is read or not.
        parts: The datasets that it reads in turn, if there are several.
    """

    path: pathlib.Path
    format: str
    read: Callable[[], Iterator[Episode]]
    n_episodes: int | None = None
    observation_space: PyTree = None
    action_space: PyTree = None
    env_id: str | None = None
    env_kwargs: dict[str, object] = dataclasses.field(default_factory=dict)
    env_wrappers: tuple[str, ...] = ()
    max_episode_steps: int | None = None
    reward_threshold: float | None = None
    files: tuple[pathlib.Path, ...] = ()
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    left_out_files: Mapping[pathlib.Path, str] = dataclasses.field(default_factory=dict)
    columns: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    left_out_columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    discrete_actions: bool | None = None
    action_words: Mapping[str, int] = dataclasses.field(default_factory=dict)
    members: Mapping[pathlib.Path, list[str]] = dataclasses.field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    left_out_inputs: Sequence[str] = ()
    splits: Mapping[str, int] = dataclasses.field(default_factory=dict)
    parts: Sequence['Dataset'] = ()

    @property
    def has_rewards(self) -> bool:
        """False if `columns` shows that the files have no rewards, which are then read as 0."""
        if self.parts:
            return any(part.has_rewards for part in self.parts)
        return not self.columns or 'reward' in self.columns

    def __iter__(self) -> Iterator[Episode]:
        return self.read()


def describe_env(env: Any) -> Dataset:
    """Returns a dataset of no episodes, with the facts of a Gymnasium environment."""
    if not hasattr(env, 'observation_space'):
        raise UsageError(f'source must be a Dataset or a Gymnasium environment, but it is {env!r:.80}.')
    spaces = env.observation_space, env.action_space
    dataset = Dataset(pathlib.Path(), 'the environment', lambda: iter(()), None, *spaces)
    if not isinstance(spec := getattr(env, 'spec', None), gym.envs.registration.EnvSpec):
        return dataset
    dataset.format = dataset.env_id = spec.id
    dataset.env_kwargs, dataset.max_episode_steps = dict(spec.kwargs), spec.max_episode_steps
    dataset.env_wrappers = tuple(wrapper.name for wrapper in spec.additional_wrappers)
    dataset.reward_threshold = spec.reward_threshold
    entry_point = spec.entry_point
    if callable(entry_point):  # Only a class or a function can be named.
        name = getattr(entry_point, '__qualname__', '')
        entry_point = f'{entry_point.__module__}:{name}' if name.isidentifier() else None
    wrappers = [vars(each) | {'kwargs': _as_json(each.kwargs)} for each in spec.additional_wrappers]
    stored = {'id': spec.id, 'entry_point': entry_point, 'additional_wrappers': wrappers}
    dataset.metadata['env_spec'] = json.dumps(stored)
    return dataset


def _as_json(value: Any) -> Any:
    """Returns `value` as JSON data, or `None` if it is not that."""
    try:
        return json.loads(json.dumps(value, default=np.generic.item))
    except TypeError:
        return None


def common_path(paths: list[pathlib.Path]) -> pathlib.Path:
    """Returns the only path, or else the deepest folder that holds them all."""
    is_mixed = len({path.is_absolute() for path in paths}) > 1
    return pathlib.Path(os.path.commonpath([path.absolute() for path in paths] if is_mixed else paths))


def chain(datasets: list[Dataset]) -> Dataset:
    """Returns a dataset that reads `datasets` in turn. It keeps the facts on which they all agree."""
    first = datasets[0]
    if len(datasets) == 1:
        return first

    def shared(*names: str) -> dict[str, Any]:
        facts = [{name: getattr(dataset, name) for name in names} for dataset in datasets]
        return facts[0] if all(each == facts[0] for each in facts) else {}

    def merged(*names: str) -> dict[str, Any]:  # As views, since reading adds to them.
        return {name: collections.ChainMap(*(getattr(each, name) for each in datasets)) for name in names}

    def read() -> Iterator[Episode]:
        yield from itertools.chain.from_iterable(datasets)
        lacking = [each for each in datasets if not each.has_rewards]  # Some tables tell only when read.
        if 0 < len(lacking) < len(datasets):
            warn(f'{lacking[0].path} has no rewards, unlike the data that it is read with. It gets zeros.')

    counts = [dataset.n_episodes for dataset in datasets if dataset.n_episodes is not None]
    return Dataset(
        path=common_path([dataset.path for dataset in datasets]),
        format=' and '.join(dict.fromkeys(dataset.format for dataset in datasets)),
        read=read,
        parts=datasets,
        n_episodes=sum(counts) if len(counts) == len(datasets) else None,
        files=tuple(file for dataset in datasets for file in dataset.files),
        **merged('left_out_files', 'columns', 'left_out_columns', 'action_words', 'members'),
        splits=sum((collections.Counter(dataset.splits) for dataset in datasets), collections.Counter()),
        **shared('discrete_actions'),
        **shared('observation_space'),
        **shared('action_space'),
        **shared(*ENV_FACTS),
        metadata={k: v for k, v in first.metadata.items() if all(d.metadata.get(k) == v for d in datasets)},
    )
