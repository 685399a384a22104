"""A recurrent network's states, as the rows of numbers in which searches keep them."""

import math
from collections.abc import Sequence

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, NetworkSignature, signature_leaves


class Recurrence:
    """Turns the states of a network into `[B, size]` float32, and back."""

    def __init__(self, signature: NetworkSignature, agent: str) -> None:
        if set(signature.input) != {'observation', STATE}:
            raise UsageError(
                f"{agent} gives a recurrent network the inputs 'observation' and '{STATE}', but this one "
                f'takes {list(signature.input)}.'
            )
        self._structure, self._leaves = signature_leaves(signature.input[STATE], 'the state')
        self._ends = np.cumsum([math.prod(leaf.shape) for leaf in self._leaves]).tolist()
        self.size: int = self._ends[-1]

    def pack(self, states: PyTree) -> np.ndarray:
        """Returns the rows of a batch of states."""
        leaves = self._structure.flatten(states, f"The network's '{STATE}'")
        return np.concatenate([np.reshape(x, (len(x), -1)) for x in leaves], 1, dtype=np.float32)

    def unpack(self, rows: np.ndarray) -> PyTree:
        """Returns the states in some rows, or the state in one."""
        parts = zip(self._leaves, [0, *self._ends], self._ends, strict=False)
        return self._structure.unflatten(
            rows[..., start:end].reshape(rows.shape[:-1] + leaf.shape).astype(leaf.dtype)
            for leaf, start, end in parts
        )

    def inputs(self, observations: PyTree, rows: np.ndarray) -> PyTree:
        """Returns the network's inputs: a list for a list of observations, and otherwise a batch."""
        if type(observations) is not list:
            return {'observation': observations, STATE: self.unpack(rows)}
        return [
            {'observation': x, STATE: self.unpack(row)} for x, row in zip(observations, rows, strict=True)
        ]

    def held(self, situations: Sequence[Situation]) -> np.ndarray:
        """Returns the rows with which these episodes meet their latest observations. They begin at zeros."""
        zeros = self.unpack(np.zeros(self.size))
        return self.pack(pytree.stack([each.memory.get(STATE, zeros) for each in situations]))
