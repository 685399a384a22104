"""A user's `loss_fn`, and the model and the batch that it is given."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import optree

from episodic_trainer.config.scopes import current_scope, in_scope
from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import UsageError, check_range, function_name, suggestion
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.models.graph import Graph
from episodic_trainer.networks.objective.compute_loss import users_model
from episodic_trainer.networks.objective.forward_pass import ForwardPass, ScanStep, are_windows, neutral_mask
from episodic_trainer.networks.objective.padding import depends_on_padding, without_padding
from episodic_trainer.networks.objective.terms import Quantity, align


class LossModel:
    """The model as a `loss_fn` gets it. Other attributes, such as methods, are those of the user's own.

    Attributes:
        training: True in a training step, and false in evaluation. Layers learn of it by themselves.
    """

    def __init__(self, forward: ForwardPass, valid: Tensor) -> None:
        self._forward, self._valid, self.training = forward, valid, forward.training
        self._has_run_unmasked = self._was_given_valid = False
        self._entered: list[LossModel] = []

    def __call__(self, inputs: PyTree, masks: PyTree = None, training: bool | None = None) -> PyTree:
        """Returns the heads' outputs, for rows or windows. `training=False` turns training off for a call."""
        return self._run(inputs, masks, training, activates=True)

    def logits(self, inputs: PyTree, masks: PyTree = None, training: bool | None = None) -> PyTree:
        """Returns the heads before their activations, and after their masks."""
        return self._run(inputs, masks, training, activates=False)

    def losses(self, targets: PyTree, logits: PyTree, masks: PyTree = None) -> PyTree:
        """Returns each head's own loss for each row or step, or `None` if it has no target.

        That is a sum over its elements, each times any 'loss' mask.
        """
        heads = self._forward.signature.output_structure
        given = (
            heads.broadcast(x, 'The arguments of losses', default=None) for x in (targets, logits, masks)
        )
        return heads.unflatten(map(self._loss, range(len(heads)), *given))

    def _loss(self, index: int, target: Tensor, logits: Tensor, mask: Tensor) -> Tensor:
        if target is None:
            return None
        ops, head = keras.ops, self._forward.signature.heads[index]
        rank = len(target.shape) - len(head.target.shape)  # 2 for windows.

        def folded(x: Tensor) -> Tensor:
            return ops.reshape(x, (-1, *x.shape[rank:]))

        loss = self._forward.graph.activations[index].loss(folded(target), folded(logits))
        if mask is not None and head.mask_mode == 'loss':
            loss *= align(folded(mask), loss)
        loss = ops.sum(loss, tuple(range(1, len(loss.shape)))) if len(loss.shape) > 1 else loss
        return ops.reshape(loss, (-1, *target.shape[1:rank]))

    def entry_point(self, name: str) -> 'LossModel':
        """Returns one of the model's entry points, to be called in the same ways."""
        entries = self._forward.graph.entry_points
        if name not in entries:
            raise UsageError(f'The model has no entry point {name!r}: it declares {list(entries)}.')
        model = LossModel(self._forward.through(*entries[name]), self._valid)
        self._entered.append(model)
        return model

    @property
    def _normalizes_padding(self) -> bool:
        models = [self, *self._entered]
        return any(x._has_run_unmasked for x in models) and not any(x._was_given_valid for x in models)

    def get_layer(self, name: str) -> Any:
        """Returns a layer or a model inside this one, at any depth."""
        layers = {layer.name: layer for layer in keras_private.all_layers(self._forward.graph.model)}
        if name not in layers:
            raise UsageError(f'The model has no layer {name!r}.{suggestion(name, layers)}')
        self._has_run_unmasked |= depends_on_padding(layers[name])
        return layers[name]

    @contextlib.contextmanager
    def without_padding(self, valid: Tensor) -> Iterator[None]:
        """Keeps the rows where `valid` is false out of batch normalisation, in the calls made meanwhile."""
        previous, self._was_given_valid = self._valid, True
        try:
            self._set_valid(valid)
            with without_padding(self._forward.graph.model, valid):
                yield
        finally:
            self._set_valid(previous)

    def _set_valid(self, valid: Tensor) -> None:
        for model in (self, *self._entered):
            model._valid = valid

    def __getattr__(self, name: str) -> Any:
        found = getattr(users_model(self._forward.graph), name)
        owner = getattr(found, '__self__', found)
        self._has_run_unmasked |= isinstance(owner, keras.Layer) and depends_on_padding(owner)
        return found

    def _run(self, inputs: PyTree, masks: PyTree, training: bool | None, activates: bool) -> PyTree:
        ops, signature = keras.ops, self._forward.signature
        heads = signature.output_structure
        is_pair = isinstance(inputs, tuple | list) and len(inputs) == 2
        if is_pair and len(pytree.leaves(inputs)) == len(signature.inputs) + len(heads):
            inputs, masks = inputs  # As `network.model` takes them.
        leaves = [ops.convert_to_tensor(x) for x in signature.input_structure.flatten(inputs, 'the input')]
        is_windows, valid = are_windows(signature, leaves), self._valid
        if valid is not None and tuple(valid.shape) not in [
            tuple(x.shape[: len(valid.shape)]) for x in leaves
        ]:
            valid = None  # These are other rows than the batch's.
            self._has_run_unmasked |= training is not False and depends_on_padding(self._forward.graph.model)
        if is_windows and (valid is None or len(valid.shape) == 1):
            pairs = zip(leaves, signature.inputs, strict=True)
            steps = next(x for x, leaf in pairs if len(x.shape) == len(leaf.shape) + 2)
            valid = ops.broadcast_to(True if valid is None else valid[:, None], ops.shape(steps)[:2])
        forward = self._forward.in_mode(self.training and training is not False)
        results = forward.logits(leaves, heads.broadcast(masks, 'masks', default=None), valid)
        if activates:
            results = [each.activate(x) for each, x in zip(forward.graph.activations, results, strict=True)]
        if is_windows:
            results = [ops.reshape(x, (-1, valid.shape[1], *x.shape[1:])) for x in results]
        return heads.unflatten(results)


class _TensorBatch(Batch):
    """A batch of tensors, which notes the fields that are read."""

    __slots__ = ('read',)  # It stays out of `vars`, which holds the fields.

    def __init__(self, *fields: Any, **named: Any) -> None:
        self.read: set[str] = set()
        super().__init__(*fields, **named)

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        object.__getattribute__(self, 'read').update(value if name == '__dict__' else [name])
        return value

    @property
    def size(self) -> Any:
        return keras.ops.shape(pytree.leaves(self.input)[0])[0]


class LossFn:
    """Calls a `loss_fn`, and applies padding and row weights to the losses that it gives for each row.

    Attributes:
        weights: The factors that were given, by name.
        quantities: One for each name. They are known from the first `check`.
    """

    def __init__(self, function: Any, weights: Any, signature: NetworkSignature, graph: Graph) -> None:
        if isinstance(function, type) or not callable(function):
            raise UsageError(
                f'loss_fn must be a function (model, batch), but it is {function!r:.80}. In gin: @function, '
                'or @Class().'
            )
        if not isinstance(weights, Mapping | None):
            raise UsageError(f'With a loss_fn, loss_weights is a dict by its names, not {weights!r:.80}.')
        self.weights = {
            name: check_range(f'loss_weights[{name!r}]', x) for name, x in (weights or {}).items()
        }
        self.quantities: list[Quantity] = []
        self._function, self._title = function, f'loss_fn ({function_name(function)})'
        self._signature, self._graph, self._scope = signature, graph, current_scope()
        self._ranks: dict[str, int] = {}
        self._unread: set[str] = set()
        self._normalizes_padding = False

    def measure(self, rows: Rows, forward: ForwardPass) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Returns each name's sum and count, and each row's loss."""
        ops = keras.ops
        losses, _ = self._call(rows, forward)
        if set(losses) != set(self._ranks):
            raise UsageError(
                f'{self._title} must always give the same names, but it gave {list(self._ranks)} and then '
                f'{list(losses)}.'
            )
        size = ops.shape(rows.inputs[0])[0]
        sums, counts, row_losses = [], [], ops.zeros((size,))
        for quantity in self.quantities:
            values = losses[quantity.key]
            counted = ops.ones_like(values)
            if len(values.shape):
                if rows.valid is not None:
                    counted *= align(ops.cast(rows.valid, 'float32'), values)
                    values = ops.where(counted > 0, values, 0.0)
                if quantity.weight:
                    by_row = [ops.sum(ops.reshape(x, (size, -1)), 1) for x in (values, counted)]
                    row_losses += quantity.weight * ops.divide_no_nan(*by_row)
                if len(rows.weights) == 1 and (weight := rows.weights[0]) is not None:
                    values *= self._row_factor(weight, values, rows.valid)
            sums.append(ops.sum(values))
            counts.append(ops.sum(counted))
        return sums, counts, row_losses

    @staticmethod
    def _row_factor(weight: Tensor, values: Tensor, valid: Tensor) -> Tensor:
        """A loss for a whole window gets the mean weight of its steps."""
        ops = keras.ops
        if len(weight.shape) == 2 and values.shape[1:2] != weight.shape[1:]:
            valid = ops.cast(valid, 'float32')
            weight = ops.divide_no_nan(ops.sum(weight * valid, 1), ops.sum(valid, 1))
        return align(weight, values)

    def _call(self, rows: Rows, forward: ForwardPass) -> tuple[dict[str, Tensor], set[str]]:
        """Returns the losses, and the fields of the batch that went into them."""
        ops, signature = keras.ops, self._signature
        heads = signature.output_structure
        is_windows = are_windows(signature, rows.inputs)
        leading = ops.shape(rows.valid) if is_windows else ops.shape(rows.inputs[0])[:1]
        pairs = zip(signature.heads, rows.masks, strict=True)
        batch = _TensorBatch(
            signature.input_structure.unflatten(rows.inputs),
            heads.unflatten(rows.targets),
            heads.unflatten(neutral_mask(head, leading) if mask is None else mask for head, mask in pairs),
            rows.weights[0] if len(rows.weights) == 1 else heads.unflatten(rows.weights),
            rows.extras,
            valid=rows.valid,
        )
        model = LossModel(forward, rows.valid)
        try:
            with in_scope(self._scope), keras_private.one_call(self._graph.model, forward.training):
                losses = self._function(model, batch)
        except Exception as error:  # A user's function may raise anything.
            raise UsageError(
                f'{self._title} raised {type(error).__name__}: {str(error).strip()}\n'
                'It is traced, and gets tensors without values: write it with keras.ops.'
            ) from error
        if not self.quantities:
            self._normalizes_padding = model._normalizes_padding
        is_named = isinstance(losses, Mapping) and all(isinstance(name, str) for name in losses)
        if not is_named or not losses or not all(map(ops.is_tensor, losses.values())):
            raise UsageError(
                f"{self._title} must return a dict from names to tensors, such as {{'policy': ...}}, but it "
                f'returned {losses!r:.200}.'
            )
        return {name: ops.cast(loss, 'float32') for name, loss in losses.items()}, batch.read

    def check(self, rows: Rows, batch_size: int, with_row_losses: bool) -> None:
        """Learns the names from the first rows, and says if a part of these rows would have no effect."""
        if not self.quantities:
            self._learn(pytree.take(rows, slice(batch_size)))
        trained = [self._ranks[each.key] for each in self.quantities if each.weight]
        if with_row_losses and not any(trained):
            raise UsageError(
                f'Priorities need a loss for each row, but {self._title} gives only single numbers. Do not '
                'average over the batch, or remove priority_exponent.'
            )
        if self._unread:
            self._warn_of_unread(rows, max(trained, default=0))
        if self._normalizes_padding and rows.valid is not None and not rows.valid.all():
            self._normalizes_padding = False
            warnings.warn(
                f'{self._title} calls a part of the model, or the model on other rows than the batch, so '
                'padding may enter batch normalisation or an activity regulariser. Make those calls inside '
                '"with model.without_padding(valid):".',
                stacklevel=1,
            )

    def _learn(self, rows: Rows) -> None:
        """Traces the function, which changes nothing."""
        arrays: list[np.ndarray]
        nesting: Any
        arrays, nesting = optree.tree_flatten(rows)  # type: ignore[arg-type]
        found: list[Any] = []

        def trace(*tensors: Tensor) -> Tensor:
            try:
                forward = ForwardPass(self._signature, self._graph, _first_step_only, training=True)
                found.extend(self._call(nesting.unflatten(tensors), forward))
            except UsageError as error:  # Keras would reword it.
                found.append(error)
            return tensors[0]

        operation, n_weights = keras.Operation(), len(self._graph.model.weights)
        operation.call = trace
        operation.compute_output_spec(*[keras.KerasTensor(x.shape, x.dtype.name) for x in arrays])
        if len(self._graph.model.weights) > n_weights:
            raise UsageError(
                f'{self._title} calls a layer that was not built, so the optimizer lacks its weights. Build '
                'every layer in model_fn.'
            )
        if isinstance(found[0], UsageError):
            raise found[0]
        losses, read = found
        self._check_names({name: tuple(loss.shape) for name, loss in losses.items()}, rows.size)
        self._ranks = {name: len(loss.shape) for name, loss in losses.items()}
        self._unread = {'mask', 'weight', 'valid'} - read
        self.quantities = [Quantity(name, f'{name!r} in {self._title}', is_loss=True) for name in losses]
        for quantity in self.quantities:
            quantity.weight = self.weights.get(quantity.key, 1.0)
            quantity.direction = 'min' if quantity.weight else None

    def _check_names(self, shapes: dict[str, tuple[int, ...]], size: int) -> None:
        for name, shape in shapes.items():
            if shape and shape[0] not in (size, None):
                raise UsageError(
                    f'{self._title} must give one number, or a value for each row, but for {size} rows '
                    f'{name!r} has shape {shape}.'
                )
        if 'loss' in shapes and len(shapes) > 1:
            raise UsageError(f"{self._title} gives several losses, so 'loss' names their total. Rename it.")
        for name in self.weights.keys() - shapes.keys():
            raise UsageError(
                f'loss_weights has {name!r}, but {self._title} gives {list(shapes)}.'
                f'{suggestion(name, shapes)}'
            )

    def _warn_of_unread(self, rows: Rows, rank: int) -> None:
        pairs = zip(self._signature.heads, rows.masks, strict=True)
        masks = [(head, mask) for head, mask in pairs if mask is not None]
        weights = pytree.leaves(rows.weights) if len(rows.weights) > 1 or not rank else []
        is_lost = {
            'mask': lambda: any((mask != head.neutral_mask(()).flat[0]).any() for head, mask in masks),
            'weight': lambda: any((weight != 1).any() for weight in weights),
            'valid': lambda: rows.valid is not None and rank < rows.valid.ndim and not np.all(rows.valid),
        }
        fixes = {
            'mask': 'Apply it, or pass it to the model.',
            'weight': 'Apply it, or give one weight for all heads and return a loss for each row.',
            'valid': 'Apply it, or return a loss for each step, or else padding is trained on.',
        }
        for field in sorted(self._unread):
            if is_lost[field]():
                self._unread.remove(field)
                warnings.warn(
                    f'{self._title} never reads batch.{field}, which has no effect. {fixes[field]}',
                    stacklevel=1,
                )


def _first_step_only(step: ScanStep, state: Tensor, sequences: list[Tensor], n_outputs: int) -> list[Tensor]:
    """A `Scan` that gives the right shapes."""
    _, outputs = step(state, [each[:, 0] for each in sequences])
    return [keras.ops.repeat(each[:, None], sequences[0].shape[1], 1) for each in outputs]
