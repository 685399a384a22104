"""A model's forward pass on a copy of its weights, which predictors and exports are made from."""

import dataclasses
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.inference.runtimes import feed_signatures
from episodic_trainer.networks.backends.tensorflow.calls import HOST, trace_feed
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.objective.objective import model_arguments
from episodic_trainer.networks.precision import in_float32, overriding
from episodic_trainer.support.lazy_tensorflow import tf

Values = dict[int, np.ndarray]
"""A value for each of a model's variables, by its `id`."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A model with fixed weights. Whatever it was trained on, it computes in float32 and needs no GPU."""

    signature: NetworkSignature
    model: Any
    values: Values

    def __call__(self, *feed: Tensor) -> list[Tensor]:
        model = self.model
        state = [
            [tf.constant(self.values[id(each)]) for each in variables]
            for variables in (model.trainable_variables, model.non_trainable_variables)
        ]
        with in_float32(model), overriding(model, 'use_cudnn', False):
            outputs, _ = model.stateless_call(*state, model_arguments(self.signature, feed), training=False)
        return pytree.leaves(outputs)

    def with_values(self, values: Values) -> 'Snapshot':
        """Returns a snapshot in which some variables have other values."""
        return dataclasses.replace(self, values=self.values | values)

    def trace(self) -> Any:
        """Returns a concrete function that holds the weights as constants."""
        return trace_feed(self.signature, self)

    def is_matched_by(self, session: Any) -> bool:
        """Says whether a conversion of this snapshot gives its outputs on some random rows."""
        feed = probe(self.signature)
        with tf.device(HOST):  # A GPU rounds the factors of matrix products.
            expected = [each.numpy() for each in self(*map(tf.constant, feed))]
        return all(
            ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-3, 1e-4)
            for ours, theirs in zip(session.run(feed), expected, strict=True)
        )


def probe(signature: NetworkSignature) -> list[np.ndarray]:
    """Returns a few rows that any model of this signature takes."""
    rng = np.random.default_rng(0)
    return [
        (rng.random((3, *leaf.shape)) * (1 if leaf.dtype.kind == 'f' else min(leaf.n_values or 2, 2)))
        .astype(np.float32 if leaf.dtype.kind == 'f' else int)
        .astype(leaf.dtype)
        + leaf.dtype.type(leaf.start)
        for leaf in feed_signatures(signature)
    ]
