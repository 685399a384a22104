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
        """Restores a `state` that `get_state` returned. Arrays that come from a file are read-only."""


class HasSignature(Protocol):
    """A network that says what it takes and gives."""

    signature: NetworkSignature


class Predicts(HasSignature, Protocol):
    """What agents act on: a network or a predictor, with its `signature`."""

    def predict(self, inputs: PyTree, masks: PyTree = None, /) -> PyTree:
        """Returns the heads' outputs, nested like the signature's output and with a batch axis.

        Args:
            inputs: A batch of inputs, nested like the signature's input.
            masks: A batch of masks for the heads whose `mask_mode` is 'legal' or 'add'. A dict may leave
                heads out, and `None` masks nothing.
        """


class Trains(Protocol):
    """The least that a trainer needs of a network."""

    def train(self, data_stream: Callable[[], Iterable[Batch]], n_steps: int, /) -> Metrics:
        """Takes one training step on each batch, and returns the mean metrics.

        Args:
            data_stream: A function without arguments that returns the batches.
            n_steps: How many of those batches to train on.
        """


class Evaluates(Protocol):
    """A network that a trainer can validate.

    If its attribute `needs_whole_batches` is true, it is given batches of the trainer's `batch_size`.
    """

    def evaluate(self, batches: Iterable[Batch], /) -> Metrics:
        """Returns the metrics of `train` on `batches`, without changing anything."""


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
        """Takes one training step on each batch of each chunk, and returns the mean metrics.

        Args:
            chunks: Each holds several batches, end to end.
            batch_size: The number of rows in one training step.
            max_batches: The most batches that any chunk holds.
            on_row_losses: If given, it must be called after each chunk with the unweighted loss of each of
                its rows, before the next chunk is read.
        """


class NormalizesInputs(Protocol):
    """A network to which a trainer shows each training row once, before it trains on it."""

    @property
    def n_observed_inputs(self) -> int | None:
        """How many rows it has been shown; `None` if it does not normalise its inputs."""

    def observe_inputs(self, inputs: PyTree, /) -> None:
        """Adds a batch of `inputs` to its statistics."""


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
        """Copies in all of the given rows, or after an error none of them.

        Args:
            additions: Pairs of a pytree of `[N, ...]` arrays and the keys of its bucket, one key for each
                level of the hierarchy.
        """

    def draw_rows(self, n_batches: int, batch_size: int, rng: np.random.Generator, /) -> PyTree:
        """Returns `n_batches * batch_size` sampled rows, stacked on axis 0.

        Args:
            n_batches: How many batches to sample. They follow one another in the result.
            batch_size: The number of rows in each batch.
            rng: The source of all the randomness, so that a seed repeats a run.
        """


class BucketedStore(Protocol):
    """A store for a trainer with a sampling hierarchy.

    Attributes:
        hierarchy_depth: The number of levels, and so of the keys that name a bucket.
    """

    hierarchy_depth: int

    def bucket_sizes(self) -> dict[tuple[Any, ...], int]:
        """Returns the number of rows in each bucket, by its keys."""


class PrioritizedStore(Protocol):
    """A store that samples by priority, unless its `priority_exponent` is `None`."""

    @property
    def priority_exponent(self) -> float | None:
        """Rows are sampled in proportion to `priority ** priority_exponent`; with `None`, uniformly."""

    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator, /) -> ReplaySample:
        """Returns `n_batches * batch_size` sampled rows with their `SampleInfo`. No key may be negative.

        Args:
            n_batches: How many batches to sample. They follow one another in the result.
            batch_size: The number of rows in each batch.
            rng: The source of all the randomness, so that a seed repeats a run.
        """

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray, /) -> None:
        """Sets the priorities of sampled rows.

        Args:
            keys: The rows' `SampleInfo.key`.
            priorities: The new priority for each key, which is finite and not negative.
        """


class ScannableStore(Protocol):
    """A store whose rows can be shown to a network that normalises its inputs."""

    def snapshot(self, max_rows: int, since: int, /) -> tuple[int, Iterator[PyTree]]:
        """Returns `n_added`, and an iterator over stacks of the stored rows, which yields each row once.

        Args:
            max_rows: The most rows in one stack.
            since: An earlier value of `n_added`. Only the rows that were added since then are included.
        """


class SharedStore(Protocol):
    """A store that other processes fill while a trainer samples from it."""

    def wait_for_rows(self) -> None:
        """Returns once there are enough rows to start an epoch."""

    def batches_within_tolerance(self, batch_size: int, /) -> float:
        """Returns the most batches of `batch_size` rows to sample at once, which may be infinite."""


class Request(NamedTuple):
    """An agent's request for a network's outputs. All pending requests share one call of the network.

    Attributes:
        input: One input, without a batch axis.
        masks: Its masks, for some or all of the heads; `None` masks nothing.
        batched: Whether the input and the masks have a batch axis after all, of any size. The answer then has
            one too.
        network: With a dict of predictors, the name of the one to call. `None` stands for 'agent'.
        entry_point: The name of the entry point to call; `None` for the network as a whole.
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
        info: The dict that the environment returned with that observation.
        rng: The agent's randomness, which belongs to this episode alone.
        signature: The network's signature, or `None` when playing without one.
        memory: The agent's own notes. It is empty at the start of each episode, and kept between its steps.
        signatures: With a dict of predictors, the signature of each.
        actions: The actions taken in the episode so far, by any player.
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
        """Yields one episode for each index.

        Args:
            env: An instance of the environment.
            seed: The seed of the whole collection.
            indices: The numbers of the episodes to make. An episode must depend only on `seed` and its own
                index.
            max_steps: The most steps in an episode; `None` for no limit.
        """


class Agent(Protocol):
    """Chooses actions.

    One agent plays many episodes at once, so whatever it remembers belongs in `situation.memory`.
    """

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision] | Decision:
        """Returns the action to take in `situation`, and a dict to record as that step's `agent_info`.

        To use the network, write it as a generator: `outputs = yield Request(input)`.
        """
