"""What every reader gives back."""

import dataclasses
import itertools
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.pytree import PyTree

ENV_FACTS = ('env_id', 'env_kwargs', 'env_wrappers', 'max_episode_steps', 'reward_threshold')
"""The attributes of `Dataset` that describe its environment."""


@dataclasses.dataclass
class Dataset:
    """Episodes on disk, with what their files say about them. Each iteration reads them afresh.

    Attributes:
        path: The file or folder.
        format: Its format, in words for people: 'Minari (HDF5)'.
        read: Starts a lazy pass over the episodes.
        n_episodes: Their number, if the files state it.
        observation_space: The Gymnasium space, if the files state it.
        action_space: Likewise.
        env_id: The Gymnasium id that the files name. It may not be registered here.
        env_kwargs: The arguments that the environment was made with.
        env_wrappers: The names of further wrappers that it was recorded through.
        max_episode_steps: Its time limit.
        reward_threshold: The return from which it counts as solved.
        files: The files by which it was found.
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

    def __iter__(self) -> Iterator[Episode]:
        return self.read()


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

    counts = [dataset.n_episodes for dataset in datasets if dataset.n_episodes is not None]
    return Dataset(
        path=common_path([dataset.path for dataset in datasets]),
        format=' and '.join(dict.fromkeys(dataset.format for dataset in datasets)),
        read=lambda: itertools.chain.from_iterable(datasets),
        n_episodes=sum(counts) if len(counts) == len(datasets) else None,
        files=tuple(file for dataset in datasets for file in dataset.files),
        **shared('observation_space'),
        **shared('action_space'),
        **shared(*ENV_FACTS),
    )
