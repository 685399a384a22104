"""A model's own `compute_loss`, called as Keras calls it."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError, function_name
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.heads.activations import HeadActivation, Sigmoid, Softmax
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.graph import Graph, overrides
from episodic_trainer.networks.objective.forward_pass import are_windows, fold_inputs, fold_rows, neutral_mask
from episodic_trainer.networks.objective.loss_forms import options_of
from episodic_trainer.networks.objective.terms import Quantity, counted_rows

HeadsLoss = Callable[[Rows, list[Tensor]], Tensor]
"""Maps rows and their logits to the total of the heads' losses."""


def users_model(graph: Graph) -> Any:
    """Returns the model that `model_fn` made. In a loaded graph, a subclassed one is a layer."""
    if overrides(graph.source, 'compute_loss'):
        return graph.source
    n_weights = len(graph.model.weights) - sum(len(each.weights) for each in graph.normalizers.values())
    for layer in keras_private.all_layers(graph.model):
        is_subclassed = isinstance(layer, keras.Model) and not isinstance(layer, keras.Function)
        if is_subclassed and len(layer.weights) == n_weights:
            return layer
    return graph.model if graph.source is None else graph.source


def warn_of_compiled_loss(graph: Graph) -> None:
    """Says that a loss given to `compile` is not used, unless a head has that very loss anyway."""
    model = graph.source
    losses = pytree.leaves(model.loss) if getattr(model, 'compiled', False) else []
    defaults = [keras.losses.get(name) for each in graph.activations for name in _default_losses(each)]
    for loss in map(keras.losses.get, losses):
        options = options_of(loss)
        is_changed = options.get('label_smoothing') or options.get('reduction') == 'sum'
        if is_changed or options.get('fn', loss) not in defaults:
            name = getattr(loss, 'name', None) or function_name(loss)
            warnings.warn(
                f'The model was compiled with the loss {name}, which is not used. Pass it as loss= too.',
                stacklevel=1,
            )


def _default_losses(activation: HeadActivation) -> list[str]:
    if isinstance(activation, Softmax):
        return ['categorical_crossentropy', 'sparse_categorical_crossentropy']
    return ['binary_crossentropy' if isinstance(activation, Sigmoid) else 'mean_squared_error']


class ComputeLoss:
    """Gives `compute_loss` the rows that count, and lets `super().compute_loss` give the heads' losses."""

    def __init__(self, model: Any, signature: NetworkSignature, graph: Graph, has_losses: bool) -> None:
        self._model, self._signature, self._graph, self._has_losses = model, signature, graph, has_losses
        self._title = f'{type(model).__name__}.compute_loss'
        self.quantities = [Quantity('loss', self._title, is_loss=True)]
        self.quantities[0].weight = 1.0

    def counting_masks(self, rows: Rows) -> list[Any]:
        """Returns the 'loss' mask, or `None`, of each head that has a target."""
        heads = zip(self._signature.heads, rows.targets, rows.masks, strict=True)
        return [
            mask if head.mask_mode == 'loss' else None for head, target, mask in heads if target is not None
        ]

    def check(self, rows: Rows, batch_size: int, with_row_losses: bool) -> None:
        """Refuses what one number for a whole batch cannot obey."""
        fix = 'Use KerasNetwork(loss_fn=...), which gets the masks and can give a loss for each row.'
        if with_row_losses:
            raise UsageError(
                f'Priorities need a loss for each row, but {self._title} gives one in all. {fix}'
            )
        is_windows = are_windows(self._signature, rows.inputs)
        if rows.valid is not None and rows.valid.ndim == 2 and not is_windows and not rows.valid.all():
            raise UsageError(f'{self._title} would train on the padding of sequences. {fix}')
        size = rows.valid.size if is_windows else rows.size
        masks = [np.ones((size, 1)) if x is None else x.reshape(size, -1) for x in self.counting_masks(rows)]
        joined = np.hstack(masks)[rows.valid.ravel() if is_windows else slice(None)]
        if not ((joined == 1).all(1) | (joined == 0).all(1)).all():
            raise UsageError(
                f"{self._title} knows no masks, so a 'loss' mask can only leave out whole rows, for all "
                f'heads alike. {fix}'
            )

    def measure(self, rows: Rows, logits: list[Tensor], heads_loss: HeadsLoss, training: bool) -> Tensor:
        """Returns the loss, straight after the forward pass that gave `logits`."""
        ops, signature = keras.ops, self._signature
        inputs = rows.inputs
        if are_windows(signature, inputs):
            inputs = fold_inputs(signature, inputs, rows.valid.shape[1])
        rows = fold_rows(signature, rows)._replace(inputs=inputs)
        factors = [ops.cast(x, 'float32') for x in pytree.leaves([self.counting_masks(rows), rows.valid])]
        if not factors:
            return self._call(rows, logits, heads_loss, training)
        counts = ops.min(ops.stack([ops.max(x, tuple(range(1, len(x.shape)))) for x in factors]), 0)
        rows, logits = counted_rows([rows._replace(valid=None), logits], counts)
        return ops.where(ops.max(counts) > 0, self._call(rows, logits, heads_loss, training), 0.0)

    def _call(self, rows: Rows, logits: list[Tensor], heads_loss: HeadsLoss, training: bool) -> Tensor:
        ops, heads, model = keras.ops, self._signature.output_structure, self._model
        outputs = [each.activate(x) for each, x in zip(self._graph.activations, logits, strict=True)]
        calls = []

        def compiled_loss(y: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
            calls.append(y)
            parts = zip(
                heads.flatten(y_pred, 'y_pred'), outputs, logits, self._graph.activations, strict=True
            )
            changed = rows._replace(
                targets=heads.broadcast(y, 'y'),
                weights=heads.broadcast(sample_weight, 'sample_weight', default=None),
            )
            return heads_loss(changed, [self._logits_of(*each) for each in parts])

        is_compiled = getattr(model, 'compiled', False) and model.loss is not None and not self._has_losses
        weights = heads.unflatten(rows.weights) if pytree.leaves(rows.weights) else None
        arguments = (self._inputs(rows), heads.unflatten(rows.targets), heads.unflatten(outputs), weights)
        with (
            contextlib.nullcontext()
            if is_compiled
            else keras_private.with_compiled_loss(model, compiled_loss)
        ):
            loss = keras_private.compute_loss(model, *arguments, training=training)
        if not ops.is_tensor(loss) or len(loss.shape):
            raise UsageError(
                f'{self._title} must return one number as a tensor, but it returned {loss!r:.120}. For a '
                'loss for each row, use KerasNetwork(loss_fn=...).'
            )
        if self._has_losses and not calls:
            warnings.warn(
                f"loss= and loss_weights= have no effect, as {self._title} does not call Keras's own.",
                stacklevel=1,
            )
        return ops.cast(loss, 'float32')

    def _inputs(self, rows: Rows) -> Any:
        """Returns what the user's model was called on."""
        signature, normalizers = self._signature, self._graph.normalizers
        leaves = [normalizers[i].call(x) if i in normalizers else x for i, x in enumerate(rows.inputs)]
        inputs = signature.input_structure.unflatten(leaves)
        if not isinstance(self._model, keras.Function) or len(self._model.inputs) == len(leaves):
            return inputs
        size = keras.ops.shape(leaves[0])[:1]
        pairs = zip(signature.heads, rows.masks, strict=True)
        masks = [neutral_mask(head, size) if mask is None else mask for head, mask in pairs]
        return inputs, signature.output_structure.unflatten(masks)

    def _logits_of(self, given: Tensor, output: Tensor, logits: Tensor, activation: HeadActivation) -> Tensor:
        if given is output:
            return logits
        if type(activation).activate is not HeadActivation.activate:
            raise UsageError(
                f"{self._title} changes an activated output before it calls Keras's own, whose losses need "
                'the logits. Compute that loss in compute_loss itself.'
            )
        return given
