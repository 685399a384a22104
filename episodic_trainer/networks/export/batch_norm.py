"""Folding batch normalisation into the weights around it, before a converter does."""

from typing import Any

import numpy as np

from episodic_trainer.networks.export.snapshot import Values
from episodic_trainer.networks.keras_private import all_layers, consumers, inputs_of, producer
from episodic_trainer.networks.lazy_keras import keras


class Folding:
    """Rewrites a model's weights so that it computes the same, while its batch normalisation only adds.

    What a converter then folds is a product with one and a sum with zero, which changes no weight.

    Attributes:
        fixed: The variables that have the same value after every folding, with those values.
        variances: The `id`s of the variables that must not be negative.
    """

    def __init__(self, model: Any) -> None:
        norms = [each for each in all_layers(model) if type(each) is keras.layers.BatchNormalization]
        self._pairs = [(_linear_layer_before(norm), norm) for norm in norms if norm.scale and norm.center]
        self.variances = {id(norm.moving_variance) for norm in norms}
        constants = []
        for linear, norm in self._pairs:
            constants += [(norm.moving_mean, 0), (norm.moving_variance, 1 - np.float32(norm.epsilon))]
            if linear is not None:
                constants += [(norm.gamma, 1), *([(linear.bias, 0)] if linear.use_bias else [])]
        self.fixed = {id(each): np.full(each.shape, value, np.float32) for each, value in constants}

    def __call__(self, values: Values) -> Values:
        folded = values | self.fixed
        for linear, norm in self._pairs:
            gamma, beta, mean, variance = (
                values[id(each)] for each in (norm.gamma, norm.beta, norm.moving_mean, norm.moving_variance)
            )
            scale = gamma / np.sqrt(variance + np.float32(norm.epsilon))
            if linear is None:
                folded[id(norm.gamma)] = scale
            else:
                folded[id(linear.kernel)] = values[id(linear.kernel)] * scale
                mean = mean - values[id(linear.bias)] if linear.use_bias else mean
            folded[id(norm.beta)] = beta - mean * scale
        return folded


def _linear_layer_before(norm: Any) -> Any:
    """Returns the dense or convolutional layer that alone feeds `norm` and feeds nothing else, if any."""
    # A Sequential model connects its layers anew each time that it grows, so one pair has many nodes.
    inputs = inputs_of(norm)
    if len({*map(producer, inputs)}) != 1 or norm.axis not in (-1, len(inputs[0].shape) - 1):
        return None
    layer, layers = producer(inputs[0]), keras.layers
    is_linear = (
        type(layer) in (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
        and layer.activation is keras.activations.linear
        and not getattr(layer, 'lora_enabled', False)
    )
    return layer if is_linear and consumers(layer) == {norm} else None
