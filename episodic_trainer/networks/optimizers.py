"""Setting up a network's optimizer, and reading its averaged weights."""

from typing import Any

from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.backend_protocol import backend_class
from episodic_trainer.networks.lazy_keras import keras, look_up
from episodic_trainer.networks.precision import dtype_policy_of


def build_optimizer(optimizer: Any, weight_decay: float, model: Any) -> Any:
    """Returns the optimizer for a name, an object or a function that makes one, built for `model`."""
    weights = model.trainable_variables
    if callable(optimizer):
        optimizer = optimizer()
    optimizer = look_up(keras.optimizers, optimizer, 'optimizer', 'a Keras optimizer')
    if optimizer is None or not weights:
        raise UsageError('A network needs an optimizer, and a model with trainable weights.')
    device_of = backend_class().device_of
    is_elsewhere = device_of([_step_counter(optimizer)]) != device_of(weights)
    # Another network has its slots, or XLA needs one device, or we are about to change it.
    if optimizer.built or is_elsewhere or weight_decay:
        optimizer = _copy(optimizer)
    inner = _inner(optimizer)
    if check_range('weight_decay', weight_decay):
        inner.weight_decay = weight_decay
    if keras_private.decay_exclusions(inner) is None:  # The user's own exclusions stand.
        inner.exclude_from_weight_decay([each for each in weights if each.ndim < 2], ['bias'])
    if inner is optimizer and dtype_policy_of(model) == 'mixed_float16':  # Small gradients would vanish.
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    optimizer.build(weights)
    return optimizer


def _copy(optimizer: Any) -> Any:
    """Returns an unbuilt optimizer with the same settings, even if its schedule cannot be serialised."""
    if (inner := _inner(optimizer)) is not optimizer:
        return type(optimizer)(_copy(inner), optimizer.initial_scale, optimizer.dynamic_growth_steps)
    twin = type(optimizer)(**keras_private.config_of(optimizer))
    variables, patterns = keras_private.decay_exclusions(optimizer) or (set(), [])
    if patterns and not variables:
        twin.exclude_from_weight_decay(var_names=patterns)
    return twin


def fixed_rate(optimizer: Any) -> float | None:
    """Returns the learning rate, unless it follows a schedule."""
    rate = keras_private.learning_rate_of(_inner(optimizer))
    return None if callable(rate) else rate


def moving_averages(optimizer: Any, model: Any) -> list[tuple[Any, Any]]:
    """Returns each trainable weight with the variable of its moving average, if the optimizer keeps any."""
    if not (inner := _inner(optimizer)).use_ema:
        return []
    pairs = zip(model.trainable_variables, keras_private.average_variables(inner), strict=True)
    return [(weight, average) for weight, average in pairs if average is not None]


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
