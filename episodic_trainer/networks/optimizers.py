"""Setting up a network's optimizer, and reading its averaged weights."""

from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, check_range, suggestion
from episodic_trainer.networks.backends.tensorflow.hardware import device_of, dtype_policy_of
from episodic_trainer.networks.lazy_keras import keras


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
    is_elsewhere = _inner(optimizer)._iterations.value.device != device_of(model)  # XLA needs one device.
    if (
        optimizer.built or is_elsewhere or weight_decay
    ):  # Another network has its slots, or we will change it.
        optimizer = _copy(optimizer)
    inner = _inner(optimizer)
    if check_range('weight_decay', weight_decay):
        inner.weight_decay = weight_decay
    if not hasattr(inner, '_exclude_from_weight_decay'):  # The user's own exclusions stand.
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
    rate = optimizer._learning_rate
    bare = object.__new__(type(optimizer))
    vars(bare).update(vars(optimizer), _learning_rate=None)
    twin = type(optimizer)(
        **bare.get_config() | {'learning_rate': rate if callable(rate) else float(rate.numpy())}
    )
    if (
        pattern := getattr(optimizer, '_exclude_from_weight_decay_pattern', None)
    ) and not optimizer._exclude_from_weight_decay:
        twin.exclude_from_weight_decay(var_names=[pattern.pattern])
    return twin


def fixed_rate(optimizer: Any) -> float | None:
    """Returns the learning rate, unless it follows a schedule."""
    rate = _inner(optimizer)._learning_rate
    return None if callable(rate) else float(rate.numpy())


def moving_averages(optimizer: Any, model: Any) -> list[tuple[Any, Any]]:
    """Returns each trainable weight with the variable of its moving average, if the optimizer keeps any."""
    if not (inner := _inner(optimizer)).use_ema:
        return []
    pairs = zip(model.trainable_variables, inner._model_variables_moving_average, strict=True)
    return [(weight, average) for weight, average in pairs if average is not None]


def averaged_weights(optimizer: Any, model: Any) -> dict[int, np.ndarray]:
    """Returns the moving averages of the trainable weights by their `id`; none before the first step."""
    pairs = moving_averages(optimizer, model) if int(optimizer.iterations.numpy()) else []
    return {id(weight): average.numpy() for weight, average in pairs}


def places_of_averages(optimizer: Any, model: Any) -> list[int]:
    """Returns where, among `optimizer.variables`, the step counter and the moving averages are."""
    places = {id(each): place for place, each in enumerate(optimizer.variables)}
    averages = [average for _, average in moving_averages(optimizer, model)]
    return [places[id(each)] for each in (_inner(optimizer)._iterations, *averages)] if averages else []


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, 'inner_optimizer', optimizer)
