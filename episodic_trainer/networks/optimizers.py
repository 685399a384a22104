"""Setting up a network's optimizer, and reading its averaged weights."""

from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, check_range, suggestion
from episodic_trainer.networks.backend_protocol import backend_class
from episodic_trainer.networks.keras_private import (
    average_variables,
    config_of,
    decay_exclusions,
    learning_rate_of,
)
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.precision import dtype_policy_of


def build_optimizer(optimizer: Any, weight_decay: float, model: Any) -> Any:
    """Returns the optimizer for a name, an object or a function that makes one, built for `model`."""
    if callable(optimizer):
        optimizer = optimizer()
    try:
        optimizer = keras.optimizers.get(optimizer)
    except (ValueError, TypeError) as error:
        hint = suggestion(str(optimizer), map(str.lower, dir(keras.optimizers)))
        raise UsageError(f'optimizer is {optimizer!r}, which is not a Keras optimizer.{hint}') from error
    if optimizer is None or not model.trainable_variables:
        raise UsageError('A network needs an optimizer, and a model with trainable weights.')
    device_of = backend_class().device_of
    is_elsewhere = device_of([_step_counter(optimizer)]) != device_of(model.trainable_variables)
    # Another network has its slots, or XLA needs one device, or we are about to change it.
    if optimizer.built or is_elsewhere or weight_decay:
        optimizer = _copy(optimizer)
    inner = _inner(optimizer)
    if check_range('weight_decay', weight_decay):
        inner.weight_decay = weight_decay
    if decay_exclusions(inner) is None:  # The user's own exclusions stand.
        inner.exclude_from_weight_decay(
            [each for each in model.trainable_variables if each.ndim < 2], ['bias']
        )
    if inner is optimizer and dtype_policy_of(model) == 'mixed_float16':  # Small gradients would vanish.
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    optimizer.build(model.trainable_variables)
    return optimizer


def _copy(optimizer: Any) -> Any:
    """Returns an unbuilt optimizer with the same settings, even if its schedule cannot be serialised."""
    if (inner := _inner(optimizer)) is not optimizer:
        return type(optimizer)(_copy(inner), optimizer.initial_scale, optimizer.dynamic_growth_steps)
    twin = type(optimizer)(**config_of(optimizer))
    variables, patterns = decay_exclusions(optimizer) or (set(), [])
    if patterns and not variables:
        twin.exclude_from_weight_decay(var_names=patterns)
    return twin


def fixed_rate(optimizer: Any) -> float | None:
    """Returns the learning rate, unless it follows a schedule."""
    rate = learning_rate_of(_inner(optimizer))
    return None if callable(rate) else rate


def moving_averages(optimizer: Any, model: Any) -> list[tuple[Any, Any]]:
    """Returns each trainable weight with the variable of its moving average, if the optimizer keeps any."""
    if not (inner := _inner(optimizer)).use_ema:
        return []
    pairs = zip(model.trainable_variables, average_variables(inner), strict=True)
    return [(weight, average) for weight, average in pairs if average is not None]


def averaged_weights(optimizer: Any, model: Any) -> dict[int, np.ndarray]:
    """Returns the moving averages of the trainable weights by their `id`; none before the first step."""
    pairs = moving_averages(optimizer, model) if int(optimizer.iterations.numpy()) else []
    return {id(weight): average.numpy() for weight, average in pairs}


def places_of_averages(optimizer: Any, model: Any) -> list[int]:
    """Returns where, among `optimizer.variables`, the step counter and the moving averages are."""
    places = {id(each): place for place, each in enumerate(optimizer.variables)}
    averages = [average for _, average in moving_averages(optimizer, model)]
    return [places[id(each)] for each in (_step_counter(optimizer), *averages)] if averages else []


def _step_counter(optimizer: Any) -> Any:
    """`iterations` is not a variable when gradients are accumulated."""
    return _inner(optimizer).variables[0]


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, 'inner_optimizer', optimizer)
