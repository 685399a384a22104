"""What a network needs of the framework under Keras. Each folder in `backends/` provides it for one."""

import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.lazy_keras import keras

Devices = int | Sequence[str]
"""How many devices to use, or their names, such as 'GPU:1'."""


class Chunk(NamedTuple):
    """Batches that are ready to be trained on."""

    n_steps: int
    arrays: list[Any]  # Each `[capacity, B, ...]`, of which the first `n_steps` count.
    nesting: Any

    @property
    def batches(self) -> Rows:
        return self.nesting.unflatten(self.arrays)


class Steps(NamedTuple):
    """What the steps on one chunk came to. Reading a field may wait for them to end."""

    n_steps: Any
    sums: Any  # Of the summaries that `Objective.training_loss` gave, each with the gradient's norm last.
    last: Any  # The latest summary alone.
    is_finite: Any  # Whether the latest loss and the weights are.
    row_losses: Any  # `[capacity, B]`, when asked for.


class Ending(NamedTuple):
    """How one output of a user's model is made."""

    undoable: str | None  # 'softmax' or 'sigmoid', if one comes last and its logits can be had.
    is_activated: bool  # Whether any activation comes last, reshaping aside.


class Backend(Protocol):
    """Runs one network's model and objective. It takes and gives NumPy arrays."""

    n_compilations: int  # Of its training loop.
    runs_ahead: bool = False  # Whether `take_steps` may return before the steps have ended.

    def __init__(self, objective: Any, optimizer: Any, jit_compile: bool | None) -> None:
        """Takes an `Objective`, and an optimizer that is built for its model."""

    def place(self, rows: Rows, batch_size: int, capacity: int) -> Chunk:
        """Cuts rows into at most `capacity` batches. It may copy them to the devices, while those work."""

    def take_steps(self, chunk: Chunk, with_row_losses: bool) -> Steps:
        """Takes a step on each batch, and stops after a loss that is not finite."""

    def measure(self, rows: Rows) -> list[np.ndarray]:
        """Returns the sums, the counts and the penalty of `Objective.measure`, outside training."""

    def forward(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        """Returns the heads, computed in float32 from the live weights, for what `feed_signatures` lists."""

    def read(self, variables: list[Any]) -> list[np.ndarray]:
        """Returns copies of the values of some of the model's or the optimizer's variables."""

    def write(self, variables: list[Any], values: list[np.ndarray]) -> None:
        """Sets some of the model's or the optimizer's variables to values of the same shapes."""

    @staticmethod
    def find_devices(wanted: Devices) -> list[str]:
        """Returns the full names of the devices, and refuses any that is missing or cannot be used."""

    @staticmethod
    def device_of(variables: list[Any]) -> str:
        """Returns the full name of the device that holds the variables; without any, that of the CPU."""

    @staticmethod
    def endings(model: Any) -> list[Ending]:
        """Returns how each output ends, for a model on a flat list of inputs."""


def backend_class() -> type[Backend]:
    """Returns the `BACKEND` of the folder in `backends/` that is named like the framework Keras runs on."""
    framework = keras.backend.backend()
    package = f'episodic_trainer.networks.backends.{framework}'
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"episodic_trainer needs KERAS_BACKEND=tensorflow or jax, not '{framework}'.")
    return importlib.import_module(package).BACKEND
