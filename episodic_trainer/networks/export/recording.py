"""What JAX computes, as plain data, and the same again in TensorFlow, whose converters take nothing else.

Going by JAX's primitives, and not by layers, makes it work for any code that a model has in it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.networks.backends.tensorflow.calls import trace
from episodic_trainer.networks.export.portable_ops import StandIns, standing_in
from episodic_trainer.networks.export.primitives import BROADCASTING, SHAPED
from episodic_trainer.support.lazy_tensorflow import tf


class Value(NamedTuple):
    """A tensor. A size of -k stands for k times the batch size, here and in a step's options."""

    number: int
    shape: tuple[int, ...]
    dtype: str


class Step(NamedTuple):
    primitive: str
    inputs: list[Value | np.ndarray]
    outputs: list[Value]
    options: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Recording:
    """A forward pass with its weights. It is fed `dtypes`, which JAX may narrow to those of `inputs`."""

    dtypes: list[np.dtype]
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value | np.ndarray]

    def __post_init__(self) -> None:
        if missing := {step.primitive for step in self.steps} - {*BROADCASTING, *SHAPED, 'dim_as_value'}:
            raise NotImplementedError(f"JAX's operation {', '.join(sorted(missing))} has no conversion")

    def trace(self, stand_ins: StandIns | None = None) -> Any:
        """Returns a concrete function that holds the weights as constants."""

        def forward(*feed: Any) -> list[Any]:
            with standing_in(stand_ins or {}):
                return self._replay(feed)

        pairs = enumerate(zip(self.inputs, self.dtypes, strict=True))
        return trace(forward, *(tf.TensorSpec((None, *x.shape[1:]), t, f'input_{i}') for i, (x, t) in pairs))

    def _replay(self, feed: Sequence[Any]) -> list[Any]:
        known = {value: tf.cast(x, value.dtype) for value, x in zip(self.inputs, feed, strict=True)}
        rows = tf.shape(feed[0])[0]

        def read(value: Any) -> Any:
            return known[value] if isinstance(value, Value) else value

        def whole(value: Any) -> Any:
            """Broadcasting is put off until now, since most operations do it for nothing."""
            x = read(value)
            pairs = zip(x.shape, value.shape, strict=False)
            if len(x.shape) == len(value.shape) and not any(ours == 1 != size for ours, size in pairs):
                return x
            if isinstance(x, np.ndarray) and min(value.shape) >= 0:
                return np.broadcast_to(x, value.shape)
            return tf.broadcast_to(x, [-size * rows if size < 0 else size for size in value.shape])

        for name, inputs, outputs, options in self.steps:
            if name == 'dim_as_value':
                known[outputs[0]] = tf.cast(-options['dim'] * rows, outputs[0].dtype)
                continue
            rule, operands = (
                BROADCASTING.get(name) or SHAPED[name],
                map(whole if name in SHAPED else read, inputs),
            )
            results = _apply(
                rule, [*operands], options | {'shape': outputs[0].shape, 'dtype': outputs[0].dtype}
            )
            known.update(zip(outputs, results, strict=True))
        return [tf.identity(whole(each)) for each in self.outputs]


def _apply(rule: Any, operands: list[Any], options: dict[str, Any]) -> list[Any]:
    """Returns arrays if all the operands are, so that later rules see indices and weights as they are."""
    if not all(isinstance(each, np.ndarray) for each in operands):
        return tf.nest.flatten(rule(*map(tf.convert_to_tensor, operands), **options))
    with tf.init_scope():
        return [*map(np.asarray, tf.nest.flatten(rule(*map(tf.convert_to_tensor, operands), **options)))]
