"""Calling traced functions on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from episodic_trainer.support.imports import tf

OnArrays = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def on_arrays(function: Any, device: str) -> OnArrays:
    """Returns a concrete function as one between flat lists of arrays, which it copies to `device` and back.

    The arrays must have the dtypes and shapes that were traced. TensorFlow's own check of that is skipped,
    because it costs as much as several steps of a small model.
    """
    call, captured, to_tensor = function.inference_fn.call_flat, function.captured_inputs, tf.constant

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with tf.device(device):
            return [tensor.numpy() for tensor in call(*map(to_tensor, arrays), *captured)]

    return run
