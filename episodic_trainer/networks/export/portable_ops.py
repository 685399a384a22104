"""Stand-ins for the operations that LiteRT or ONNX lacks, or computes less well than TensorFlow."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.networks.keras_private import all_layers
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.support.lazy_tensorflow import tf
from episodic_trainer.support.tensorflow_private import op_callbacks

StandIns = dict[str, Callable[[Any], Tensor]]
"""By the type of an operation, a function from that operation to what replaces its output."""

_SMALL = 0.03  # Below it, four terms of a series are more exact than adding or subtracting one.


@contextlib.contextmanager
def standing_in(stand_ins: StandIns) -> Iterator[None]:
    """Replaces operations in the graphs that this thread traces meanwhile."""

    def replace(
        kind: str, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        return [stand_ins[kind](outputs[0].op)] if graph is not None and kind in stand_ins else None

    op_callbacks.add_op_callback(replace)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(replace)


def _log1p(x: Tensor) -> Tensor:
    return tf.where(tf.abs(x) < _SMALL, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), tf.math.log(1 + x))


def _expm1(x: Tensor) -> Tensor:
    return tf.where(tf.abs(x) < _SMALL, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), tf.exp(x) - 1)


def _softplus(x: Tensor) -> Tensor:
    """LiteRT's own is `log(1 + exp(x))`, which is infinite above 88 and zero below -17."""
    return tf.maximum(x, 0) + _log1p(tf.exp(-tf.abs(x)))


def _bucketize(operation: Any) -> Tensor:
    x = tf.cast(operation.inputs[0], tf.float32)
    return tf.reduce_sum(tf.cast(x[..., None] >= operation.get_attr('boundaries'), tf.int32), -1)


def _cast(operation: Any) -> Tensor:
    """Computes `float32(x - constant)` for a float64 `x`. LiteRT cannot subtract those, but integers it can.

    On either side of a power of two, floats are evenly spaced, and their bits count the spaces.
    """
    source, output = operation.inputs[0], operation.outputs[0]
    if (source.op.type, source.dtype, output.dtype) != ('Sub', tf.float64, tf.float32):
        return output
    x, origin = source.op.inputs[0], tf.get_static_value(source.op.inputs[1])
    if origin is None:
        return output
    exponent = np.round(np.log2(np.where(origin == 0, 1, np.abs(origin))))
    power = np.asarray(np.copysign(2**exponent, origin))
    unit = power * 2.0**-53  # The spacing below the power of two, which is half of that above it.
    spaces = tf.bitcast(x, tf.int64) - power.view(np.int64)
    units = spaces + tf.maximum(spaces, 0) - np.asarray((origin - power) / unit).astype(np.int64)
    rough = tf.cast(x, tf.float32) - np.float32(origin)
    is_near = tf.abs(rough) < np.float32(np.abs(origin) / 4)
    return tf.where(is_near, tf.cast(units, tf.float32) * np.float32(unit), rough)


_FOR_BOTH: StandIns = {
    'Log1p': lambda operation: _log1p(operation.inputs[0]),
    'Expm1': lambda operation: _expm1(operation.inputs[0]),
}
FOR_LITERT = _FOR_BOTH | {'Softplus': lambda operation: _softplus(operation.inputs[0]), 'Cast': _cast}
FOR_ONNX = _FOR_BOTH | {
    'Erfc': lambda operation: 1 - tf.math.erf(operation.inputs[0]),
    'Bucketize': _bucketize,
}


@contextlib.contextmanager
def constant_lookups(model: Any) -> Iterator[None]:
    """Gives each `IntegerLookup` constants in place of its hash table, which no frozen graph can hold."""
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if isinstance(layer, keras.layers.IntegerLookup):
                stack.callback(vars(layer).update, lookup_table=layer.lookup_table)
                vars(layer).update(lookup_table=_SortedTable(layer.lookup_table))
        yield


class _SortedTable:
    """Looks integers up by bisection."""

    def __init__(self, table: Any) -> None:
        with tf.init_scope():
            keys, values = (each.numpy() for each in table.export())
        order = np.argsort(keys)
        self._keys, self._values, self._default = keys[order], values[order], table.default_value.numpy()

    def lookup(self, wanted: Tensor) -> Tensor:
        keys, last = tf.constant(self._keys), len(self._keys) - 1
        place = tf.zeros_like(wanted, tf.int32)
        for bit in reversed(range(last.bit_length())):
            further = tf.minimum(place + (1 << bit), last)
            place = tf.where(tf.gather(keys, further) <= wanted, further, place)
        is_found = tf.equal(tf.gather(keys, place), wanted)
        return tf.where(is_found, tf.gather(self._values, place), self._default)
