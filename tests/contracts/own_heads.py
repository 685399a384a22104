"""Kinds of head as a user would write them: a mixture, and flow matching."""

from typing import Any

import keras
import numpy as np
from keras import ops

import episodic_trainer as et


class MixtureKind(et.HeadKind):
    """`[K, 1 + A]`: each component's probability, then its mean."""

    def __init__(self, std: float) -> None:
        self.std = std

    def mode(self, output: np.ndarray) -> np.ndarray:
        return output[output[:, 0].argmax(), 1:]

    def sample(self, output: np.ndarray, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        component = et.CategoricalKind().sample(output[:, 0], rng, temperature)
        return rng.normal(output[component, 1:], temperature * self.std)


class Mixture(et.HeadActivation):
    def __init__(self, n_components: int, std: float) -> None:
        self.n_components, self.std = n_components, std

    def output_kind(self) -> et.HeadKind:
        return MixtureKind(self.std)

    def output_signature(self, target: et.TensorSignature) -> et.TensorSignature:
        return et.TensorSignature((self.n_components, 1 + target.shape[0]))

    def activate(self, logits: Any) -> Any:
        return ops.concatenate([ops.softmax(logits[:, :, :1], axis=1), logits[:, :, 1:]], -1)

    def loss(self, target: Any, logits: Any) -> Any:
        distances = ops.sum(ops.square((logits[:, :, 1:] - target[:, None]) / self.std), -1)
        return -ops.logsumexp(ops.log_softmax(logits[:, :, 0]) - distances / 2, -1)


class Flow(et.FeatureHead):
    """Its noise is a starting point, followed by one more number that picks the time to train on."""

    def __init__(self, n_steps: int, l2: float = 0.0) -> None:
        self.n_steps, self.l2 = n_steps, l2

    def make_layers(self, n_features: int, output_shape: tuple[int, ...]) -> keras.Model:
        inputs = keras.Input((n_features + output_shape[0] + 1,))
        hidden = keras.layers.Dense(32, 'tanh', kernel_regularizer=keras.regularizers.L2(self.l2))(inputs)
        hidden = keras.layers.Dense(32, 'tanh')(hidden)
        return keras.Model(inputs, keras.layers.Dense(output_shape[0])(hidden))

    def forward(self, layers: keras.Model, features: Any, noise: Any) -> Any:
        point = noise[:, :-1]
        for step in range(self.n_steps):
            inputs = ops.concatenate([features, point], -1)
            with_time = ops.pad(inputs, [[0, 0], [0, 1]], constant_values=step / self.n_steps)
            point = point + layers(with_time) / self.n_steps
        return point

    def feature_loss(self, layers: keras.Model, features: Any, target: Any, noise: Any) -> Any:
        start, time = noise[:, :-1], ops.sigmoid(1.7 * noise[:, -1:])
        point = start + time * (target - start)
        return ops.square(layers(ops.concatenate([features, point, time], -1)) - (target - start))
