"""Ready-made `model_fn`s. Each takes pytree inputs that mix images, vectors and discrete values."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range, wrong_value
from episodic_trainer.core.pictures import PICTURE_SIDE, grid_size, is_picture
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NOISE, STATE, NetworkSignature, TensorSignature
from episodic_trainer.networks.heads.activations import get_activation
from episodic_trainer.networks.heads.output_heads import (
    finish_head,
    make_inputs,
    make_output_heads,
    mask_input,
)
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.graph import Graph, build_graph
from episodic_trainer.networks.models.keypoints import Keypoints
from episodic_trainer.networks.models.picture_inputs import with_channels_last

Grids: TypeAlias = dict[tuple[int, ...], list[Tensor]]
"""Inputs `[B, H, W, C]` by their (H, W)."""

_DETACHED_SIZE = 64


@configurable
def mlp(
    signature: NetworkSignature,
    hidden_sizes: Sequence[int] = (64, 64),
    activation: Any = 'relu',
    output_activation: PyTree = None,
    output_zero_init: PyTree = False,
    *,
    dropout: float = 0.0,
    layer_norm: bool = False,
    input_jitter: float = 0.0,
    detached: Sequence[str] = (),
) -> Any:
    """Flattens and joins all inputs, and passes them through dense layers to the heads.

    In training, normal noise with the deviation `input_jitter` is added to the inputs. The heads whose paths
    are `detached` get a layer of their own, and their losses change nothing that the other heads use.
    """
    inputs = make_inputs(signature.input)
    features = _jittered(_join(_features(signature, inputs).values()), input_jitter)
    hidden = _dense_layers(features, hidden_sizes, activation, dropout, layer_norm)
    hidden = _with_detached(signature, hidden, detached, activation)
    return _model(signature, inputs, hidden, output_activation, output_zero_init)


@configurable
def convnet(
    signature: NetworkSignature,
    *,
    n_layers: int = 5,
    n_filters: int = 64,
    hidden_sizes: Sequence[int] = (128,),
    activation: Any = 'relu',
    batch_norm: bool = False,
    pooling: bool = False,
    picture_encoder: Keypoints | None = None,
    input_jitter: float = 0.0,
    detached: Sequence[str] = (),
    downsample: bool | None = None,
    channels_first: bool | None = None,
    output_activation: PyTree = None,
    output_zero_init: PyTree = False,
) -> Any:
    """3×3 convolutions on the inputs of shape (H, W) or (H, W, C), then dense layers with the others.

    A head whose shape begins with a grid's (H, W) is computed cell by cell, from that grid's features.
    Pictures are first shrunk by strided convolutions to 16 cells a side or fewer, unless such a head
    needs their size; `downsample` overrides that choice.

    A shape that is plainly (C, H, W), or a stack of frames (N, H, W, C), is read as one grid with all of
    those channels; `channels_first` overrides that choice.

    With `pooling`, each cell is told its row and column, and the dense layers see each filter's largest value
    anywhere. What is learned in one place then holds in all, which takes far fewer examples.

    With a `picture_encoder`, each picture has layers of its own, and is read as that describes.
    `input_jitter` and `detached` are as in `mlp`, but grids get no jitter.
    """

    def trunk(planes: Tensor) -> Tensor:
        if pooling:
            planes = _with_coordinates(planes)
        for _ in range(check_count('n_layers', n_layers) - 1):
            planes = _convolve(planes, n_filters, activation, batch_norm)
        return keras.layers.GlobalMaxPooling2D(keepdims=True)(planes) if pooling else planes

    convolve = functools.partial(_convolve, n_filters=n_filters, activation=activation, batch_norm=batch_norm)
    encode = None
    if picture_encoder is not None:
        if isinstance(picture_encoder, type) or not callable(picture_encoder):
            raise wrong_value('picture_encoder', 'an encoder, such as @Keypoints(), or None', picture_encoder)
        encode = functools.partial(
            picture_encoder, n_layers=check_count('n_layers', n_layers), convolve=convolve
        )
    inputs = make_inputs(signature.input)
    grids, vectors = _grids_and_vectors(signature, inputs, channels_first, encode, input_jitter)
    hidden = _grid_hidden(
        signature, grids, vectors, trunk, n_filters, hidden_sizes, activation, batch_norm, downsample
    )
    hidden = _with_detached(signature, hidden, detached, activation)
    return _model(signature, inputs, hidden, output_activation, output_zero_init)


@configurable
def resnet(
    signature: NetworkSignature,
    *,
    n_blocks: int = 4,
    n_filters: int = 64,
    hidden_sizes: Sequence[int] = (128,),
    activation: Any = 'relu',
    batch_norm: bool = True,
    detached: Sequence[str] = (),
    downsample: bool | None = None,
    channels_first: bool | None = None,
    output_activation: PyTree = None,
    output_zero_init: PyTree = False,
) -> Any:
    """`convnet` with residual blocks of two convolutions. Without any grid, the blocks are dense."""

    def trunk(planes: Tensor) -> Tensor:
        for _ in range(check_count('n_blocks', n_blocks)):
            change = _convolve(planes, n_filters, activation, batch_norm)
            change = _convolve(change, n_filters, None, batch_norm)
            planes = keras.layers.Activation(activation)(planes + change)
        return planes

    inputs = make_inputs(signature.input)
    if any(grid_size(leaf.shape, channels_first) for leaf in signature.inputs):
        grids, vectors = _grids_and_vectors(signature, inputs, channels_first)
        hidden = _grid_hidden(
            signature, grids, vectors, trunk, n_filters, hidden_sizes, activation, batch_norm, downsample
        )
    else:
        features = _join(_features(signature, inputs).values())
        features = trunk(_convolve(features, n_filters, activation, batch_norm))
        hidden = _dense_layers(features, hidden_sizes, activation)
    hidden = _with_detached(signature, hidden, detached, activation)
    return _model(signature, inputs, hidden, output_activation, output_zero_init)


@configurable
def recurrent(
    signature: NetworkSignature,
    *,
    cell: str = 'gru',
    hidden_sizes: Sequence[int] = (64,),
    activation: Any = 'relu',
    output_activation: PyTree = None,
    output_zero_init: PyTree = False,
) -> Any:
    """One step of a recurrent network: dense layers, a 'gru' or 'lstm' cell, then the heads.

    The signature's input and output both hold a vector under 'state', whose size is the cell's; an
    LSTM splits it in two. Training on windows repeats this step along them.
    """
    state_signature = signature.input[STATE] if signature.is_recurrent else None
    if not isinstance(state_signature, TensorSignature) or state_signature != signature.output[STATE]:
        raise UsageError(
            "recurrent needs the same vector under 'state' in the signature's input and output. With "
            "infer_signature, use input={'observation': input_observation, 'state': input_state} and give "
            "the head 'state' the target None."
        )
    n_parts = 2 if check_choice('cell', cell, ('gru', 'lstm')) == 'lstm' else 1
    if len(state_signature.shape) != 1 or state_signature.shape[0] % n_parts:
        raise UsageError(f"The state must be a vector, of even size for 'lstm', but it is {state_signature}.")
    inputs = make_inputs(signature.input)
    observed = _features(signature, inputs, with_state=False)
    features = _dense_layers(_join(observed.values()), hidden_sizes, activation)
    cell_class = keras.layers.LSTMCell if cell == 'lstm' else keras.layers.GRUCell
    layer = cell_class(state_signature.shape[0] // n_parts)
    output, states = layer(features, keras.ops.split(inputs[STATE], n_parts, axis=-1))
    hidden = {**dict.fromkeys(signature.output, output), STATE: _join(states)}
    return _model(signature, inputs, hidden, output_activation, output_zero_init)


@configurable
def ensemble(signature: NetworkSignature, *, member_fn: Callable[[NetworkSignature], Any] = mlp) -> Any:
    """Independent copies of a model on the same inputs. Every head's first axis counts the members."""
    sizes = {leaf.shape[:1] for head in signature.heads for leaf in (head.output, head.target)}
    if len(sizes) > 1 or sizes == {()}:
        raise UsageError(
            'In an ensemble, every output and target begins with the number of members, but they begin with '
            f'{sorted(sizes)}. Make the targets with target_ensemble.'
        )
    outputs, targets = (
        pytree.tree_map(lambda leaf: TensorSignature(leaf.shape[1:], leaf.dtype), tree)
        for tree in (signature.output, signature.target)
    )
    member_signature = NetworkSignature(signature.input, outputs, target=targets, kinds=signature.kinds)
    members = [build_graph(member_fn, member_signature) for _ in range(sizes.pop()[0])]
    inputs = signature.input_structure.flatten(make_inputs(signature.input))
    masks = [mask_input(head) for head in signature.heads]
    # The members' masks are 'loss' masks, which no output depends on.
    unused = [
        _one_member(mask, head.mask.shape) for mask, head in zip(masks, member_signature.heads, strict=True)
    ]
    logits = [member.logits_of([*inputs, *unused]) for member in members]
    heads = []
    for index, (head, activation) in enumerate(zip(signature.heads, members[0].activations, strict=True)):
        activation.check(head)
        stacked = keras.ops.stack([each[index] for each in logits], axis=1)
        heads.append(finish_head(stacked, masks[index], head, activation))
    return Graph(keras.Model([*inputs, *masks], heads))


def _one_member(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    flat = keras.layers.Flatten()(keras.ops.cast(mask, 'float32'))
    return keras.layers.Reshape(shape)(flat[:, : int(np.prod(shape))])


def _model(
    signature: NetworkSignature, inputs: PyTree, hidden: PyTree, activation: PyTree, zero_init: PyTree
) -> Any:
    noise = inputs.get(NOISE) if signature.takes_noise and isinstance(inputs, dict) else None
    heads, masks = make_output_heads(hidden, signature, activation, zero_init, noise=noise)
    return keras.Model((inputs, masks), heads)


def _features(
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


def _join(tensors: Iterable[Tensor]) -> Tensor:
    flat = [tensor if len(tensor.shape) == 2 else keras.layers.Flatten()(tensor) for tensor in tensors]
    return flat[0] if len(flat) == 1 else keras.layers.Concatenate()(flat)


def _dense_layers(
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


def _jittered(vector: Tensor, deviation: float) -> Tensor:
    return (
        keras.layers.GaussianNoise(deviation)(vector)
        if check_range('input_jitter', deviation, 0, 1)
        else vector
    )


def _with_detached(
    signature: NetworkSignature, hidden: PyTree, detached: Sequence[str], activation: Any
) -> PyTree:
    """Returns each head's hidden tensor, given those of the shared layers."""
    if not detached:
        return hidden
    structure = signature.output_structure
    by_path = dict(zip(structure.paths, structure.broadcast(hidden, 'hidden'), strict=True))
    for path in [detached] if isinstance(detached, str) else detached:
        shared = keras.ops.stop_gradient(by_path[check_choice('A detached head', path, by_path)])
        by_path[path] = _dense_layers(shared, (_DETACHED_SIZE,), activation)
    return structure.unflatten(by_path.values())


def _convolve(planes: Tensor, n_filters: int, activation: Any, batch_norm: bool, stride: int = 1) -> Tensor:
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


def _with_coordinates(planes: Tensor) -> Tensor:
    """Adds two planes, which run from -1 to 1 along the rows and along the columns."""
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in planes.shape[1:3]), indexing='ij')
    coordinates = keras.ops.zeros_like(planes[..., :1]) + np.stack(axes, -1).astype(np.float32)
    return keras.layers.Concatenate()([planes, coordinates])


def _grids_and_vectors(
    signature: NetworkSignature,
    inputs: PyTree,
    channels_first: bool | None,
    encode: Callable[[Tensor], Tensor] | None = None,
    jitter: float = 0.0,
) -> tuple[Grids, list[Tensor]]:
    """Sorts the inputs. A picture counts as the vector that `encode` makes of it, if that is given."""
    raw, grids = signature.input_structure.flatten(inputs), collections.defaultdict(list)
    vectors, encoded = [], []
    for index, tensor in _features(signature, inputs, channels_first=channels_first).items():
        leaf = signature.inputs[index]
        if not (size := grid_size(leaf.shape, channels_first)):
            vectors.append(_jittered(tensor, jitter))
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


def _grid_hidden(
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
        planes = _convolve(planes, n_filters, activation, batch_norm)
        if vectors and size in head_sizes:  # Otherwise a per-cell head would never see them.
            planes += keras.layers.Reshape((1, 1, n_filters))(keras.layers.Dense(n_filters)(_join(vectors)))
        towers[size] = trunk(planes)
    pooled = _dense_layers(_join([*towers.values(), *vectors]), hidden_sizes, activation)
    hidden = [
        towers[size] if size in towers and towers[size].shape[1:3] == size else pooled for size in head_sizes
    ]
    return signature.output_structure.unflatten(hidden)
