"""The parts that boxoban.gin adds to the library, written against the public API as a user's would be."""

import dataclasses
import math
from typing import Any

import gin

import episodic_trainer as et


@gin.configurable
def board_resnet(
    signature: et.NetworkSignature,
    *,
    n_blocks: int = 5,
    n_filters: int = 32,
    n_hidden: int = 128,
    player_plane: int = 3,
    output_activation: Any = None,
) -> Any:
    """A residual network for a walled `[H, W, C]` board, which reads its answer off the player's square.

    No weight belongs to a place on the board, so what is learnt in one corner holds in the others. The
    outer wall gets no features, which saves a third of the work on a 10 × 10 board.
    """
    import keras  # Not at the top, so that a mistake in the config is reported at once.

    layers = keras.layers

    def convolve(planes: Any, activation: str | None, scale: float = 2.0, padding: str = 'same') -> Any:
        initializer = keras.initializers.VarianceScaling(scale)
        return layers.Conv2D(n_filters, 3, 1, padding, activation=activation, kernel_initializer=initializer)(
            planes
        )

    inputs = et.make_inputs(signature.input)
    board = keras.ops.cast(inputs, 'float32')
    planes = convolve(board, 'relu', padding='valid')
    for _ in range(n_blocks):
        planes = layers.ReLU()(planes + convolve(convolve(planes, 'relu'), None, scale=0.2))
    player = board[:, 1:-1, 1:-1, player_plane : player_plane + 1]
    here = layers.GlobalAveragePooling2D()(planes * player) * float(math.prod(planes.shape[1:3]))
    summary = [here, layers.GlobalAveragePooling2D()(planes), layers.GlobalMaxPooling2D()(planes)]
    hidden = layers.Dense(n_hidden, 'relu')(layers.Concatenate()(summary))
    squares = layers.ZeroPadding2D(1)(planes)
    features = [squares if len(head.output.shape) == 3 else hidden for head in signature.heads]
    heads, masks = et.make_output_heads(
        signature.output_structure.unflatten(features), signature, output_activation, zero_init=True
    )
    return keras.Model((inputs, masks), heads)


@gin.configurable
def convolution_muon(learning_rate: Any = 1e-3, momentum: float = 0.95, weight_decay: float = 0.0) -> Any:
    """Returns Keras's Muon, extended from matrices to convolution kernels. The heads are left to Adam."""
    import keras

    class ConvolutionMuon(keras.optimizers.Adam):
        def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
            if len(variable.shape) < 2 or variable.shape[-1] < 16:
                super().update_step(gradient, variable, learning_rate)
                return
            average = self._momentums[self._get_variable_index(variable)]
            self.assign(average, momentum * average + gradient)
            x = keras.ops.reshape(gradient + momentum * average, (-1, variable.shape[-1]))
            scale = 0.2 * math.sqrt(max(x.shape))  # Gives steps of the size that Adam's have.
            x /= keras.ops.sqrt(keras.ops.sum(x * x)) + 1e-12
            for _ in range(5):  # Newton-Schulz iterations bring every singular value near 1.
                gram = keras.ops.transpose(x) @ x
                x = 3.4445 * x + x @ (2.0315 * gram @ gram - 4.775 * gram)
            self.assign_sub(variable, learning_rate * scale * keras.ops.reshape(x, variable.shape))

    optimizer = ConvolutionMuon(learning_rate, weight_decay=weight_decay or None, use_ema=True)
    optimizer.exclude_from_weight_decay(var_names=['bias', 'beta', 'gamma'])
    return optimizer


@gin.configurable
def mark_hard(episode: et.Episode, expansions_per_step: float = 3.0) -> et.Episode:
    """Sets `info['hard']`: whether the search failed, or expanded much more than its solution."""
    expansions = episode.transition_batch.agent_info['expansions'].sum()
    hard = not episode.solved or expansions > expansions_per_step * len(episode)
    return dataclasses.replace(episode, info=episode.info | {'hard': bool(hard)})
