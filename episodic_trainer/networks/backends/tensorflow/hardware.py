"""Where a model computes, and in what precision."""

import contextlib
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.support.imports import tf

HOST = '/device:CPU:0'
DTYPE_POLICIES = ('float32', 'mixed_float16', 'mixed_bfloat16')


def find_device(name: str) -> str:
    """Returns the full name of a device such as 'GPU:1'. TensorFlow would put a missing one elsewhere."""
    devices = {each.name.removeprefix('/device:'): each.name for each in tf.config.list_logical_devices()}
    short = str(name).upper().rpartition('/')[2].removeprefix('DEVICE:')
    if found := devices.get(short) or devices.get(f'{short}:0'):
        return found
    raise UsageError(
        f'device is {name!r}, but TensorFlow sees only {", ".join(devices)}. Choose one of them.'
    )


def device_of(model: Any) -> str:
    """Returns the full name of the device that holds a model's weights."""
    return next((each.value.device for each in model.trainable_variables), HOST)


def all_layers(model: Any) -> list[Any]:
    """Returns the model and the layers in it, at any depth."""
    return list(model._flatten_layers())


def mixed_layers(model: Any) -> list[Any]:
    """Returns the layers that compute in less precision than their weights have."""
    return [layer for layer in all_layers(model) if layer.compute_dtype != layer.variable_dtype]


def dtype_policy_of(model: Any) -> str:
    """Returns the mixed policy of the layers that have trainable weights, or 'float32' if none has one."""
    return next(
        (each.dtype_policy.name for each in mixed_layers(model) if each._trainable_variables), 'float32'
    )


@contextlib.contextmanager
def default_dtype_policy(policy: Any) -> Iterator[None]:
    """Gives a policy to the layers that are made meanwhile."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def in_float32(model: Any) -> contextlib.AbstractContextManager[None]:
    """Turns mixed precision off for the calls that are made, or traced, meanwhile."""
    return _setting(mixed_layers(model), 'dtype_policy', 'float32')


def overriding(model: Any, attribute: str, value: Any) -> contextlib.AbstractContextManager[None]:
    """Sets an attribute, meanwhile, on each layer that has it."""
    return _setting([layer for layer in all_layers(model) if hasattr(layer, attribute)], attribute, value)


@contextlib.contextmanager
def _setting(layers: list[Any], attribute: str, value: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.callback(setattr, layer, attribute, getattr(layer, attribute))
            setattr(layer, attribute, value)
        yield
