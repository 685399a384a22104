"""The Keras network that the trainer trains."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np

from episodic_trainer.config.registry import MayChange, configurable
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import DivergenceError, UsageError, check_choice, check_count, check_range
from episodic_trainer.core.protocols import Metrics
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature, misfits
from episodic_trainer.inference.predictor import Predictor, predict_in_pieces
from episodic_trainer.networks import optimizers
from episodic_trainer.networks.auto_precision import FLOAT32, AutoPrecision, step_seconds
from episodic_trainer.networks.backend_protocol import Chunk, Devices, Steps, backend_class
from episodic_trainer.networks.export.entry_point import EntryPoint
from episodic_trainer.networks.export.examples import first_rows
from episodic_trainer.networks.export.export_files import export
from episodic_trainer.networks.export.freezer import Freezer
from episodic_trainer.networks.export.snapshot import Snapshot
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.models.architectures import mlp
from episodic_trainer.networks.models.builder import Blueprint, wanted_devices, with_origins
from episodic_trainer.networks.models.graph import Graph
from episodic_trainer.networks.models.input_scale import warn_of_large_features
from episodic_trainer.networks.models.layer_state import LayerState
from episodic_trainer.networks.models.parts import Layout
from episodic_trainer.networks.models.picture_inputs import moves_channels
from episodic_trainer.networks.objective.flat_batch import Rows, chunk_stream
from episodic_trainer.networks.objective.means import Means
from episodic_trainer.networks.objective.objective import Objective
from episodic_trainer.networks.precision import dtype_policy_of, policy_for
from episodic_trainer.networks.recipe import recipe_of
from episodic_trainer.networks.trainable import Flags, Trainable
from episodic_trainer.support.archive import Path, Saveable
from episodic_trainer.support.forks import check_not_forked
from episodic_trainer.support.held_signals import held_signals


@configurable
class KerasNetwork(Saveable):
    """A multi-head Keras model with its losses and its optimizer.

    Options marked "per head" take one value for all heads, or a pytree like the output, whose dicts
    may leave heads out.

    Args:
        network_signature: The shapes and dtypes of the inputs and the heads.
        model_fn: A function that builds the `keras.Model` from the signature, such as `mlp` or `convnet`. A
            built model works too.
        optimizer: A Keras optimizer or its name. With `use_ema=True`, predictors get the averaged weights.
        loss: Per head: a Keras loss or its name, or a function `(target, output)` that gives a value for each
            element, each row or the whole batch. `None` chooses by the head's activation: cross-entropy for
            softmax and sigmoid, a `HeadActivation`'s own loss, and otherwise squared error.
        loss_fn: In place of `loss`, a function `(model, batch) -> {name: loss}` in `keras.ops`, for losses
            that span heads or call the model several times. Each loss has a value for each row, or is one
            number.
        loss_weights: Per head, or for each name that `loss_fn` returns: its factor in the total loss, by
            default 1.
        metrics: Per head: a list of Keras metrics, their names such as 'accuracy', or anything that `loss`
            accepts.
        weight_decay: The rate of decoupled weight decay, as in AdamW. It skips biases and the scales of
            normalisation layers.
        seed: The seed of the initial weights and of dropout; `None` for a random one.
        normalize_inputs: For all input leaves or for each: whether to standardise it, inside the model, by
            the statistics of the rows that the trainer has received. Discrete values, booleans and a
            recurrent state are never normalised.
        input_clip: A normalised input is clipped to this many standard deviations from its mean.
        jit_compile: Whether to train under XLA. `None` does so, except for convolutions on a CPU.
        dtype_policy: 'mixed_float16' or 'mixed_bfloat16' trains the hidden layers in 16 bits. Weights, heads,
            masks, losses and predictions stay in float32. By default it is Keras's global policy.
        device: Where the weights live and the steps run, such as 'GPU:1'. By default the framework chooses.
        devices: On JAX, how many devices share each batch, or their names. The results are the same as on one
            device.
        precision: 'float32', 'bfloat16' and 'float16' are short for a `dtype_policy`. 'auto' trains in
            bfloat16 if the processor supports it and the first steps are faster with it, unless a policy is
            set; a checkpoint holds that choice. `None` leaves it to `dtype_policy`.

    Attributes:
        signature: The signature, with the kinds of head that the model has.
        optimizer: The Keras optimizer.
        n_steps: The training steps taken so far.
        missing_code: For a loaded network, the arguments, such as 'loss', that were the user's own code.
    """

    _archive_kind = 'network'

    def __init__(
        self,
        network_signature: NetworkSignature,
        *,
        model_fn: Callable[[NetworkSignature], Any] = mlp,
        optimizer: Any = 'adam',
        loss: PyTree = None,
        loss_fn: Callable[[Any, Batch], Any] | None = None,
        loss_weights: PyTree = None,
        metrics: PyTree = None,
        weight_decay: float = 0.0,
        seed: int | None = None,
        normalize_inputs: PyTree = False,
        input_clip: float = 10.0,
        jit_compile: bool | None = None,
        dtype_policy: str | None = None,
        device: str | None = None,
        devices: MayChange[Devices | None] = None,
        precision: MayChange[str | None] = None,
    ) -> None:
        check_not_forked()
        self._model_options = {
            'model_fn': model_fn,
            'normalize_inputs': normalize_inputs,
            'input_clip': input_clip,
        }
        policy, wanted = policy_for(precision, dtype_policy), wanted_devices(device, devices)
        self._blueprint = Blueprint(network_signature, model_fn, normalize_inputs, input_clip, policy, wanted)
        self._graph = self._blueprint.build(seed)
        is_auto = precision == 'auto' and policy is None and self.dtype_policy == FLOAT32
        self._auto = AutoPrecision(self._blueprint) if is_auto else None
        self._layer_state = LayerState(self._graph.model)
        self._rows: list[np.ndarray] | None = None  # A few real inputs, on which copies are checked.
        self._seed, self._weight_decay = seed, weight_decay
        kinds = [activation.output_kind() for activation in self._graph.activations]
        entries = {name: entry.signature for name, entry in self._graph.entry_points.items()}
        self.signature = network_signature.with_kinds(kinds).with_entry_points(entries)
        with keras.device(self.device):
            self.optimizer = optimizers.build_optimizer(optimizer, weight_decay, self._graph.model)
        self._first_rates = optimizers.fixed_rates(self.optimizer)
        self._given_rates = optimizers.GivenRates(optimizer)
        self._options = {
            'loss': loss,
            'loss_fn': loss_fn,
            'loss_weights': loss_weights,
            'metrics': metrics,
            'jit_compile': jit_compile,
        }
        self._objective = Objective(network_signature, self._graph, loss, loss_weights, metrics, loss_fn)
        self._backend = backend_class()(self._objective, self.optimizer, jit_compile)
        self._freezer = Freezer()
        self._flags = Trainable(self._graph.model)
        self._compiled_for = self._flags.read()
        self.n_steps = 0
        self.missing_code: list[str] = []

    def _compile(self, *, keep_slots: bool = True) -> None:
        """Makes the optimizer, the losses and the traced functions fit the model as it now is."""
        with keras.device(self.device):
            if not keep_slots:
                optimizers.rebuild(self.optimizer, [])
            optimizers.rebuild(self.optimizer, self._graph.model.trainable_variables)
        options, n_compilations = dict(self._options), self.n_compilations
        jit_compile = options.pop('jit_compile')
        self._objective = Objective(self.signature, self._graph, **options)
        self._backend = backend_class()(self._objective, self.optimizer, jit_compile)
        self._backend.n_compilations = n_compilations
        self._compiled_for = self._flags.read()
        vars(self).pop('_architecture', None)

    def _follow_trainable(self, flags: Flags | None = None) -> None:
        """Takes in any change to a `trainable`, after setting them all to `flags` if given."""
        if flags is not None:
            self._flags.write(flags)
        if self._flags.read() != self._compiled_for:
            with held_signals:
                self._compile()
        self._follow_layers()

    def _follow_layers(self) -> None:
        """Takes in any change to what layers keep outside their weights, which traced functions hold."""
        if self._layer_state.has_changed():
            with held_signals:
                self._freezer = Freezer()
                self._compile()

    def _set_output_scales(self, scales: list[Any]) -> None:
        """Gives the `Standardized` heads the statistics that `Graph.output_scales` gave for another graph."""
        pairs = enumerate(zip(self._graph.output_scales(), scales, strict=False))
        if changed := [index for index, (ours, theirs) in pairs if ours and theirs and ours != theirs]:
            layout = Layout(self._graph, self.signature)
            for index in changed:
                layout.rescale(index, *scales[index])
            self._freezer = Freezer()
            self._compile()

    @property
    def output_scales(self) -> dict[str, Any]:
        """The `std` of each `Standardized` head, by its path."""
        pairs = zip(self.signature.heads, self._graph.output_scales(), strict=True)
        return {head.path: scale[1] for head, scale in pairs if scale}

    def rescale_output(self, path: str, std: float) -> None:
        """Gives a `Standardized` head another `std`, and rescales its last layer so that outputs stay equal.

        Args:
            path: The head's path, such as 'qualities'.
            std: The new scale, above 0 and in the target's units.
        """
        index = self.signature.output_structure.paths.index(check_choice('path', path, self.output_scales))
        scales = self._graph.output_scales()
        (mean, before), parts = scales[index], Layout(self._graph, self.signature).parts
        last = {id(each) for part in parts if part.is_last and path in part.heads for each in part.weights}
        weights = self._graph.model.weights
        pairs = [
            *zip(weights, weights, strict=True),
            *optimizers.moving_averages(self.optimizer, self._graph.model),
        ]
        scales[index] = [mean, check_range('std', std, 1e-30)]
        with held_signals:
            for weight, variable in pairs:
                if id(weight) in last:
                    variable.assign(variable.numpy() * np.ravel(before) / std)
            self._set_output_scales(scales)

    @functools.cached_property
    def model(self) -> Any:
        """The `keras.Model` from `(inputs, masks)` to the heads, sharing this network's weights."""
        graph, heads = self._graph, self.signature.output_structure
        inputs = self.signature.input_structure.unflatten(graph.inputs)
        return keras.Model((inputs, heads.unflatten(graph.masks)), heads.unflatten(graph.model.outputs))

    @functools.cached_property
    def entry_points(self) -> dict[str, EntryPoint]:
        """The other functions that the model has declared by `with_entry_points`."""
        return {name: EntryPoint(self, name) for name in self.signature.entry_points}

    @property
    def device(self) -> str:
        """The full name of the device that holds the weights, and takes the steps."""
        return self._graph.device

    @property
    def devices(self) -> list[str]:
        """The full names of the devices that share each batch."""
        return list(self._graph.devices)

    @property
    def dtype_policy(self) -> str:
        """The policy that it trains under, such as 'float32' or 'mixed_bfloat16'."""
        return dtype_policy_of(self._graph.model)

    @property
    def n_compilations(self) -> int:
        """How many times the training loop has been compiled: once for each shape of batch."""
        return self._backend.n_compilations

    @property
    def needs_whole_batches(self) -> bool:
        """Whether a loss or a metric depends on the size of a batch, as Dice does."""
        return self._objective.needs_whole_batches

    @property
    def has_loss_fn(self) -> bool:
        """Whether a `loss_fn` takes the place of the heads' losses."""
        return self._objective.own_code == 'loss_fn'

    @property
    def params(self) -> list[np.ndarray]:
        """A copy of the weights, with the statistics of batch and input normalisation. It can be set."""
        return self._backend.read(self._graph.model.weights)

    @params.setter
    def params(self, values: list[np.ndarray]) -> None:
        weights = self._graph.model.weights
        self._write(('params', weights, with_origins(self._graph, weights, values)))
        for weight, average in optimizers.moving_averages(self.optimizer, self._graph.model):
            average.assign(weight)

    def _write(self, *groups: tuple[str, list[Any], list[np.ndarray]]) -> None:
        """Sets each `(name for messages, variables, values)`, or none if any does not fit."""
        for what, variables, values in groups:
            ours, theirs = [tuple(each.shape) for each in variables], [np.shape(each) for each in values]
            if ours != theirs:
                raise UsageError(
                    f'{what} has arrays of shapes {theirs}, but this network needs {ours}. Build it with the '
                    'same model_fn and optimizer, and the same dtype_policy.'
                )
        with self._layer_state.following_weights():
            for _, variables, values in groups:
                self._backend.write(variables, [*map(_with_bfloat16, values)])

    def train(self, data_stream: Callable[[], Iterable[Any]], n_steps: int) -> Metrics:
        """Takes one training step on each batch, and returns the mean metrics.

        A loss or a weight that becomes NaN or infinite raises `DivergenceError`.

        Args:
            data_stream: A function without arguments that returns the batches. Each is a `Batch`, an
                `(input, target)` pair or an `(input, target, mask)` triple.
            n_steps: How many of those batches to train on.
        """
        if not callable(data_stream):
            raise UsageError('data_stream must be a function that returns batches, such as lambda: batches.')
        n_steps = check_count('n_steps', n_steps, 0)
        return self._train(chunk_stream(self._objective.flatten, data_stream(), n_steps), None)

    def train_chunks(
        self,
        chunks: Iterable[Batch],
        batch_size: int,
        max_batches: int,
        on_row_losses: Callable[[np.ndarray], None] | None = None,
    ) -> Metrics:
        """Trains as `train` does, on chunks of several batches, and returns the mean metrics.

        The trainer calls this in place of `train`.

        Args:
            chunks: Each holds several batches, end to end. The next chunk may be read while the steps on this
                one still run, but never before `on_row_losses` has been called.
            batch_size: The number of rows in one training step.
            max_batches: The most batches in a chunk.
            on_row_losses: Called after each chunk with the unweighted loss of each of its rows.
        """
        flat = ((self._objective.flatten(chunk), batch_size, max_batches) for chunk in chunks)
        return self._train(flat, on_row_losses)

    def _train(self, chunks: Iterable[tuple[Rows, int, int]], on_row_losses: Any) -> Metrics:
        if self._graph.normalizers and not self.n_observed_inputs:
            warnings.warn(
                'normalize_inputs is on, but has no statistics: call observe_inputs(inputs).', stacklevel=3
            )
        self._follow_trainable()
        if not optimizers.has_weights(self.optimizer):
            raise UsageError(
                'Every layer is frozen, so there is nothing to train. Set trainable = True on one.'
            )
        self._flags.begin(training=True)
        self._given_rates.pass_on(self.optimizer)
        means = Means(self._objective, training=True)
        with_row_losses = on_row_losses is not None
        # A chunk's results are read only once the next is drawn and copied, so JAX computes meanwhile.
        with contextlib.ExitStack() as running:
            for index, (rows, batch_size, capacity) in enumerate(chunks):
                if not batch_size:
                    raise UsageError('A batch has no rows.')
                self._check(rows, batch_size, with_row_losses)
                chunk = self._backend.place(rows, batch_size, capacity)
                running.close()
                if self._auto and not self._auto.is_chosen:
                    self._choose_precision(self._auto, chunk, rows, batch_size)
                    means = Means(self._objective, training=True)
                if not index:
                    self._rows = first_rows(self.signature, rows.inputs)
                if not self.n_steps:
                    warn_of_large_features(self.signature, self._graph, rows.inputs)
                with held_signals:
                    steps = self._backend.take_steps(chunk, with_row_losses)
                    self.n_steps += chunk.n_steps
                    running.callback(self._finish, rows, steps, chunk.n_steps, means)
                if with_row_losses or not self._backend.runs_ahead:  # The next draw depends on the losses.
                    running.close()
                if with_row_losses:
                    on_row_losses(np.array(steps.row_losses).ravel()[: rows.size])
        return means.result()

    def _choose_precision(self, auto: AutoPrecision, chunk: Chunk, rows: Rows, batch_size: int) -> None:
        def compile_anew() -> None:
            self._compile()
            self._check(rows, batch_size)

        variables = [*self._graph.model.variables, *self.optimizer.variables]
        with held_signals:
            auto.choose(self._graph, lambda: step_seconds(self._backend, variables, chunk), compile_anew)

    def _finish(self, rows: Rows, steps: Steps, n_steps: int, means: Means) -> None:
        if not steps.is_finite:
            self.n_steps -= n_steps - int(steps.n_steps)
            raise DivergenceError(
                f'{self._objective.culprit(rows, np.array(steps.last))} became NaN or infinite at step '
                f'{self.n_steps}. Lower the learning rate, clip gradients (global_clipnorm), or scale '
                'the targets and inputs.'
            )
        means.add_steps(rows, steps.sums.tolist(), n_steps)

    def _check(self, rows: Rows, batch_size: int, with_row_losses: bool = False) -> None:
        if self.missing_code:
            names = ' and '.join(f'{name}=' for name in self.missing_code)
            raise UsageError(
                f'This network was trained with code of your own. Pass {names} to load_network too.'
            )
        self._objective.check(rows, batch_size, with_row_losses)

    def evaluate(self, batches: Iterable[Any]) -> Metrics:
        """Returns the metrics of `train` on `batches`, weighting each by its rows. It changes nothing."""
        self._follow_trainable()
        means = Means(self._objective, training=False)
        for batch in [batches] if isinstance(batches, Batch) else batches:
            rows = self._objective.flatten(batch)
            self._check(rows, rows.size)
            means.add_batch(rows, self._backend.measure)
        return means.result()

    def metric_directions(self) -> dict[str, Literal['min', 'max']]:
        """Returns 'min' or 'max', whichever is better, for each built-in Keras metric that `train` gives."""
        return self._objective.directions()

    def predict(self, inputs: PyTree, masks: PyTree = None) -> PyTree:
        """Returns the heads' outputs as NumPy arrays, nested like the signature's output.

        It uses the live weights, even if the optimizer keeps averaged ones.

        Args:
            inputs: A batch of inputs, nested like the signature's input. Each leaf has a batch axis.
            masks: A batch of masks for the heads whose `mask_mode` is 'legal' or 'add'. A dict may leave
                heads out, and `None` masks nothing.
        """
        self._follow_layers()
        return predict_in_pieces(self.signature, self._backend.forward, inputs, masks)

    def predictor(
        self,
        *,
        averaged: bool = True,
        precision: str = 'float32',
        inputs: PyTree = None,
        masks: PyTree = None,
        runtime: str | None = None,
    ) -> Predictor:
        """Returns a frozen snapshot of the network, for fast predictions.

        Args:
            averaged: Whether to take the optimizer's averaged weights, if it keeps any.
            precision: 'float32', or 'int8' to have large layers multiply in 8 bits. 'int8' raises an error if
                it changes the outputs by too much.
            inputs: Real rows on which to check 'int8', as `predict` takes them. `None` uses a few from
                training.
            masks: The masks of those rows, as `predict` takes them.
            runtime: 'jax' runs a jitted function on the network's own device. `None` uses LiteRT where it
                can.
        """
        snapshot = self._snapshot(averaged)  # It may replace the freezer.
        return self._freezer.freeze(snapshot, precision, inputs, masks, runtime)

    def export(
        self,
        path: Path,
        format: str | None = None,
        *,
        averaged: bool = True,
        precision: str = 'float32',
        inputs: PyTree = None,
        masks: PyTree = None,
    ) -> None:
        """Writes what `predictor` would hold, for `load_predictor` and for the format's own runtime.

        Args:
            path: A file, or a folder for 'saved_model'. Only an earlier export there is replaced.
            format: 'keras', 'saved_model', 'litert' or 'onnx'. By default the path's suffix says which.
            averaged: Whether to take the optimizer's averaged weights, if it keeps any.
            precision: 'float32', or with the format 'litert' also 'int8', as in `predictor`.
            inputs: Real rows on which to check 'int8', as `predict` takes them. `None` uses a few from
                training.
            masks: The masks of those rows, as `predict` takes them.
        """
        export(self._snapshot(averaged), path, format, precision, inputs, masks)

    def _snapshot(self, averaged: bool) -> Snapshot:
        self._follow_trainable()
        model = self._graph.model
        values = dict(zip(map(id, model.variables), self._backend.read(model.variables), strict=True))
        averages = optimizers.moving_averages(self.optimizer, model)
        if averaged and averages and np.array(self.optimizer.iterations):  # They begin with the first step.
            values |= {id(weight): average.numpy() for weight, average in averages}
        return Snapshot.of(self.signature, self._graph, values, self._rows)

    @property
    def n_observed_inputs(self) -> int | None:
        """How many rows input normalisation has counted; `None` without it."""
        for index, layer in self._graph.normalizers.items():
            return int(layer.count.numpy()) // int(np.prod(self.signature.inputs[index].shape[:-1]))
        return None

    def observe_inputs(self, inputs: PyTree) -> None:
        """Adds a batch of `inputs` to the normalisation statistics. The trainer shows it each row once."""
        leaves = self.signature.input_structure.flatten(inputs, 'inputs')
        for index, layer in self._graph.normalizers.items():
            if layer.trainable:
                layer.observe(leaves[index], self.signature.input_structure.label('input', index))

    def clone(self) -> 'KerasNetwork':
        """Returns an independent network in the same state, its optimizer's included."""
        graph = self._blueprint.copy(self._graph)
        optimizer = optimizers.copy_for(self.optimizer, self._graph.model, graph.model)
        twin = self._twin(graph, optimizer, weight_decay=0.0)
        twin._blueprint, twin._first_rates = self._blueprint, self._first_rates
        twin.missing_code, twin._auto = self.missing_code, self._auto and AutoPrecision(self._blueprint)
        if twin._objective.own_code != self._objective.own_code:
            raise UsageError(
                "A clone would lose the model's compute_loss. Let model_fn build a new model at each call."
            )
        twin._follow_trainable(self._flags.read())
        twin.set_state(self.get_state())
        return twin

    def _twin(self, graph: Graph, optimizer: Any, weight_decay: float) -> 'KerasNetwork':
        """Returns a network with these losses, on a graph that has its normalisation and device already."""
        return KerasNetwork(
            self.signature,
            model_fn=lambda _: graph,
            optimizer=optimizer,
            weight_decay=weight_decay,
            normalize_inputs=False,
            dtype_policy=None,
            device=None,
            devices=None,
            precision=None,
            **self._options,
        )

    @functools.cached_property
    def _architecture(self) -> str | None:
        return self._graph.architecture()

    def get_state(self) -> dict[str, Any]:
        self._follow_trainable()
        return {
            **self.signature.get_state(),
            'recipe': recipe_of(self._objective, self.optimizer, self._architecture),
            'first_rate': self._first_rates[0],
            'other_first_rates': self._first_rates[1:],
            'n_steps': self.n_steps,
            'trainable': self._flags.get_state(),
            'output_scales': self._graph.output_scales(),
            'variables': self._backend.read(self._graph.model.variables),  # Dropout's seeds too.
            'optimizer': self._backend.read(self.optimizer.variables),
            'layers': self._layer_state.get_state(),
            'examples': self._examples(),
        }

    def _examples(self) -> dict[str, Any] | None:
        try:
            snapshot = self._snapshot(averaged=False)
            feed = snapshot.feed(None)
            return {'feed': feed, 'outputs': snapshot.run(feed)}
        except Exception:  # A model may refuse made-up rows, or a CPU, and must still be saved.
            return None

    def set_state(self, state: dict[str, Any]) -> None:
        if difference := self._take_state(state):
            warnings.warn(
                f'This network does not compute what the saved one did: {difference}. Build it with the same '
                "model_fn, and keep a layer's data in its weights or its config.",
                stacklevel=2,
            )

    def _take_state(self, state: dict[str, Any]) -> str:
        """Sets the state, and says how the outputs then differ from the saved examples; '' if they do not."""
        saved = NetworkSignature.from_state(state)
        if different := misfits(self.signature.describe(), saved.describe()):
            raise UsageError(f'The saved network has another signature: {different}.')
        with self._keeping_channels_last(not state.get('recipe', {}).get('moves_channels')):
            self._take_variables(state)
        self._set_output_scales(state.get('output_scales', []))
        self.n_steps, policy = state['n_steps'], state.get('recipe', {}).get('dtype_policy', FLOAT32)
        if self._auto and self.n_steps and self._auto.switch(self._graph, policy):
            self._compile()
        self._layer_state.set_state(state.get('layers', []))
        if not state.get('examples'):
            return ''
        feed, outputs = state['examples']['feed'], state['examples']['outputs']
        self._rows = feed[: len(self.signature.inputs)]
        return self._snapshot(averaged=False).difference_from(feed, outputs)

    def _take_variables(self, state: dict[str, Any]) -> None:
        flags = self._flags.read()
        try:  # The saved optimizer fits the weights that were trainable then.
            self._follow_trainable(Trainable.saved(state))
            rates = [state.get('first_rate', self._first_rates[0]), *state.get('other_first_rates', ())]
            slots = optimizers.with_new_rates(self.optimizer, state['optimizer'], rates, self._first_rates)
            variables = self._graph.model.variables
            self._write(
                ('The saved model', variables, with_origins(self._graph, variables, state['variables'])),
                ('The saved optimizer', self.optimizer.variables, slots),
            )
        except UsageError:
            self._follow_trainable(flags)
            raise
        undecayed = state.get('recipe', {}).get('undecayed')
        if optimizers.restore_undecayed(self.optimizer, self._graph.model, undecayed):
            self._compile()
        self._follow_trainable(self._flags.resumed(flags, state))

    @contextlib.contextmanager
    def _keeping_channels_last(self, is_needed: bool) -> Iterator[None]:
        """Fits the model to weights that read a picture's last axis as channels. An error undoes that."""
        before = vars(self)
        if is_needed and moves_channels(self._graph.model):
            self._rebuild_channels_last()
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _rebuild_channels_last(self) -> None:
        blueprint = copy.copy(self._blueprint)
        blueprint.detects_channels = False
        graph = blueprint.build(self._seed)
        if moves_channels(graph.model):  # The user has said that they are first.
            return
        optimizer = type(self.optimizer).from_config(self.optimizer.get_config())
        twin = self._twin(graph, optimizer, self._weight_decay)
        kept = {name: vars(self)[name] for name in ('_model_options', '_first_rates', '_given_rates')}
        auto = self._auto and AutoPrecision(blueprint)
        self.__dict__ = vars(twin) | kept | {'_blueprint': blueprint, '_auto': auto}


def _with_bfloat16(value: Any) -> Any:
    """NumPy's files have no name for that dtype, and give it back as pairs of bytes."""
    return value.view('bfloat16') if getattr(value, 'dtype', None) == np.dtype('V2') else value
