"""The interfaces through which the layers, and users' own classes, meet."""

import dataclasses
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from episodic_trainer.core.batches import Batch
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature

Metrics: TypeAlias = dict[str, float]

AGENT = 'agent'
"""Among several networks, the name of the one that agents act on."""


class Predicts(Protocol):
    """A network or a predictor."""

    signature: NetworkSignature

    def predict(self, inputs: PyTree, masks: PyTree = None) -> PyTree:
        """Returns the heads' outputs for a batch of inputs."""


class Network(Predicts, Protocol):
    """The least that a trainer needs of a network."""

    def train(self, data_stream: Callable[[], Iterable[Batch]], n_steps: int) -> Metrics:
        """Takes one step on each of the first `n_steps` batches of `data_stream()`."""

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        """Returns the metrics of `train` without changing anything."""


@runtime_checkable
class ChunkNetwork(Protocol):
    """A network that also takes many steps in one call and reports per-row losses, as `KerasNetwork` does."""

    def train_chunks(
        self,
        chunks: Iterable[Batch],
        batch_size: int,
        max_batches: int,
        on_row_losses: Callable[[np.ndarray], None] | None = None,
    ) -> Metrics:
        """Takes a step on each `batch_size` rows of each chunk, calling `on_row_losses` after each chunk."""


@runtime_checkable
class Stateful(Protocol):
    """Something with state to checkpoint. The trainer saves that of any hook with these methods."""

    def get_state(self) -> dict[str, Any]:
        """Returns nested dicts and lists of arrays, numbers, strings and `None`."""

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes back to what `get_state` returned."""


class Request(NamedTuple):
    """An agent's question to a network. All that are pending share one call of it.

    Attributes:
        input: One input, without a batch axis.
        masks: Its masks, for some or all of the heads.
        batched: Says that the input and the masks have a batch axis, of any size. So has the answer.
        network: Which of a dict of predictors is asked. By default it is the one named 'agent'.
    """

    input: PyTree
    masks: PyTree = None
    batched: bool = False
    network: str | None = None


@dataclasses.dataclass
class Situation:
    """What an agent knows when it is asked to act.

    Attributes:
        env: The real environment. A planner steps only copies of it.
        observation: The latest observation.
        info: The dict that came with it.
        rng: The agent's randomness, which belongs to this episode alone.
        signature: The network's signature, or `None` when playing without one.
        memory: Empty at the start of each episode, and kept between its steps.
        signatures: With a dict of predictors, the signature of each.
    """

    env: Any
    observation: PyTree
    info: dict[str, Any]
    rng: np.random.Generator
    signature: NetworkSignature | None
    memory: dict[str, Any] = dataclasses.field(default_factory=dict)
    signatures: dict[str, NetworkSignature] = dataclasses.field(default_factory=dict)


Decision: TypeAlias = tuple[PyTree, dict[str, PyTree]]
"""An action, and the `agent_info` to record with it."""


class Agent(Protocol):
    """Chooses actions. One agent plays many episodes at once, so it keeps nothing of them on itself."""

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision] | Decision:
        """Returns a decision. On the way it may ask the network: `outputs = yield Request(input)`."""
