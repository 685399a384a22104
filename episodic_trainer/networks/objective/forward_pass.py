"""Running a model on a batch of tensors, whose rows may be windows of steps."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import STATE, HeadSignature, NetworkSignature
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.graph import Graph
from episodic_trainer.networks.objective.padding import before_padding, depends_on_padding, without_padding

ScanStep = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]
"""Maps a state and one step of each sequence to the next state and some float32 outputs."""

Scan = Callable[[ScanStep, Tensor, list[Tensor], int], list[Tensor]]
"""A back end's loop over time: `(step, first state, sequences, number of outputs)` to the outputs.

The sequences and the outputs are `[B, L, ...]`.
"""


class ForwardPass:
    """A model, with a back end's loop and in one mode: training or not."""

    def __init__(self, signature: NetworkSignature, graph: Graph, scan: Scan, training: bool) -> None:
        self.signature, self.graph, self._scan, self.training = signature, graph, scan, training

    def in_mode(self, training: bool) -> 'ForwardPass':
        return ForwardPass(self.signature, self.graph, self._scan, training)

    def through(self, signature: NetworkSignature, graph: Graph) -> 'ForwardPass':
        return ForwardPass(signature, graph, self._scan, self.training)

    def logits(self, inputs: list[Tensor], masks: list[Tensor], valid: Tensor) -> list[Tensor]:
        """Returns the heads' logits, with any time axis of windows folded into the batch axis."""
        signature = self.signature
        is_windows = are_windows(signature, inputs)
        leading = keras.ops.shape(valid if is_windows else inputs[0])[: 2 if is_windows else 1]
        masks = [
            neutral_mask(head, leading) if mask is None else mask
            for head, mask in zip(signature.heads, masks, strict=True)
        ]
        if is_windows and signature.is_recurrent:
            return [_fold(each) for each in self._unroll(inputs, masks, valid)]
        if is_windows:
            inputs = fold_inputs(signature, inputs, valid.shape[1])
            masks, valid = [_fold(mask) for mask in masks], _fold(valid)
        elif valid is not None and len(valid.shape) == 2 and depends_on_padding(self.graph.model):
            valid = before_padding(valid)
        return self._call([*inputs, *masks], valid)

    def _call(self, arguments: list[Tensor], real: Tensor) -> list[Tensor]:
        with without_padding(self.graph.model, real):
            return self.graph.logits_of(arguments, training=self.training)

    def _unroll(self, inputs: list[Tensor], masks: list[Tensor], valid: Tensor) -> list[Tensor]:
        """Repeats a recurrent model's step along windows, and returns `[B, L, ...]` logits."""
        ops, signature, model = keras.ops, self.signature, self.graph.model
        if STATE not in signature.input_structure.paths or STATE not in signature.output_structure.paths:
            raise UsageError(
                "To train on windows, 'state' must be one vector in the input and in the output."
            )
        state_in = signature.input_structure.paths.index(STATE)
        state_out = signature.output_structure.paths.index(STATE)
        sequences = [*inputs[:state_in], *inputs[state_in + 1 :], *masks]
        first_state = ops.cast(inputs[state_in], 'float32')

        def step(state: Tensor, now: list[Tensor], real: Tensor = None) -> tuple[Tensor, list[Tensor]]:
            logits = self._call([*now[:state_in], state, *now[state_in:]], real)
            return self.graph.activations[state_out].activate(logits[state_out]), logits

        if not depends_on_padding(model) and not has_own_layers(model):
            return self._scan(step, first_state, sequences, len(masks))

        # The losses that layers add exist only inside the loop, so they leave it as one more output.
        earlier = keras_private.take_added_losses(model)
        adders: list[Any] = []

        def step_with_penalty(state: Tensor, now: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            *now, real = now
            state, logits = step(state, now, real)
            added = keras_private.take_added_losses(model)
            adders.extend(layer for layer, _ in added)
            penalty = sum(ops.sum(ops.cast(loss, 'float32')) for _, loss in added)
            return state, [*logits, ops.where(real, ops.cast(penalty, 'float32'), 0.0)]

        real = before_padding(valid)
        *logits, penalties = self._scan(step_with_penalty, first_state, [*sequences, real], len(masks) + 1)
        mean = ops.divide_no_nan(ops.sum(penalties), ops.sum(ops.cast(real, 'float32')))
        for layer, loss in [*earlier, *[(layer, mean) for layer in adders[:1]]]:
            layer.add_loss(loss)
        return logits


def warn_of_added_losses(signature: NetworkSignature, graph: Graph, rows: Rows) -> None:
    """Says so if a layer gives `add_loss` a value that depends on the rows, of which some are padding."""
    if not has_own_layers(graph.model):
        return
    inputs = pytree.take(rows.inputs, slice(8))
    if are_windows(signature, inputs):
        inputs = fold_inputs(signature, inputs, rows.valid.shape[1])

    def added(leaves: list[Tensor]) -> list[np.ndarray]:
        size = (len(leaves[0]),)
        arguments = [*leaves, *(neutral_mask(head, size) for head in signature.heads)]
        nothing = keras.ops.zeros(size, 'bool')  # So activity regularisers add 0.
        with keras.StatelessScope(collect_losses=True) as scope, without_padding(graph.model, nothing):
            graph.logits_of(list(map(keras.ops.convert_to_tensor, arguments)), training=True)
        return [keras.ops.convert_to_numpy(keras.ops.sum(each)) for each in scope.losses]

    if not np.allclose(added(inputs), added([x[:1] for x in inputs]), atol=0, equal_nan=True):
        warnings.warn(
            'A layer calls add_loss with a value that depends on the batch, so padding counts in it. Make it '
            'an activity_regularizer, or give it for each step from KerasNetwork(loss_fn=...).',
            stacklevel=1,
        )


def has_own_layers(model: Any) -> bool:
    """A user's layer may call `add_loss`."""
    modules = [type(layer).__module__ for layer in keras_private.all_layers(model)]
    return not all(module.startswith(('keras.', 'episodic_trainer.')) for module in modules)


def are_windows(signature: NetworkSignature, inputs: list[Tensor]) -> bool:
    """Says whether inputs have a time axis that the signature lacks."""
    return any(len(x.shape) == len(leaf.shape) + 2 for x, leaf in zip(inputs, signature.inputs, strict=True))


def _fold(x: Tensor) -> Tensor:
    return keras.ops.reshape(x, (-1, *x.shape[2:]))


def _fold_or_repeat(x: Tensor, rank: int, length: int) -> Tensor:
    """Takes what has `rank` axes for each step, or else for each window."""
    return _fold(x) if len(x.shape) > rank + 1 else keras.ops.repeat(x, length, 0)


def fold_inputs(signature: NetworkSignature, inputs: list[Tensor], length: int) -> list[Tensor]:
    """Makes a row of each step of windows."""
    pairs = zip(inputs, signature.inputs, strict=True)
    return [_fold_or_repeat(x, len(leaf.shape), length) for x, leaf in pairs]


def fold_rows(signature: NetworkSignature, rows: Rows) -> Rows:
    """Makes the targets, masks and weights of windows match what `ForwardPass.logits` gives."""
    if not are_windows(signature, rows.inputs):
        return rows
    fold_weight = functools.partial(_fold_or_repeat, rank=0, length=rows.valid.shape[1])
    folded = pytree.tree_map(_fold, Rows([], rows.targets, rows.masks, [], rows.valid))
    return folded._replace(weights=pytree.tree_map(fold_weight, rows.weights))


def neutral_mask(head: HeadSignature, leading: Sequence[Tensor]) -> Tensor:
    """Returns a head's neutral mask as a tensor, for batch axes that may be known only at run time."""
    return keras.ops.full((*leading, *head.mask.shape), head.neutral_mask(()).flat[0], head.mask.dtype.name)
