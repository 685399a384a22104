"""The parts of Keras that we need and that it does not make public. `setup.py` bounds its version."""

import contextlib
import functools
import importlib
import inspect
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

from episodic_trainer.networks.lazy_keras import Tensor, keras


def all_layers(model: Any) -> list[Any]:
    """Returns the model and the layers in it, at any depth."""
    return list(model._flatten_layers())


def own_trainable_weights(layer: Any) -> list[Any]:
    """Returns a layer's trainable weights, without those of the layers in it."""
    return layer._trainable_variables


def own_weights(layer: Any) -> list[Any]:
    """Returns all of a layer's weights, without those of the layers in it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def set_own_trainable(holder: Any, trainable: bool) -> None:
    """Sets `trainable` on a weight or a layer, and on nothing inside it."""
    holder._trainable = trainable


def layers_by_attribute(model: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields the layers that a subclassed model holds, each after its attribute and any keys or indices."""
    for name, value in vars(model).items():
        if not name.startswith(('_layers', '_operations', '_self_')):
            for path, leaf in keras.tree.flatten_with_path(value):
                if isinstance(leaf, keras.Layer):
                    yield (name, *path), leaf


def nodes_in_order(function: Any) -> list[Any]:
    """Returns the calls in a functional model, each after those that it depends on."""
    levels = sorted(function._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in levels for node in nodes if not node.is_input]


class _ThreadRandom(threading.local):
    """Stands for the module `random`, except in a thread that has set its own `generator`."""

    generator: Any = random

    def __getattr__(self, name: str) -> Any:
        return getattr(self.generator, name)


_thread_random = _ThreadRandom()


@contextlib.contextmanager
def seeding_layers(seed: int) -> Iterator[None]:
    """Lets the layers that this thread makes meanwhile take their seeds from a generator of their own."""
    vars(inspect.getmodule(keras.random.SeedGenerator))['python_random'] = _thread_random
    vars(inspect.getmodule(keras.utils.set_random_seed))['random'] = _thread_random
    previous, _thread_random.generator = _thread_random.generator, random.Random(seed)
    try:
        yield
    finally:
        _thread_random.generator = previous


def producer(tensor: Tensor) -> Any:
    """Returns the layer or operation that made a symbolic tensor."""
    return tensor._keras_history.operation


def node_of(tensor: Tensor) -> Any:
    """Returns the call that made a symbolic tensor, with its `operation`, `arguments` and `input_tensors`."""
    return producer(tensor)._inbound_nodes[tensor._keras_history.node_index]


def inputs_of(layer: Any) -> list[Tensor]:
    """Returns the first input of each symbolic call of a layer."""
    return [node.input_tensors[0] for node in layer._inbound_nodes]


def consumers(layer: Any) -> set[Any]:
    """Returns the layers and operations that take a layer's output."""
    return {node.operation for node in layer._outbound_nodes}


def functional_of(sequential: Any) -> Any:
    """Returns the functional model inside a `Sequential`, or `None` if it has none."""
    return sequential._functional


def run_through(function: Any, inputs: list[Tensor], call: Callable[..., Any]) -> Any:
    """Runs a functional model, with `call(operation, *args, **kwargs)` in place of each operation."""
    return function._run_through_graph(inputs, lambda operation: functools.partial(call, operation))


@contextlib.contextmanager
def one_call(model: Any, training: bool) -> Iterator[None]:
    """Makes calls of a model's layers part of one call of it: they get `training`, and losses add up."""
    model._get_call_context().set_value('training', training)
    try:
        yield
    finally:
        model._maybe_reset_call_context()


def take_added_losses(model: Any) -> list[tuple[Any, Tensor]]:
    """Removes and returns what `add_loss` and activity regularisers have noted, each with its layer."""
    added = [(layer, loss) for layer in all_layers(model) for loss in layer._get_own_losses()]
    model._clear_losses()
    return added


@contextlib.contextmanager
def _replacing(layer: Any, name: str, value: Any) -> Iterator[None]:
    previous = getattr(layer, name)
    object.__setattr__(layer, name, value)  # Keras would track a loss or a layer.
    try:
        yield
    finally:
        object.__setattr__(layer, name, previous)


def with_moments(batch_norm: Any, moments: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Lets a batch normalisation get its mean and variance from `moments(inputs, mask)` meanwhile."""
    return _replacing(batch_norm, '_moments', moments)


def with_compiled_loss(model: Any, loss: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Lets Keras's `compute_loss` call `loss(y, y_pred, sample_weight)` meanwhile."""
    vars(model).setdefault('_compile_loss', None)
    return _replacing(model, '_compile_loss', loss)


def compute_loss(model: Any, *arguments: Any, training: bool) -> Tensor:
    """Calls a model's `compute_loss`, with `training` if it takes that."""
    return model._compute_loss(*arguments, training=training)


def logits_behind(output: Tensor) -> Tensor | None:
    """Returns the logits that Keras's softmax and sigmoid note on their output, for its losses to use."""
    return _tensor_attributes().get_tensor_attr(output, '_keras_logits')


def note_logits(output: Tensor, logits: Tensor) -> None:
    """Lets Keras's losses, and `logits_behind`, find the logits of `output`."""
    _tensor_attributes().set_tensor_attr(output, '_keras_logits', logits)


def _tensor_attributes() -> Any:
    """Returns the module that notes things on tensors, also on those of JAX, which take no attributes."""
    return importlib.import_module('keras.src.backend.common.tensor_attributes')


def leave_tensorflow_unimported() -> None:
    """Has Keras count TensorFlow as missing until it is imported, which it does to test a type."""
    module = importlib.import_module('keras.src.utils.module_utils').tensorflow
    usual = type(module)
    available = property(lambda self: 'tensorflow' in sys.modules and usual.available.fget(self))
    module.__class__ = type('LazyModule', (usual,), {'available': available})


def backend_nn() -> Any:
    """Returns the module in which `keras.ops` finds the framework's activations and cross-entropies."""
    return importlib.import_module('keras.src.backend').ops.nn


def assign_directly(variable: Any, value: Tensor) -> None:
    """Gives a variable a tensor of its own shape and type, without the checks of `assign`."""
    variable._direct_assign(value)


def metric_function(metric: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the function whose mean a `MeanMetricWrapper` takes."""
    return functools.partial(metric._fn, **metric._fn_kwargs)


def metric_direction(metric: Any) -> Literal['min', 'max'] | None:
    """Returns which way a Keras metric is better, if it says."""
    direction = getattr(metric, '_direction', None)
    return None if direction is None else 'max' if direction == 'up' else 'min'


def schedules(optimizer: Any) -> dict[Any, Any]:
    """Returns the schedule or function that gives a learning rate, for each optimizer in it that has one."""
    inner = getattr(optimizer, 'inner_optimizer', optimizer)
    parts = inner.optimizers if isinstance(inner, keras.optimizers.MultiOptimizer) else [inner]
    return {part: part._learning_rate for part in parts if callable(part._learning_rate)}


def with_present_rate(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """Lets an optimizer keep the learning rate that its schedule or function gives now, meanwhile."""
    rate = optimizer.learning_rate
    return _replacing(optimizer, '_learning_rate', lambda: rate)


def optimized_variables(optimizer: Any) -> list[Any]:
    """Returns the variables that an optimizer was built for."""
    return optimizer._trainable_variables


def rebuild(optimizers: list[Any], weights: list[Any]) -> None:
    """Builds an optimizer again, in place, for other weights. It keeps its state for those that stay.

    `optimizers` holds it first, and then those inside it.
    """
    before = [(each, _slots(each), list(each._variables)) for each in optimizers]
    for each in optimizers:
        each.built, each._trainable_variables, each._trainable_variables_indices = False, [], {}
    optimizers[0].build(weights)
    for each, old_slots, old_variables in before:
        slots = _slots(each)
        for key in slots.keys() & old_slots.keys():
            slots[key].assign(old_slots[key])
        # One that is left without weights must be as if it had never had any.
        kept = set(map(id, slots.values() if each.built else (each._iterations, each._learning_rate)))
        for variable in old_variables:
            if id(variable) not in kept:
                each._tracker.untrack(variable)


def _slots(optimizer: Any) -> dict[Any, Any]:
    """Returns an optimizer's variables by attribute and weight. Its lists have an entry for each weight."""
    own = set(map(id, optimizer._variables))
    found: dict[Any, Any] = {}
    weights = list(map(id, optimizer._trainable_variables))
    for name, value in vars(optimizer).items():
        entries: Any = value.items() if isinstance(value, dict) else [(None, value)]
        if isinstance(value, list | tuple) and name != '_variables':
            entries = zip(weights, value, strict=False)
        found |= {(name, key): slot for key, slot in entries if id(slot) in own}
    return found


def optimizer_map(multi_optimizer: Any) -> Any:
    """Returns the function that chooses a `MultiOptimizer`'s optimizer for each variable."""
    return multi_optimizer._optimizer_map


def learning_rate_of(optimizer: Any) -> Any:
    """Returns the schedule or function that gives an optimizer's learning rate, or else the number."""
    rate = optimizer._learning_rate
    return rate if callable(rate) else float(rate.numpy())


def config_of(optimizer: Any) -> dict[str, Any]:
    """Returns an optimizer's arguments, with its schedule as it is, because that may not be serialisable."""
    bare = object.__new__(type(optimizer))
    vars(bare).update(vars(optimizer), _learning_rate=None)
    return bare.get_config() | {'learning_rate': learning_rate_of(optimizer)}


def average_variables(optimizer: Any) -> list[Any]:
    """Returns the moving average, or `None`, for each variable that an optimizer was built for."""
    return optimizer._model_variables_moving_average


def undecayed(optimizer: Any, variables: list[Any]) -> list[Any] | None:
    """Returns the variables that `exclude_from_weight_decay` covers, or `None` if it was never called."""
    if not hasattr(optimizer, '_exclude_from_weight_decay'):
        return None
    return [each for each in variables if optimizer._is_excluded_from_weight_decay(each)]


def set_undecayed(optimizer: Any, variables: list[Any]) -> None:
    """Does what `exclude_from_weight_decay` does, even if the optimizer is built."""
    keys = set(map(optimizer._var_key, variables))
    optimizer._exclude_from_weight_decay, optimizer._exclude_from_weight_decay_pattern = keys, None
    if optimizer.built:
        optimizer._weight_decay_by_var_key = {
            key: key not in keys for key in optimizer._weight_decay_by_var_key
        }
