"""The Keras network that the trainer trains."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from episodic_trainer.data import pytree
from episodic_trainer.data.archive import Saveable
from episodic_trainer.data.batches import Batch
from episodic_trainer.data.config import configurable
from episodic_trainer.data.errors import DivergenceError, UsageError, check_count
from episodic_trainer.data.imports import tf
from episodic_trainer.data.protocols import Metrics
from episodic_trainer.data.pytree import PyTree
from episodic_trainer.data.signatures import NetworkSignature, differences
from episodic_trainer.inference.predictor import Predictor, piece_size, predict_in_pieces
from episodic_trainer.networks.building import Blueprint
from episodic_trainer.networks.freezing import Freezer, feed_specs, model_arguments
from episodic_trainer.networks.lazy import keras
from episodic_trainer.networks.models import mlp
from episodic_trainer.networks.objective import Objective
from episodic_trainer.networks.optimizers import (
    averaged_weights,
    build_optimizer,
    fixed_rate,
    restart_averages,
)
from episodic_trainer.networks.recipe import describe_training
from episodic_trainer.networks.rows import Rows, chunk_stream, flatten_batch
from episodic_trainer.networks.steps import Progress, TrainingLoop


@configurable
class KerasNetwork(Saveable):
    """A multi-head Keras model with its losses and its optimizer.

    Options marked "per head" take one value for all heads, or a pytree like the output, whose dicts
    may leave heads out.

    Args:
        network_signature: What it takes and gives.
        model_fn: Builds the `keras.Model` from the signature. A model itself will do too.
        optimizer: A Keras optimizer or its name. With `use_ema=True`, predictors get the averaged weights.
        loss: Per head: a Keras loss or its name, or a function `(target, output)` that gives a value for
            each element or each row. `None` follows the head's activation.
        loss_weights: Per head: its factor in the total loss.
        metrics: Per head: a list of the same kinds of thing as `loss`, or 'accuracy'.
        weight_decay: Decoupled, and skipped for biases and the scales of normalisation layers.
        seed: Of the initial weights and of dropout.
        normalize_inputs: For all input leaves or for each: whether to standardise it, inside the model, by
            the statistics of the rows that the trainer has received. Discrete values, booleans and a
            recurrent state are never normalised.
        input_clip: The most standard deviations that a normalised input is from its mean.
        jit_compile: Whether to train under XLA. By default it does, except for convolutions on a CPU.

    Attributes:
        signature: The signature.
        optimizer: The Keras optimizer.
        n_steps: The training steps taken so far.
        missing_code: For a loaded network, which of 'loss' and 'optimizer' were the user's own code.
    """

    _archive_kind = 'network'

    def __init__(
        self,
        network_signature: NetworkSignature,
        *,
        model_fn: Callable[[NetworkSignature], Any] = mlp,
        optimizer: Any = 'adam',
        loss: PyTree = None,
        loss_weights: PyTree = None,
        metrics: PyTree = None,
        weight_decay: float = 0.0,
        seed: int | None = None,
        normalize_inputs: PyTree = False,
        input_clip: float = 10.0,
        jit_compile: bool | None = None,
    ) -> None:
        self.signature = network_signature
        self._blueprint = Blueprint(network_signature, model_fn, normalize_inputs, input_clip)
        self._graph = self._blueprint.build(seed)
        self.optimizer = build_optimizer(optimizer, weight_decay, self._graph.model)
        self._first_rate = fixed_rate(self.optimizer)
        self._options = {
            'loss': loss,
            'loss_weights': loss_weights,
            'metrics': metrics,
            'jit_compile': jit_compile,
        }
        self._objective = Objective(network_signature, self._graph, loss, loss_weights, metrics)
        self._loop = TrainingLoop(self._objective, self.optimizer, jit_compile)
        self._freezer = Freezer(network_signature, self._graph)
        self._normalizers = self._graph.normalizers()
        self._evaluators: dict[Any, Any] = {}
        self.n_steps = 0
        self.missing_code: list[str] = []

    @functools.cached_property
    def model(self) -> Any:
        """The `keras.Model` from `(inputs, masks)` to the heads, sharing this network's weights."""
        graph, heads = self._graph, self.signature.output_structure
        inputs = self.signature.input_structure.unflatten(graph.inputs)
        return keras.Model((inputs, heads.unflatten(graph.masks)), heads.unflatten(graph.model.outputs))

    @property
    def n_compilations(self) -> int:
        """How many times the training loop has been compiled: once for each shape of batch."""
        return self._loop.n_compilations

    @property
    def params(self) -> list[np.ndarray]:
        """A copy of the weights, with the statistics of batch and input normalisation. It can be set."""
        return [np.array(each.numpy()) for each in self._graph.model.weights]

    @params.setter
    def params(self, values: list[np.ndarray]) -> None:
        _assign(self._graph.model.weights, values, 'params')
        restart_averages(self.optimizer, self._graph.model)

    def train(self, data_stream: Callable[[], Iterable[Any]], n_steps: int) -> Metrics:
        """Takes a step on each of the first `n_steps` batches of `data_stream()`; returns mean metrics."""
        if not callable(data_stream):
            raise UsageError('data_stream must be a function that returns batches, such as lambda: batches.')
        return self._train(
            chunk_stream(self.signature, data_stream(), check_count('n_steps', n_steps, 0)), None
        )

    def train_chunks(
        self,
        chunks: Iterable[Batch],
        batch_size: int,
        max_batches: int,
        on_row_losses: Callable[[np.ndarray], None] | None = None,
    ) -> Metrics:
        """The trainer's way in: like `train`, on chunks that each hold several batches end to end.

        Args:
            chunks: Each is read only after the steps on the one before.
            batch_size: The rows in one step.
            max_batches: The most batches in a chunk.
            on_row_losses: Called after each chunk with the unweighted loss of each of its rows.
        """
        flat = ((flatten_batch(self.signature, chunk), batch_size, max_batches) for chunk in chunks)
        return self._train(flat, on_row_losses)

    def _train(self, chunks: Iterable[tuple[Rows, int, int]], on_row_losses: Any) -> Metrics:
        if self._normalizers and not self.n_observed_inputs:
            warnings.warn(
                'normalize_inputs is on, but has no statistics: call observe_inputs(inputs).', stacklevel=3
            )
        means = _Means()
        for rows, batch_size, capacity in chunks:
            if not batch_size:
                raise UsageError('A batch has no rows.')
            self._check(rows)
            progress, finite = self._loop.run(rows, batch_size, capacity, on_row_losses is not None)
            self.n_steps += int(progress.n_steps)
            if not finite or not np.isfinite(progress.last_loss):
                raise DivergenceError(self._explain(rows, progress))
            sums, penalty, n_counted = np.split(
                progress.sums.astype(float), [len(progress.sums) // 2, -(len(progress.sums) // 2)]
            )
            means.add(
                self._objective.report(rows, sums, penalty[0]),
                self._objective.report(rows, n_counted, 0),
                progress.n_steps,
            )
            if on_row_losses is not None:
                on_row_losses(progress.row_losses.ravel()[: rows.size])
        return means.result()

    def _check(self, rows: Rows) -> None:
        if self.missing_code:
            names = ' and '.join(f'{name}=' for name in self.missing_code)
            raise UsageError(
                f'This network was trained with code of your own. Pass {names} to load_network too.'
            )
        self._objective.check(rows)

    def _explain(self, rows: Rows, progress: Progress) -> str:
        culprits = [
            str(self.signature.heads[index])
            for (index, term), value in zip(self._objective.terms(rows), progress.last, strict=False)
            if term.name == 'loss' and not np.isfinite(value)
        ]
        trained = ' and '.join(
            dict.fromkeys(str(self.signature.heads[i]) for i, _ in self._objective.terms(rows))
        )
        what = f'The loss of {" and ".join(culprits)}' if culprits else f'A weight trained by {trained}'
        return (
            f'{what} became NaN or infinite at step {self.n_steps}. Lower the learning rate, clip gradients '
            '(global_clipnorm), or scale the targets and inputs.'
        )

    def evaluate(self, batches: Iterable[Any]) -> Metrics:
        """Returns the metrics of `train`, weighing batches by their rows. It changes nothing."""
        means = _Means()
        for batch in [batches] if isinstance(batches, Batch) else batches:
            rows = flatten_batch(self.signature, batch)
            self._check(rows)
            step = piece_size(pytree.leaves(rows))
            pieces = [self._measure(pytree.take(rows, slice(i, i + step))) for i in range(0, rows.size, step)]
            if pieces:
                sums, counts, penalty = (
                    np.sum(parts, axis=0, dtype=float) for parts in zip(*pieces, strict=True)
                )
                values = sums / np.where(counts > 0, counts, 1) * rows.size
                report = self._objective.report(rows, values, float(penalty) / len(pieces) * rows.size)
                means.add(report, self._objective.report(rows, (counts > 0) * rows.size, 0), rows.size)
        return means.result()

    def _measure(self, rows: Rows) -> Any:
        specs = pytree.tree_map(lambda array: tf.TensorSpec((None, *array.shape[1:]), array.dtype), rows)
        if (key := str(specs)) not in self._evaluators:
            function = tf.function(lambda batch: self._objective.measure(batch, False)[:3], autograph=False)
            self._evaluators[key] = function.get_concrete_function(specs)
        return self._evaluators[key](pytree.tree_map(tf.constant, rows))

    def predict(self, inputs: PyTree, masks: PyTree = None) -> PyTree:
        """Returns the heads' outputs for a batch of inputs. `masks` may name only some heads."""

        def run(feed: list[np.ndarray]) -> list[np.ndarray]:
            return [tensor.numpy() for tensor in self._forward(*map(tf.constant, feed))]

        return predict_in_pieces(self.signature, run, inputs, masks)

    @functools.cached_property
    def _forward(self) -> Any:
        signature, model = self.signature, self._graph.model
        forward = tf.function(
            lambda *feed: pytree.leaves(model(model_arguments(signature, feed), training=False)),
            autograph=False,
        )
        return forward.get_concrete_function(*feed_specs(signature))

    def predictor(self, *, averaged: bool = True) -> Predictor:
        """Returns a frozen snapshot, with the optimizer's averaged weights if it keeps any and `averaged`."""
        model = self._graph.model
        values = {id(each): np.array(each.numpy()) for each in model.variables}
        return self._freezer.freeze(values | (averaged_weights(self.optimizer, model) if averaged else {}))

    @property
    def n_observed_inputs(self) -> int | None:
        """How many rows input normalisation has counted; `None` without it."""
        for index, layer in self._normalizers.items():
            return int(layer.count.numpy()) // int(np.prod(self.signature.inputs[index].shape[:-1]))
        return None

    def observe_inputs(self, inputs: PyTree) -> None:
        """Counts a batch of inputs into the normalisation statistics. The trainer does this once a row."""
        leaves = self.signature.input_structure.flatten(inputs, 'inputs')
        for index, layer in self._normalizers.items():
            layer.observe(leaves[index])

    def clone(self) -> 'KerasNetwork':
        """Returns an independent network in the same state, its optimizer's included."""
        graph = self._blueprint.copy(self._graph)
        twin = KerasNetwork(
            self.signature,
            model_fn=lambda _: graph,
            optimizer=self.optimizer,
            weight_decay=0.0,
            normalize_inputs=False,
            **self._options,
        )
        twin._blueprint, twin._first_rate, twin.missing_code = (
            self._blueprint,
            self._first_rate,
            self.missing_code,
        )
        twin.set_state(self.get_state())
        return twin

    @functools.cached_property
    def _architecture(self) -> str | None:
        return self._graph.to_json()

    def get_state(self) -> dict[str, Any]:
        return {
            'signature': self.signature.__reduce__()[1],
            'recipe': {
                'architecture': self._architecture,
                **describe_training(self._objective, self.optimizer),
            },
            'first_rate': self._first_rate,
            'n_steps': self.n_steps,
            'variables': [
                np.array(each.numpy()) for each in self._graph.model.variables
            ],  # Dropout's seeds too.
            'optimizer': [np.array(each.numpy()) for each in self.optimizer.variables],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        if different := differences(
            self.signature.describe(), NetworkSignature(*state['signature']).describe()
        ):
            raise UsageError(f'The saved network has another signature: {different}.')
        _check_fit(self._graph.model.variables, state['variables'], 'The saved model')
        _assign(self.optimizer.variables, state['optimizer'], 'The saved optimizer')
        # The learning rate is among those variables, but one that was chosen anew is meant to hold.
        if self._first_rate not in (None, state.get('first_rate', self._first_rate)):
            self.optimizer.learning_rate = self._first_rate
        _assign(self._graph.model.variables, state['variables'], 'The saved model')
        self.n_steps = state['n_steps']


class _Means:
    """Means over steps. A step with nothing unmasked has a loss of 0, and is left out of the metrics."""

    def __init__(self) -> None:
        self._sums: Metrics = collections.defaultdict(float)
        self._counts: Metrics = collections.defaultdict(float)

    def add(self, sums: Metrics, n_counted: Metrics, n_all: int) -> None:
        for name, value in sums.items():
            self._sums[name] += value
            self._counts[name] += int(n_all) if name.rpartition('/')[2] == 'loss' else n_counted[name]

    def result(self) -> Metrics:
        return {name: value / (self._counts[name] or 1) for name, value in self._sums.items()}


def _check_fit(variables: list[Any], values: list[np.ndarray], what: str) -> None:
    ours, theirs = [tuple(each.shape) for each in variables], [np.shape(each) for each in values]
    if ours != theirs:
        raise UsageError(
            f'{what} has arrays of shapes {theirs}, but this network needs {ours}. Build it with the same '
            'model_fn and optimizer.'
        )


def _assign(variables: list[Any], values: list[np.ndarray], what: str) -> None:
    _check_fit(variables, values, what)
    for variable, value in zip(variables, values, strict=True):
        variable.value.assign(np.array(value, variable.dtype))
