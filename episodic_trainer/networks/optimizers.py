"""Setting up a network's optimizer, and reading its averaged weights."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.backend_protocol import backend_class
from episodic_trainer.networks.lazy_keras import keras, look_up
from episodic_trainer.networks.precision import dtype_policy_of


def build_optimizer(optimizer: Any, weight_decay: float, model: Any) -> Any:
    """Returns the optimizer for a name, an object or a function that makes one, built for `model`.

    An object is used itself where that is possible. One that has trained these weights keeps its state.
    """
    weights = model.trainable_variables
    if callable(optimizer):
        optimizer = optimizer()
    given = optimizer = look_up(keras.optimizers, optimizer, 'optimizer', 'a Keras optimizer')
    can_train = any(map(keras_private.own_trainable_weights, keras_private.all_layers(model)))  # If thawed.
    if optimizer is None or not can_train:
        raise UsageError('A network needs an optimizer, and a model with trainable weights.')
    device_of = backend_class().device_of
    is_elsewhere = device_of([_step_counter(optimizer)]) != device_of(weights or model.weights)
    known = [id(each) for each in keras_private.optimized_variables(optimizer)]
    is_taken = optimizer.built and known != [id(each) for each in weights]
    # Another network has its slots, or XLA needs one device, or we are about to change it.
    if is_taken or is_elsewhere or check_range('weight_decay', weight_decay):
        optimizer = copy_for(optimizer, model, model)
    for part in _parts(optimizer) if weight_decay else ():
        part.weight_decay = weight_decay
        if keras_private.undecayed(part, []) is None:  # The user's own exclusions stand.
            keras_private.set_undecayed(part, _biases_and_scales(model))
    if not optimizer.built:
        if not hasattr(optimizer, 'inner_optimizer') and dtype_policy_of(model) == 'mixed_float16':
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)  # Small gradients would vanish.
        optimizer.build(weights)
    if optimizer is not given and set(known) == set(map(id, weights)):
        _copy_slots(given, optimizer)
    return optimizer


def rebuild(optimizer: Any, weights: list[Any]) -> None:
    """Makes an optimizer train these weights, if it trains others. It keeps its state for those that stay."""
    known = list(map(id, keras_private.optimized_variables(optimizer)))
    if known == list(map(id, weights)):
        return
    keras_private.rebuild([*dict.fromkeys([optimizer, _inner(optimizer), *_parts(optimizer)])], weights)
    for weight, average in _averages(optimizer):
        if id(weight) not in known:
            average.assign(weight)


def has_weights(optimizer: Any) -> bool:
    """Says whether an optimizer has any weight to train."""
    return bool(keras_private.optimized_variables(optimizer))


def copy_for(optimizer: Any, model: Any, other: Any) -> Any:
    """Returns an unbuilt optimizer that treats the weights of `other` as this one does those of `model`."""
    counterparts = dict(zip(map(id, model.weights), other.weights, strict=True))

    def copy_part(part: Any) -> Any:
        twin = type(part)(**keras_private.config_of(part))  # Its schedule may not be serialisable.
        if (excluded := keras_private.undecayed(part, model.weights)) is not None:
            keras_private.set_undecayed(twin, [counterparts[id(each)] for each in excluded])
        return twin

    inner = _inner(optimizer)
    with keras.device(backend_class().device_of(other.weights)):
        twin = _copy_multi(inner, model, other, copy_part) if _is_multi(inner) else copy_part(inner)
        if inner is optimizer:
            return twin
        return type(optimizer)(twin, optimizer.initial_scale, optimizer.dynamic_growth_steps)


def _copy_multi(optimizer: Any, model: Any, other: Any, copy_part: Callable[[Any], Any]) -> Any:
    """Lists each part's weights anew, because the layers of `other` may have other names."""
    choose = keras_private.optimizer_map(optimizer)
    chosen = [(choose(ours), theirs.path) for ours, theirs in zip(model.weights, other.weights, strict=True)]
    *parts, last = dict.fromkeys([*optimizer.optimizers, *(part for part, _ in chosen)])
    mapping = keras.optimizers.OptimizerMap(copy_part(last))
    for number, part in enumerate(parts):
        paths = [re.escape(path) for owner, path in chosen if owner is part]
        mapping['|'.join(paths) or f'no weight {number}'] = copy_part(part)
    return type(optimizer)(mapping, optimizer.loss_scale_factor)


def _copy_slots(source: Any, optimizer: Any) -> None:
    """Pairs variables by name, since the weights may come in another order."""
    for ours, theirs in zip(_parts(optimizer), _parts(source), strict=True):
        slots = collections.defaultdict(list)
        for slot in theirs.variables:
            slots[slot.name, tuple(slot.shape)].append(slot)
        for slot in ours.variables:
            slot.assign(slots[slot.name, tuple(slot.shape)].pop(0))


class GivenRates:
    """Passes learning rates that are assigned to a user's optimizer on to the network's copy of it."""

    def __init__(self, given: Any) -> None:
        self._parts = list(_parts(given)) if isinstance(given, keras.optimizers.Optimizer) else []
        self._rates = [keras_private.learning_rate_of(part) for part in self._parts]

    def pass_on(self, optimizer: Any) -> None:
        for index, part in enumerate(self._parts):
            if (rate := keras_private.learning_rate_of(part)) != self._rates[index]:
                _parts(optimizer)[index].learning_rate = self._rates[index] = rate


def fixed_rates(optimizer: Any) -> list[float | None]:
    """Returns the learning rate of each part of the optimizer, or `None` where it follows a schedule."""
    rates = map(keras_private.learning_rate_of, _parts(optimizer))
    return [None if callable(rate) else rate for rate in rates]


def with_new_rates(optimizer: Any, values: list[Any], saved: list[Any], ours: list[Any]) -> list[Any]:
    """Fits the saved `values` of an optimizer's variables to rates that were chosen anew, which must hold.

    Args:
        saved, ours: The `fixed_rates` that each of the two began with. Such a rate is the variable after
            its part's step counter, while a schedule has no variable.
    """
    places, fitted = {id(each): place for place, each in enumerate(optimizer.variables)}, list(values)
    for part, before, after in zip(_parts(optimizer), saved, ours, strict=False):
        if before != after:
            place = places[id(part.variables[0])] + 1
            new = [] if after is None else [np.asarray(after, part.variables[1].dtype)]
            fitted[place : place + (before is not None)] = new
    return fitted if len(fitted) == len(places) else values


def places_of_undecayed(optimizer: Any, model: Any) -> list[list[int]]:
    """Returns, for each part of the optimizer, where among the model's weights it skips weight decay."""
    places = {id(each): place for place, each in enumerate(model.weights)}
    excluded = [keras_private.undecayed(part, model.weights) or [] for part in _parts(optimizer)]
    return [[places[id(each)] for each in weights] for weights in excluded]


def restore_undecayed(optimizer: Any, model: Any, places: list[list[int]] | None) -> bool:
    """Applies what `places_of_undecayed` gave, and says whether anything changed.

    The optimizer's own exclusions stand. In files without places, biases and scales were skipped.
    """
    weights, parts = model.weights, _parts(optimizer)
    saved = [[weights[i] for i in each] for each in places] if places else [_biases_and_scales(model)]
    is_changed = False
    for part, excluded in zip(parts, saved, strict=False):
        if excluded and keras_private.undecayed(part, []) is None:
            keras_private.set_undecayed(part, excluded)
            is_changed = True
    return is_changed


def moving_averages(optimizer: Any, model: Any) -> list[tuple[Any, Any]]:
    """Returns each trainable weight with the variable of its moving average, if the optimizer keeps any."""
    averages = {id(weight): average for weight, average in _averages(optimizer)}
    return [(each, averages[id(each)]) for each in model.weights if id(each) in averages] if averages else []


def _averages(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    for part in _parts(optimizer):
        if part.use_ema and part.built:
            pairs = zip(
                keras_private.optimized_variables(part), keras_private.average_variables(part), strict=True
            )
            yield from ((weight, average) for weight, average in pairs if average is not None)


def places_of_averages(optimizer: Any, model: Any) -> list[int]:
    """Returns where, among `optimizer.variables`, the step counter and the moving averages are."""
    places = {id(each): place for place, each in enumerate(optimizer.variables)}
    averages = [average for _, average in moving_averages(optimizer, model)]
    return [places[id(each)] for each in (_step_counter(optimizer), *averages)] if averages else []


def _biases_and_scales(model: Any) -> list[Any]:
    return [weight for weight in model.weights if weight.ndim < 2 or 'bias' in weight.name]


def _step_counter(optimizer: Any) -> Any:
    """`iterations` is not a variable when gradients are accumulated."""
    return _inner(optimizer).variables[0]


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, 'inner_optimizer', optimizer)


def _is_multi(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.MultiOptimizer)


def _parts(optimizer: Any) -> list[Any]:
    """Returns the optimizers that change weights, from inside any wrappers."""
    inner = _inner(optimizer)
    return inner.optimizers if _is_multi(inner) else [inner]
