"""The precision in which a model computes, and other settings that its layers take for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.errors import UsageError, check_choice
from episodic_trainer.networks.keras_private import all_layers, own_trainable_weights
from episodic_trainer.networks.lazy_keras import is_jax, keras
from episodic_trainer.support.lazy_jax import jax

DTYPE_POLICIES = ('float32', 'mixed_float16', 'mixed_bfloat16')


def policy_for(precision: str | None, dtype_policy: str | None) -> str | None:
    """Joins those two arguments of a network. 'auto' gives way to a policy."""
    policies = {policy.removeprefix('mixed_'): policy for policy in DTYPE_POLICIES}
    if precision is None or check_choice('precision', precision, ('auto', *policies)) == 'auto':
        return dtype_policy
    if dtype_policy not in (None, policies[precision]):
        raise UsageError(f'precision is {precision!r}, but dtype_policy is {dtype_policy!r}. Give only one.')
    return policies[precision]


def mixed_layers(model: Any) -> list[Any]:
    """Returns the layers that compute in less precision than their weights have."""
    return [layer for layer in all_layers(model) if layer.compute_dtype != layer.variable_dtype]


def dtype_policy_of(model: Any) -> str:
    """Returns the mixed policy of the layers that have trainable weights, or 'float32' if none has one."""
    trained = [layer for layer in mixed_layers(model) if own_trainable_weights(layer)]
    return trained[0].dtype_policy.name if trained else 'float32'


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


def keeping_64_bits(is_needed: bool = True) -> contextlib.AbstractContextManager[None]:
    """Keeps JAX from narrowing 64-bit numbers to 32 bits meanwhile. TensorFlow never does that."""
    return jax.enable_x64(True) if is_needed and is_jax() else contextlib.nullcontext()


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
