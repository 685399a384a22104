"""A network's model and objective as TensorFlow functions."""

import functools
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.backend_protocol import Backend, Ending, Steps
from episodic_trainer.networks.backends.tensorflow.calls import (
    HOST,
    OnArrays,
    on_arrays,
    scan,
    trace,
    trace_feed,
)
from episodic_trainer.networks.backends.tensorflow.training_loop import TrainingLoop
from episodic_trainer.networks.keras_private import logits_behind
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.objective.objective import Objective, model_arguments
from episodic_trainer.networks.precision import in_float32
from episodic_trainer.support.lazy_tensorflow import tf

_RESHAPES = ('Reshape', 'Squeeze', 'ExpandDims', 'Transpose', 'Identity', 'Cast')
_UNDOABLE = {'Softmax': 'softmax', 'Sigmoid': 'sigmoid'}
_ACTIVATIONS = (
    *_UNDOABLE,
    'LogSoftmax',
    'Tanh',
    'Relu',
    'Relu6',
    'LeakyRelu',
    'Elu',
    'Selu',
    'Softplus',
    'Exp',
)


class TensorFlowBackend(Backend):
    """The `Backend` that traces each function once for each shape of row, and trains under XLA."""

    def __init__(self, objective: Objective, optimizer: Any, jit_compile: bool | None) -> None:
        self._objective = objective
        self._device = self.device_of(objective.graph.model.trainable_variables)
        self._loop = TrainingLoop(objective, optimizer, jit_compile, self._device)
        self._measures: dict[str, OnArrays] = {}

    @property
    def n_compilations(self) -> int:
        return self._loop.n_compilations

    def take_steps(
        self, rows: Rows, batch_size: int, capacity: int, with_row_losses: bool
    ) -> tuple[Steps, bool]:
        return self._loop.run(rows, batch_size, capacity, with_row_losses)

    def measure(self, rows: Rows) -> list[np.ndarray]:
        def measure(batch: Rows) -> tuple[Tensor, ...]:
            sums, counts, penalty, _ = self._objective.measure(batch, scan, training=False)
            return tf.stack(sums), tf.stack(counts), penalty

        specs = pytree.tree_map(lambda array: tf.TensorSpec((None, *array.shape[1:]), array.dtype), rows)
        key = str(specs)
        if key not in self._measures:
            self._measures[key] = on_arrays(trace(measure, specs), self._device)
        return self._measures[key](pytree.leaves(rows))

    def forward(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        return self._forward(feed)

    @functools.cached_property
    def _forward(self) -> OnArrays:
        signature, model = self._objective.signature, self._objective.graph.model

        def forward(*feed: Tensor) -> list[Tensor]:
            return pytree.leaves(model(model_arguments(signature, feed), training=False))

        with in_float32(model):
            return on_arrays(trace_feed(signature, forward), self._device)

    def read(self, variables: list[Any]) -> list[np.ndarray]:
        return [np.array(each.numpy()) for each in variables]

    def write(self, variables: list[Any], values: list[np.ndarray]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.value.assign(np.array(value, variable.dtype))

    @staticmethod
    def find_device(name: str) -> str:
        devices = {each.name.removeprefix('/device:'): each.name for each in tf.config.list_logical_devices()}
        short = str(name).upper().rpartition('/')[2].removeprefix('DEVICE:')
        if found := devices.get(short) or devices.get(f'{short}:0'):
            return found
        raise UsageError(
            f'device is {name!r}, but TensorFlow sees only {", ".join(devices)}. Choose one of them.'
        )

    @staticmethod
    def device_of(variables: list[Any]) -> str:
        return variables[0].value.device if variables else HOST

    @staticmethod
    def endings(model: Any) -> list[Ending]:
        found = []

        def look(*inputs: Tensor) -> None:
            for output in pytree.leaves(model(list(inputs))):
                undoable = None if logits_behind(output) is None else _UNDOABLE.get(output.op.type)
                operation = output.op
                while operation.type in _RESHAPES:
                    operation = operation.inputs[0].op
                found.append(Ending(undoable, operation.type in _ACTIVATIONS))

        trace(look, *(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in model.inputs))
        return found
