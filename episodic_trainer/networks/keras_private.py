"""The parts of Keras that we need and that it does not make public. `setup.py` bounds its version."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from episodic_trainer.networks.lazy_keras import Tensor


def all_layers(model: Any) -> list[Any]:
    """Returns the model and the layers in it, at any depth."""
    return list(model._flatten_layers())


def own_trainable_weights(layer: Any) -> list[Any]:
    """Returns a layer's trainable weights, without those of the layers in it."""
    return layer._trainable_variables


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


def logits_behind(output: Tensor) -> Tensor | None:
    """Returns the logits that Keras's softmax and sigmoid note on their output, for its losses to use."""
    return getattr(output, '_keras_logits', None)


def note_logits(output: Tensor, logits: Tensor) -> None:
    """Lets Keras's losses, and `logits_behind`, find the logits of `output`."""
    output._keras_logits = logits


def metric_function(metric: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the function whose mean a `MeanMetricWrapper` takes."""
    return functools.partial(metric._fn, **metric._fn_kwargs)


def metric_direction(metric: Any) -> Literal['min', 'max'] | None:
    """Returns which way a Keras metric is better, if it says."""
    direction = getattr(metric, '_direction', None)
    return None if direction is None else 'max' if direction == 'up' else 'min'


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


def decay_exclusions(optimizer: Any) -> tuple[set[Any], list[str]] | None:
    """Returns the keys of variables and the name patterns that `exclude_from_weight_decay` got, if called."""
    if not hasattr(optimizer, '_exclude_from_weight_decay'):
        return None
    pattern = optimizer._exclude_from_weight_decay_pattern
    return optimizer._exclude_from_weight_decay, [pattern.pattern] if pattern else []
