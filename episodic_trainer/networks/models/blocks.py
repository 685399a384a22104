"""The pieces that the ready-made models share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range
from episodic_trainer.core.pictures import is_picture
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, NetworkSignature
from episodic_trainer.networks.heads.activations import get_activation
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.picture_inputs import with_channels_last

_DETACHED_SIZE = 64


def input_features(
    signature: NetworkSignature,
    inputs: PyTree,
    *,
    with_state: bool = True,
    channels_first: bool | None = None,
) -> dict[int, Tensor]:
    """Returns the input leaves as floats, by index. Noise is left out, since it goes only to its heads."""
    structure, features = signature.input_structure, {}
    for index, tensor in enumerate(structure.flatten(inputs)):
        leaf, path = signature.inputs[index], structure.paths[index]
        if not signature.is_observed(path) and not (path == STATE and with_state):
            continue
        if leaf.n_values:
            tensor = keras.ops.cast(tensor, 'int32')
            tensor = keras.ops.one_hot(tensor - leaf.start if leaf.start else tensor, leaf.n_values)
        elif leaf.dtype != np.float32:
            tensor = keras.ops.cast(tensor, 'float32')
            if leaf.dtype == np.uint8 and is_picture(leaf.shape, channels_first):
                # The minimum changes no value, and is there for the same reason as in `Standardized`.
                tensor = keras.ops.minimum(keras.layers.Rescaling(1 / 255)(tensor), 2.0)
        features[index] = with_channels_last(tensor, leaf.shape, channels_first)
    return features


def join(tensors: Iterable[Tensor]) -> Tensor:
    flat = [tensor if len(tensor.shape) == 2 else keras.layers.Flatten()(tensor) for tensor in tensors]
    return flat[0] if len(flat) == 1 else keras.layers.Concatenate()(flat)


def dense_layers(
    hidden: Tensor, sizes: Sequence[int], activation: Any, dropout: float = 0.0, layer_norm: bool = False
) -> Tensor:
    if not isinstance(sizes, list | tuple):
        raise UsageError(f'hidden_sizes must be a list of sizes, such as (64,), but it is {sizes!r}.')
    get_activation(activation, 'activation')
    for size in sizes:
        size = check_count('A hidden size', size)
        hidden = keras.layers.Dense(size, None if layer_norm else activation)(hidden)
        if layer_norm:
            hidden = keras.layers.Activation(activation)(keras.layers.LayerNormalization()(hidden))
        if check_range('dropout', dropout, 0, 1):
            hidden = keras.layers.Dropout(dropout)(hidden)
    return hidden


def jittered(vector: Tensor, deviation: float) -> Tensor:
    return (
        keras.layers.GaussianNoise(deviation)(vector)
        if check_range('input_jitter', deviation, 0, 1)
        else vector
    )


def with_detached(
    signature: NetworkSignature,
    hidden: PyTree,
    detached: Sequence[str],
    activation: Any,
    vectors: Sequence[Tensor] = (),
) -> PyTree:
    """Returns each head's hidden tensor. A detached one also sees `vectors`: `hidden` serves others."""
    if not detached:
        return hidden
    structure = signature.output_structure
    by_path = dict(zip(structure.paths, structure.broadcast(hidden, 'hidden'), strict=True))
    for path in [detached] if isinstance(detached, str) else detached:
        shared = by_path[check_choice('A detached head', path, by_path)]
        if len(shared.shape) == 2:
            shared = join([shared, *vectors])
        by_path[path] = dense_layers(keras.ops.stop_gradient(shared), (_DETACHED_SIZE,), activation)
    return structure.unflatten(by_path.values())


def convolve(planes: Tensor, n_filters: int, activation: Any, batch_norm: bool, stride: int = 1) -> Tensor:
    """A 3×3 convolution on a grid, and a dense layer on a vector."""
    get_activation(activation, 'activation')
    n_filters = check_count('n_filters', n_filters)
    options = {'activation': None if batch_norm else activation, 'use_bias': not batch_norm}
    if len(planes.shape) == 2:
        planes = keras.layers.Dense(n_filters, **options)(planes)
    else:
        planes = keras.layers.Conv2D(n_filters, 3, stride, 'same', **options)(planes)
    if batch_norm:  # Keras's momentum of 0.99 would leave predictions stale for hundreds of steps.
        planes = keras.layers.Activation(activation)(keras.layers.BatchNormalization(momentum=0.9)(planes))
    return planes
