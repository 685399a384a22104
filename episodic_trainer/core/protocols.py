"""The interfaces through which the layers, and users' own classes, meet."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard, TypeVar, cast, runtime_checkable

import numpy as np
from typing_extensions import get_protocol_members

from episodic_trainer.core.batches import Batch, ReplaySample
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature

Metrics: TypeAlias = dict[str, float]

AGENT = 'agent'
"""Among several networks, the name of the one that agents act on."""

Role = TypeVar('Role')


def missing_members(candidate: object, protocol: Callable[..., Any]) -> list[str]:
    """Returns the methods and attributes of a protocol that `candidate` lacks."""
    names = sorted(get_protocol_members(cast(type, protocol)))
    # The class is asked first, so that no property is computed.
    return [name for name in names if not (hasattr(type(candidate), name) or hasattr(candidate, name))]


def provides(candidate: object, protocol: Callable[..., Role]) -> TypeGuard[Role]:
    """Says whether `candidate` has all of a protocol. Unlike `isinstance`, it sees through `__getattr__`."""
    return not missing_members(candidate, protocol)


def require(candidate: object, protocol: Callable[..., Role], purpose: str) -> Role:
    """Returns `candidate`, which must have all of a protocol for `purpose`, such as 'Validation'."""
    if missing := missing_members(candidate, protocol):
        raise UsageError(
            f'{purpose} needs {", ".join(missing)}, which {type(candidate).__name__} lacks. See the protocol '
            f'episodic_trainer.{protocol.__name__}.'
        )
    return cast(Role, candidate)


@runtime_checkable
class Stateful(Protocol):
    """Something with state to checkpoint. Trainers and runs save that of any hook with these methods."""

    def get_state(self) -> dict[str, Any]:
        """Returns nested dicts and lists of arrays, numbers, strings and `None`."""

    def set_state(self, state: dict[str, Any], /) -> None:
        """Goes back to what `get_state` returned. Arrays that come from a file are read-only."""


class HasSignature(Protocol):
    """A network that says what it takes and gives."""

    signature: NetworkSignature


class Predicts(HasSignature, Protocol):
    """What agents act on: a network or a predictor, with its `signature`."""

    def predict(self, inputs: PyTree, masks: PyTree = None, /) -> PyTree:
        """Returns the heads' outputs for a batch of inputs."""


class Trains(Protocol):
    """The least that a trainer needs of a network."""

    def train(self, data_stream: Callable[[], Iterable[Batch]], n_steps: int, /) -> Metrics:
        """Takes one step on each of the first `n_steps` batches of `data_stream()`; returns mean metrics."""


class Evaluates(Protocol):
    """A network that a trainer can validate: by `batch_size` rows if its `needs_whole_batches` is true."""

    def evaluate(self, batches: Iterable[Batch], /) -> Metrics:
        """Returns the metrics of `train` without changing anything."""


class MakesPredictors(Protocol):
    """A network that agents can play with while it trains."""

    def predictor(self) -> Predicts:
        """Returns a snapshot that later training does not change. For workers, it must pickle."""


class Learner(Trains, Evaluates, Predicts, MakesPredictors, Stateful, Protocol):
    """A network that a `Run` can train, validate, play with and save, as it does a `KerasNetwork`.

    Each epoch calls `predictor`, `train`, `evaluate` and `get_state`, in that order. `TrainsOnChunks`,
    `NormalizesInputs` and `Cloneable` are the optional parts.
    """


@runtime_checkable
class TrainsOnChunks(Protocol):
    """A network that takes many steps in one call and reports each row's loss, which priorities need."""

    def train_chunks(
        self,
        chunks: Iterable[Batch],
        batch_size: int,
        max_batches: int,
        on_row_losses: Callable[[np.ndarray], None] | None = None,
        /,
    ) -> Metrics:
        """Takes a step on each `batch_size` rows of each chunk, calling `on_row_losses` after each chunk."""


class NormalizesInputs(Protocol):
    """A network to which a trainer shows each training row once, before it trains on it."""

    @property
    def n_observed_inputs(self) -> int | None:
        """How many rows it has been shown; `None` if it wants none."""

    def observe_inputs(self, inputs: PyTree, /) -> None:
        """Counts a batch of inputs into its statistics."""


class Cloneable(Predicts, Protocol):
    """A network of which `BootstrapTargets` can keep a target network.

    Attributes:
        n_steps: The training steps taken so far.
        params: A copy of the weights. It can be set.
    """

    n_steps: int
    params: list[np.ndarray]

    def clone(self) -> 'Cloneable':
        """Returns an independent network with the same weights."""


class Rescalable(Predicts, Protocol):
    """A network whose heads `QLearning` can keep in scale with their targets.

    Attributes:
        n_steps: The training steps taken so far.
    """

    n_steps: int

    @property
    def output_scales(self) -> dict[str, Any]:
        """The unit in which each head learns, by its path."""

    def rescale_output(self, path: str, std: float, /) -> None:
        """Changes a head's unit, and keeps its outputs."""

    def predictor(self) -> Predicts:
        """Returns a frozen snapshot."""


class ReplayStore(Stateful, Protocol):
    """What a trainer needs of its `replay_buffer`. A row is a dict of the fields of `Batch`.

    `BucketedStore`, `PrioritizedStore`, `ScannableStore` and `SharedStore` are the optional parts.

    Attributes:
        capacity: The most rows held.
    """

    capacity: int

    @property
    def n_added(self) -> int:
        """The rows ever added, including those since evicted."""

    @property
    def row_bytes(self) -> int:
        """The size of one row, which decides how many are sampled at once."""

    def __len__(self) -> int:
        """Returns the number of rows held."""

    def add_all(self, additions: Sequence[tuple[PyTree, Sequence[Any]]], /) -> None:
        """Copies in all or none of these pairs: a pytree of `[N, ...]` arrays, and its bucket's keys."""

    def draw_rows(self, n_batches: int, batch_size: int, rng: np.random.Generator, /) -> PyTree:
        """Returns `n_batches * batch_size` rows stacked on axis 0, sampled with `rng`."""


class BucketedStore(Protocol):
    """A store for a trainer with a sampling hierarchy, of `hierarchy_depth` levels."""

    hierarchy_depth: int

    def bucket_sizes(self) -> dict[tuple[Any, ...], int]:
        """Returns the number of rows in each bucket, by its keys."""


class PrioritizedStore(Protocol):
    """A store that samples by priority, unless its `priority_exponent` is `None`."""

    @property
    def priority_exponent(self) -> float | None: ...

    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator, /) -> ReplaySample:
        """Returns `n_batches * batch_size` rows with their `SampleInfo`, whose keys are not negative."""

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray, /) -> None:
        """Sets the priorities of sampled rows."""


class ScannableStore(Protocol):
    """A store whose rows can be shown to a network that normalises its inputs."""

    def snapshot(self, max_rows: int, since: int, /) -> tuple[int, Iterator[PyTree]]:
        """Returns `n_added`, and stacks of at most `max_rows` of the rows that followed the first `since`."""


class SharedStore(Protocol):
    """A store that other processes fill while a trainer samples from it."""

    def wait_for_rows(self) -> None:
        """Returns once there are enough rows to start an epoch."""

    def batches_within_tolerance(self, batch_size: int, /) -> float:
        """Returns the most batches to sample at once, which may be infinite."""


class Request(NamedTuple):
    """An agent's question to a network. All that are pending share one call of it.

    Attributes:
        input: One input, without a batch axis.
        masks: Its masks, for some or all of the heads.
        batched: Says that the input and the masks have a batch axis, of any size. So has the answer.
        network: Which of a dict of predictors is asked. By default it is the one named 'agent'.
        entry_point: Which of its entry points is asked, if not the network as a whole.
    """

    input: PyTree
    masks: PyTree = None
    batched: bool = False
    network: str | None = None
    entry_point: str | None = None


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
        actions: Those taken in the episode so far, by any player.
    """

    env: Any
    observation: PyTree
    info: dict[str, Any]
    rng: np.random.Generator
    signature: NetworkSignature | None
    memory: dict[str, Any] = dataclasses.field(default_factory=dict)
    signatures: dict[str, NetworkSignature] = dataclasses.field(default_factory=dict)
    actions: list[PyTree] = dataclasses.field(default_factory=list)


Decision: TypeAlias = tuple[PyTree, dict[str, PyTree]]
"""An action, and the `agent_info` to record with it."""


class MakesEpisodes(Protocol):
    """An agent that makes whole episodes by itself. `play` and a run then never ask it to act."""

    def make_episodes(self, env: Any, seed: int, indices: range, max_steps: int | None, /) -> Iterable[Any]:
        """Yields an episode for each index, which depends on `seed` and that index alone."""


class Agent(Protocol):
    """Chooses actions. One agent plays many episodes at once, so it keeps nothing of them on itself."""

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision] | Decision:
        """Returns a decision. On the way it may ask the network: `outputs = yield Request(input)`."""
