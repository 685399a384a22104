"""A user's own network: linear regression in NumPy."""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import episodic_trainer as et


class LinearNetwork:
    """Gives `input @ weights + bias`, and takes gradient steps on the squared error."""

    def __init__(self, signature: et.NetworkSignature) -> None:
        self.signature = signature
        self.params: list[np.ndarray] = [np.zeros((*signature.input.shape, 1)), np.zeros(1)]
        self.n_steps = 0

    def predict(self, inputs: Any, masks: Any = None) -> np.ndarray:
        weights, bias = self.params
        return np.asarray(inputs) @ weights + bias

    def train(self, data_stream: Callable[[], Iterable[et.Batch]], n_steps: int) -> dict[str, float]:
        losses = []
        for batch in itertools.islice(data_stream(), n_steps):
            errors = self.predict(batch.input) - batch.target
            weights, bias = self.params
            self.params = [weights - 0.3 * batch.input.T @ errors / batch.size, bias - 0.3 * errors.mean()]
            self.n_steps += 1
            losses.append(np.mean(errors**2))
        return {'loss': float(np.mean(losses))}

    def evaluate(self, batches: Iterable[et.Batch]) -> dict[str, float]:
        errors = np.concatenate([self.predict(batch.input) - batch.target for batch in batches])
        return {'loss': float(np.mean(errors**2))}

    def clone(self) -> 'LinearNetwork':
        return copy.deepcopy(self)

    def predictor(self) -> 'LinearNetwork':
        return self.clone()

    def get_state(self) -> dict[str, Any]:
        return {'params': self.params, 'n_steps': self.n_steps}

    def set_state(self, state: dict[str, Any]) -> None:
        self.params, self.n_steps = state['params'], state['n_steps']


def roles(network: LinearNetwork) -> tuple[et.Learner, et.Cloneable]:
    return network, network
