"""How the ready-made models read boards and pictures."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pictures import PICTURE_SIDE, grid_size, is_picture
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.blocks import (
    convolve,
    dense_layers,
    input_features,
    jittered,
    join,
)
from episodic_trainer.networks.models.picture_inputs import with_channels_last

Grids: TypeAlias = dict[tuple[int, ...], list[Tensor]]
"""Inputs `[B, H, W, C]` by their (H, W)."""


def with_coordinates(planes: Tensor) -> Tensor:
    """Adds two planes, which run from -1 to 1 along the rows and along the columns."""
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in planes.shape[1:3]), indexing='ij')
    coordinates = keras.ops.zeros_like(planes[..., :1]) + np.stack(axes, -1).astype(np.float32)
    return keras.layers.Concatenate()([planes, coordinates])


def grids_and_vectors(
    signature: NetworkSignature,
    inputs: PyTree,
    channels_first: bool | None,
    encode: Callable[[Tensor], Tensor] | None = None,
    jitter: float = 0.0,
) -> tuple[Grids, list[Tensor]]:
    """Sorts the inputs. A picture counts as the vector that `encode` makes of it, if that is given."""
    raw, grids = signature.input_structure.flatten(inputs), collections.defaultdict(list)
    vectors, encoded = [], []
    for index, tensor in input_features(signature, inputs, channels_first=channels_first).items():
        leaf = signature.inputs[index]
        if not (size := grid_size(leaf.shape, channels_first)):
            vectors.append(jittered(tensor, jitter))
        elif encode and is_picture(leaf.shape, channels_first):
            if leaf.dtype == np.uint8 and not leaf.n_values:  # Bytes are shifted sooner than floats.
                tensor = with_channels_last(raw[index], leaf.shape, channels_first)
            encoded.append(encode(keras.ops.reshape(tensor, (-1, *size, math.prod(tensor.shape[3:])))))
        else:
            grids[size].append(keras.layers.Reshape((*size, -1))(tensor))
    if not (grids or encoded):
        shapes = [leaf.shape for leaf in signature.inputs]
        raise UsageError(
            f'convnet needs an input of shape (H, W) or (H, W, C), but they are {shapes}. Use mlp.'
        )
    return grids, encoded + vectors


def grid_hidden(
    signature: NetworkSignature,
    grids: Grids,
    vectors: list[Tensor],
    trunk: Callable[[Tensor], Tensor],
    n_filters: int,
    hidden_sizes: Sequence[int],
    activation: Any,
    batch_norm: bool,
    downsample: bool | None,
) -> PyTree:
    """Returns each head's hidden tensor. Grids of one size share a tower."""
    head_sizes = [head.output.shape[:2] for head in signature.heads]
    towers = {}
    for size, layers in grids.items():
        planes = layers[0] if len(layers) == 1 else keras.layers.Concatenate()(layers)
        if downsample or (downsample is None and min(size) >= PICTURE_SIDE and size not in head_sizes):
            planes = keras.layers.Conv2D(32, 8, 4, 'same', activation=activation)(planes)
            while max(planes.shape[1:3]) > 16:
                planes = keras.layers.Conv2D(n_filters, 4, 2, 'same', activation=activation)(planes)
        planes = convolve(planes, n_filters, activation, batch_norm)
        if vectors and size in head_sizes:  # Otherwise a per-cell head would never see them.
            planes += keras.layers.Reshape((1, 1, n_filters))(keras.layers.Dense(n_filters)(join(vectors)))
        towers[size] = trunk(planes)
    pooled = dense_layers(join([*towers.values(), *vectors]), hidden_sizes, activation)
    hidden = [
        towers[size] if size in towers and towers[size].shape[1:3] == size else pooled for size in head_sizes
    ]
    return signature.output_structure.unflatten(hidden)
