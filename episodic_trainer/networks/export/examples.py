"""A few input rows with a network's outputs, against which each copy of that network is checked."""

import math
from typing import NamedTuple

import numpy as np

from episodic_trainer.core.signatures import NetworkSignature

_MAX_ROWS = 8
_MAX_BYTES = 1 << 15
_TOLERANCE = 1e-3


class Examples(NamedTuple):
    """What a network computed, in float32 and on a CPU.

    Attributes:
        feed: The input leaves, then the masks that change outputs.
        outputs: The heads.
        noise: For each head, how far rounding may move it.
    """

    feed: list[np.ndarray]
    outputs: list[np.ndarray]
    noise: list[float]

    def difference(self, signature: NetworkSignature, outputs: list[np.ndarray], slack: float = 1) -> str:
        """Says where `outputs` are not those of the examples; '' if they are, to `slack` times 0.1%."""
        for head, ours, theirs, noise in zip(signature.heads, self.outputs, outputs, self.noise, strict=True):
            if ours.shape != theirs.shape:
                return f'{head} has shape {theirs.shape} in place of {ours.shape}'
            usual = np.abs(ours[np.abs(ours) < 1e8])  # Without the logits of illegal moves.
            margin = _TOLERANCE * (usual.mean() if usual.size else 0) + 1e-6 + noise
            wrong = ~np.isclose(theirs, ours, slack * _TOLERANCE, slack * margin, equal_nan=True)
            if wrong.any():
                return f'{head} gives {theirs[wrong][0]:.6g} in place of {ours[wrong][0]:.6g}'
        return ''


def first_rows(signature: NetworkSignature, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Returns copies of a few rows of a batch's input leaves; of windows, the first step of each."""
    row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in signature.inputs)
    count = min(_MAX_ROWS, 1 + _MAX_BYTES // (1 + row_bytes))
    return [
        np.array(rows[:count] if rows.ndim == 1 + len(leaf.shape) else rows[:count, 0], leaf.dtype)
        for rows, leaf in zip(inputs, signature.inputs, strict=True)
    ]
