"""Tracing functions, and calling them on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.inference.runtimes import feed_signatures
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.objective.objective import ScanStep
from episodic_trainer.support.lazy_tensorflow import tf
from episodic_trainer.support.tensorflow_private import unchecked_call

HOST = '/device:CPU:0'

OnArrays = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def trace(function: Callable[..., Any], *specs: Any, jit_compile: bool | None = None) -> Any:
    """Returns the concrete function of `function` for arguments like `specs`."""
    return tf.function(function, jit_compile=jit_compile, autograph=False).get_concrete_function(*specs)


def trace_feed(signature: NetworkSignature, function: Callable[..., Any]) -> Any:
    """Returns the concrete function of `function(*feed)`, for any batch size."""
    leaves = feed_signatures(signature)
    specs = [tf.TensorSpec((None, *leaf.shape), leaf.dtype, f'input_{i}') for i, leaf in enumerate(leaves)]
    return trace(lambda *feed: function(*feed), *specs)


def on_arrays(function: Any, device: str) -> OnArrays:
    """Returns a concrete function as one between flat lists of arrays, which it copies to `device` and back.

    The arrays must have the dtypes and shapes that were traced. TensorFlow's own check of that is skipped,
    because it costs as much as several steps of a small model.
    """
    call, captured = unchecked_call(function), function.captured_inputs
    to_tensor, on_device = tf.constant, tf.device

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with on_device(device):
            return [tensor.numpy() for tensor in call(*map(to_tensor, arrays), *captured)]

    return run


def scan(step: ScanStep, state: Tensor, sequences: list[Tensor], n_outputs: int) -> list[Tensor]:
    """The objective's `Scan`. On TensorFlow, `keras.ops.scan` can only output what is like the state."""
    length = sequences[0].shape[1]

    def body(t: Tensor, state: Tensor, history: list[Any]) -> tuple[Tensor, Tensor, list[Any]]:
        following, outputs = step(state, [tf.gather(each, t, axis=1) for each in sequences])
        history = [past.write(t, output) for past, output in zip(history, outputs, strict=True)]
        return t + 1, tf.ensure_shape(following, state.shape), history

    start = (0, state, [tf.TensorArray(tf.float32, length) for _ in range(n_outputs)])
    *_, history = tf.while_loop(
        lambda t, *_: t < length, body, start, parallel_iterations=1, maximum_iterations=length
    )
    return [tf.experimental.numpy.swapaxes(past.stack(), 0, 1) for past in history]
