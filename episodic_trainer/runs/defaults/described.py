"""What the defaults ask of an `Experiment`, which imports them."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from episodic_trainer.config.bindings import Config
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.protocols import Agent
from episodic_trainer.formats.dataset import Dataset


class Described(Protocol):
    """`Experiment` describes these."""

    env: Any
    agent: Agent | None
    max_steps: int | None
    data: Any
    max_data_episodes: int | None
    data_recipe: Callable[..., Config] | None
    networks: Any
    signature: Any
    init_from: str | dict[str, str] | None

    @property
    def dataset(self) -> Dataset | None: ...

    @property
    def shifted_action_space(self) -> Any: ...

    def stored_episodes(self, description: str | None = None) -> Iterator[Episode]: ...

    def make_env(self) -> Any: ...

    def play(
        self, agent: Agent | None, predictor: Any, seed: int, **options: Any
    ) -> Generator[Episode, None, None]: ...
