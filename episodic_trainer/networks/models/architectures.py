"""Ready-made `model_fn`s. Each takes pytree inputs that mix images, vectors and discrete values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_choice, check_count, wrong_value
from episodic_trainer.core.pictures import grid_size
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NOISE, STATE, NetworkSignature, TensorSignature
from episodic_trainer.networks.heads.output_heads import (
    finish_head,
    make_inputs,
    make_output_heads,
    mask_input,
)
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.blocks import (
    convolve,
    dense_layers,
    input_features,
    jittered,
    join,
    with_detached,
)
from episodic_trainer.networks.models.graph import Graph, build_graph
from episodic_trainer.networks.models.grids import grid_hidden, grids_and_vectors, with_coordinates
from episodic_trainer.networks.models.keypoints import Keypoints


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
    """Returns a model that flattens and joins all inputs, and passes them through dense layers.

    Args:
        signature: The network's signature, which `KerasNetwork` passes to its `model_fn`.
        hidden_sizes: The number of units in each dense layer.
        activation: The hidden layers' Keras activation, or its name.
        output_activation: For all heads or for each: a Keras activation, such as 'softmax', or a
            `HeadActivation`. `None` uses the one in the signature's `kinds`, or else none.
        output_zero_init: For all heads or for each: whether the last layer's weights start at zero.
        dropout: The dropout rate after each hidden layer.
        layer_norm: Whether each hidden layer has layer normalisation before its activation.
        input_jitter: The standard deviation, from 0 to 1, of normal noise that is added to the inputs in
            training.
        detached: The paths of heads whose losses must not train the shared layers. Each gets a hidden layer
            of its own.
    """
    inputs = make_inputs(signature.input)
    features = jittered(join(input_features(signature, inputs).values()), input_jitter)
    hidden = dense_layers(features, hidden_sizes, activation, dropout, layer_norm)
    hidden = with_detached(signature, hidden, detached, activation, [features])
    return _model(signature, inputs, hidden, output_activation, output_zero_init)


@configurable
def gated_mlp(
    signature: NetworkSignature,
    *,
    n_blocks: int = 2,
    width: int = 128,
    output_activation: PyTree = None,
    output_zero_init: PyTree = True,
) -> Any:
    """Returns a model that flattens and joins all inputs, and passes them through gated residual blocks.

    Each unit is the product of a ReLU unit and a linear one. That learns whether two discrete inputs match
    much sooner than `mlp` or `resnet` does.

    Args:
        signature: The network's signature, which `KerasNetwork` passes to its `model_fn`.
        n_blocks: The number of residual blocks.
        width: The number of units in each layer.
        output_activation: For all heads or for each: a Keras activation, such as 'softmax', or a
            `HeadActivation`. `None` uses the one in the signature's `kinds`, or else none.
        output_zero_init: For all heads or for each: whether the last layer's weights start at zero.
    """
    width, dense = check_count('width', width), keras.layers.Dense
    inputs = make_inputs(signature.input)
    hidden = dense(width)(join(input_features(signature, inputs).values()))
    for _ in range(check_count('n_blocks', n_blocks)):
        normal = keras.layers.LayerNormalization(center=False, scale=False)(hidden)
        hidden = hidden + dense(width)(dense(width, 'relu')(normal) * dense(width)(normal))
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
    """Returns a model with 3×3 convolutions on the grids, and then dense layers that also see other inputs.

    A grid is an input of shape `(H, W)` or `(H, W, C)`. One with both sides of 32 or more is a picture, and
    is divided by 255 if it is uint8. A head whose shape begins with a grid's `(H, W)` is computed cell by
    cell, from that grid's features.

    Args:
        signature: The network's signature, which `KerasNetwork` passes to its `model_fn`.
        n_layers: The number of 3×3 convolutions.
        n_filters: The number of filters in each convolution.
        hidden_sizes: The number of units in each dense layer after the convolutions.
        activation: The hidden layers' Keras activation, or its name.
        batch_norm: Whether each convolution has batch normalisation before its activation.
        pooling: Whether the dense layers see only each filter's largest value over the grid. Each cell then
            also gets its row and column as inputs. What is learned in one place holds everywhere, which takes
            far fewer examples.
        picture_encoder: An encoder, such as `Keypoints()`, that turns each picture into a vector with layers
            of its own. `None` treats pictures like other grids.
        input_jitter: The standard deviation, from 0 to 1, of normal noise that is added in training to the
            inputs that are not grids.
        detached: The paths of heads whose losses must not train the shared layers. Each gets a hidden layer
            of its own.
        downsample: Whether strided convolutions first shrink each grid to 16 cells a side or fewer. `None`
            shrinks pictures, unless a head is computed cell by cell from them.
        channels_first: Whether to read `(C, H, W)`, or a stack of frames `(N, H, W, C)`, as one grid with all
            of those channels. `None` decides by the shape.
        output_activation: For all heads or for each: a Keras activation, such as 'softmax', or a
            `HeadActivation`. `None` uses the one in the signature's `kinds`, or else none.
        output_zero_init: For all heads or for each: whether the last layer's weights start at zero.
    """

    def trunk(planes: Tensor) -> Tensor:
        if pooling:
            planes = with_coordinates(planes)
        for _ in range(check_count('n_layers', n_layers) - 1):
            planes = convolve(planes, n_filters, activation, batch_norm)
        return keras.layers.GlobalMaxPooling2D(keepdims=True)(planes) if pooling else planes

    layer = functools.partial(convolve, n_filters=n_filters, activation=activation, batch_norm=batch_norm)
    encode = None
    if picture_encoder is not None:
        if isinstance(picture_encoder, type) or not callable(picture_encoder):
            raise wrong_value('picture_encoder', 'an encoder, such as @Keypoints(), or None', picture_encoder)
        encode = functools.partial(
            picture_encoder, n_layers=check_count('n_layers', n_layers), convolve=layer
        )
    inputs = make_inputs(signature.input)
    grids, vectors = grids_and_vectors(signature, inputs, channels_first, encode, input_jitter)
    hidden = grid_hidden(
        signature, grids, vectors, trunk, n_filters, hidden_sizes, activation, batch_norm, downsample
    )
    hidden = with_detached(signature, hidden, detached, activation, vectors)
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
    """Returns a model like `convnet`, with residual blocks of two 3×3 convolutions.

    If no input is a grid, the blocks have dense layers instead.

    Args:
        signature: The network's signature, which `KerasNetwork` passes to its `model_fn`.
        n_blocks: The number of residual blocks.
        n_filters: The number of filters in each convolution, or of units in a block's dense layers.
        hidden_sizes: The number of units in each dense layer after the blocks.
        activation: The hidden layers' Keras activation, or its name.
        batch_norm: Whether the layers in and before the blocks have batch normalisation.
        detached: The paths of heads whose losses must not train the shared layers. Each gets a hidden layer
            of its own.
        downsample: Whether strided convolutions first shrink each grid to 16 cells a side or fewer. `None`
            shrinks pictures, unless a head is computed cell by cell from them.
        channels_first: Whether to read `(C, H, W)`, or a stack of frames `(N, H, W, C)`, as one grid with all
            of those channels. `None` decides by the shape.
        output_activation: For all heads or for each: a Keras activation, such as 'softmax', or a
            `HeadActivation`. `None` uses the one in the signature's `kinds`, or else none.
        output_zero_init: For all heads or for each: whether the last layer's weights start at zero.
    """

    def trunk(planes: Tensor) -> Tensor:
        for _ in range(check_count('n_blocks', n_blocks)):
            change = convolve(planes, n_filters, activation, batch_norm)
            change = convolve(change, n_filters, None, batch_norm)
            planes = keras.layers.Activation(activation)(planes + change)
        return planes

    inputs = make_inputs(signature.input)
    if any(grid_size(leaf.shape, channels_first) for leaf in signature.inputs):
        grids, vectors = grids_and_vectors(signature, inputs, channels_first)
        hidden = grid_hidden(
            signature, grids, vectors, trunk, n_filters, hidden_sizes, activation, batch_norm, downsample
        )
    else:
        features = join(input_features(signature, inputs).values())
        features = trunk(convolve(features, n_filters, activation, batch_norm))
        hidden = dense_layers(features, hidden_sizes, activation)
    hidden = with_detached(signature, hidden, detached, activation)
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
    """Returns a model for one step of a recurrent network: dense layers, a recurrent cell, then the heads.

    Training on windows repeats this step along them.

    Args:
        signature: The network's signature. Its input and its output must hold the same vector under 'state',
            whose length sets the size of the cell.
        cell: 'gru' or 'lstm'. An LSTM splits the state in two, so its length must be even.
        hidden_sizes: The number of units in each dense layer before the cell.
        activation: The dense layers' Keras activation, or its name.
        output_activation: For all heads or for each: a Keras activation, such as 'softmax', or a
            `HeadActivation`. `None` uses the one in the signature's `kinds`, or else none.
        output_zero_init: For all heads or for each: whether the last layer's weights start at zero.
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
    observed = input_features(signature, inputs, with_state=False)
    features = dense_layers(join(observed.values()), hidden_sizes, activation)
    cell_class = keras.layers.LSTMCell if cell == 'lstm' else keras.layers.GRUCell
    layer = cell_class(state_signature.shape[0] // n_parts)
    output, states = layer(features, keras.ops.split(inputs[STATE], n_parts, axis=-1))
    hidden = {**dict.fromkeys(signature.output, output), STATE: join(states)}
    return _model(signature, inputs, hidden, output_activation, output_zero_init)


@configurable
def ensemble(signature: NetworkSignature, *, member_fn: Callable[[NetworkSignature], Any] = mlp) -> Any:
    """Returns a model of several independent members, which all see the same inputs.

    Args:
        signature: The network's signature. The first axis of every head and target counts the members, as
            with `target_ensemble`.
        member_fn: The `model_fn` that builds one member, from the signature without that axis.
    """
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
