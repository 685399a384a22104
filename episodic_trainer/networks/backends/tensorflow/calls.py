"""Tracing functions, and calling them on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.inference.runtimes import Wide, feed_signatures
from episodic_trainer.support.forks import check_not_forked
from episodic_trainer.support.lazy_tensorflow import tf
from episodic_trainer.support.tensorflow_private import unchecked_call

HOST = '/device:CPU:0'

OnArrays = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def trace(function: Callable[..., Any], *specs: Any, jit_compile: bool | None = None) -> Any:
    """Returns the concrete function of `function` for arguments like `specs`."""
    return tf.function(function, jit_compile=jit_compile, autograph=False).get_concrete_function(*specs)


def trace_feed(signature: NetworkSignature, function: Callable[..., Any], wide: Wide = None) -> Any:
    """Returns the concrete function of `function(*feed)`, for any batch size."""
    leaves = feed_signatures(signature, wide)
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
        check_not_forked()
        with on_device(device):
            return [tensor.numpy() for tensor in call(*map(to_tensor, arrays), *captured)]

    return run
