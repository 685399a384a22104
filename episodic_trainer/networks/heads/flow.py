"""A head that samples by flow matching."""

import math
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.networks.heads.activations import Standardized
from episodic_trainer.networks.heads.feature_head import FeatureHead
from episodic_trainer.networks.lazy_keras import Tensor, keras

_FREQUENCIES = np.pi * np.array([0.5, 1, 2, 4], np.float32)
_MIN_SPREAD = 0.02
_MIN_TIME_LEFT = 0.3  # The loss is that of the velocity, except near the end, where that is mostly noise.


@configurable
class FlowMatching(FeatureHead):
    """A head that turns noise into a sample of the target, whatever its distribution.

    It suits action chunks. The head first fits the target as a linear function of the features. The flow then
    models the residual, scaled by its typical size, so actions that are absolute positions are no harder to
    learn. The input 'noise' needs one number more than the target has elements.

    Args:
        mean: The target's mean: one number, or one for each element.
        std: The target's standard deviation, above 0: one number, or one for each element.
        width: The number of units in each layer of the flow's residual network.
        n_blocks: The number of residual blocks in that network.
        n_steps: The number of integration steps for one sample. Each calls that network once.
        n_draws: How many noise vectors each row is trained on at once. More than 1 helps when the features
            cost more than this head does, as with pictures.
    """

    def __init__(
        self,
        mean: Any = 0.0,
        std: Any = 1.0,
        width: int = 256,
        n_blocks: int = 3,
        n_steps: int = 10,
        n_draws: int = 1,
    ) -> None:
        checked = Standardized(mean, std)
        self.mean, self.std = checked.mean, checked.std
        self.width, self.n_blocks = check_count('width', width), check_count('n_blocks', n_blocks)
        self.n_steps, self.n_draws = check_count('n_steps', n_steps), check_count('n_draws', n_draws)

    def make_layers(self, n_features: int, output_shape: tuple[int, ...]) -> Any:
        layers, size = keras.layers, math.prod(output_shape)
        features, constant = keras.Input((n_features,)), keras.Input((1,))
        centre = layers.Dense(size, kernel_initializer='zeros', name='centre')(features)
        spread = layers.Dense(size, use_bias=False, kernel_initializer='zeros', name='spread')(constant)
        condition = layers.Dense(self.width, name='condition')(features)

        given, point = keras.Input((self.width,)), keras.Input((size + 2 * len(_FREQUENCIES),))
        hidden = given + layers.Dense(self.width, use_bias=False)(point)
        for _ in range(self.n_blocks):
            change = layers.Dense(self.width, 'silu')(layers.LayerNormalization()(hidden))
            hidden += layers.Dense(self.width)(change)
        end = layers.Reshape(output_shape)(layers.Dense(size, kernel_initializer='zeros')(hidden))
        flow = keras.Model([given, point], end, name='flow')
        point = keras.Input(point.shape[1:])
        return keras.Model([features, constant, point], [centre, spread, flow([condition, point])])

    def forward(self, layers: Any, features: Tensor, noise: Tensor) -> Tensor:
        ops, (shape, point, _) = keras.ops, self._split(layers, noise)
        condition = layers.get_layer('condition')(features)
        for step in range(self.n_steps):
            time = ops.zeros_like(point[:, :1]) + step / self.n_steps
            point += (self._end(layers, condition, point, time) - point) / (self.n_steps - step)
        centre, spread = self._fit(layers, features)
        return ops.reshape(centre + spread * point, (-1, *shape)) * np.float32(self.std) + np.float32(
            self.mean
        )

    def feature_loss(self, layers: Any, features: Tensor, target: Tensor, noise: Tensor) -> Tensor:
        ops, n_draws, (shape, start, chance) = keras.ops, self.n_draws, self._split(layers, noise)
        target = ops.reshape((target - np.float32(self.mean)) / np.float32(self.std), (-1, math.prod(shape)))
        # The fit would shrink any features that it has no use for yet, and so they would never be learned.
        centre, spread = self._fit(layers, ops.stop_gradient(features))
        residual = (target - centre) / spread
        fit_loss = 0.5 * ops.square(residual) + ops.log(spread / _MIN_SPREAD)

        # Standard normal numbers in another order are another draw. Early times, at which the features decide
        # most, come up more often.
        starts = ops.concatenate([ops.roll(start, draw, 1) * (-1) ** draw for draw in range(n_draws)])
        uniform = (1 + ops.erf(chance / math.sqrt(2))) / 2
        time = ops.square(ops.concatenate([(uniform + draw) / n_draws for draw in range(n_draws)]))
        end = ops.tile(ops.stop_gradient(residual), (n_draws, 1))
        condition = ops.tile(layers.get_layer('condition')(features), (n_draws, 1))
        guess = self._end(layers, condition, starts + time * (end - starts), time)
        flow_loss = ops.square((guess - end) / ops.maximum(1 - time, _MIN_TIME_LEFT))
        flow_loss = ops.mean(ops.reshape(flow_loss, (n_draws, -1, *shape)), 0)
        return flow_loss + 0.1 * ops.reshape(fit_loss, (-1, *shape))

    def _fit(self, layers: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the linear fit, and the size of its error in each element."""
        constant = keras.ops.full((1, 1), 10.0)  # So that the size settles within a few hundred steps.
        spread = _MIN_SPREAD + keras.ops.exp(layers.get_layer('spread')(constant))
        return layers.get_layer('centre')(features), spread

    def _end(self, layers: Any, condition: Tensor, point: Tensor, time: Tensor) -> Tensor:
        """Returns where the flow is expected to end. Unlike its velocity, that need not repeat the noise."""
        ops, angles = keras.ops, time * _FREQUENCIES
        end = layers.get_layer('flow')(
            [condition, ops.concatenate([point, ops.sin(angles), ops.cos(angles)], 1)]
        )
        return ops.reshape(end, (-1, point.shape[1]))

    def _split(self, layers: Any, noise: Tensor) -> tuple[tuple[int, ...], Tensor, Tensor]:
        """Returns the output's shape, the noise that a flow starts from, and the number that picks a time."""
        shape = tuple(layers.outputs[-1].shape[1:])
        if noise.shape[1] <= (size := math.prod(shape)):
            raise UsageError(
                f"FlowMatching for the shape {shape} needs {size + 1} numbers in the input 'noise', but it "
                f'has {noise.shape[1]}. Raise input_noise.size.'
            )
        return shape, noise[:, :size], noise[:, -1:]
