"""What every reader gives back."""

import dataclasses
import pathlib
from collections.abc import Callable, Iterator

from episodic_trainer.data.episodes import Episode
from episodic_trainer.data.pytree import PyTree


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

    def __iter__(self) -> Iterator[Episode]:
        return self.read()
