"""Keras, imported on first use, so that gin can check a config without waiting for TensorFlow."""

from typing import Any, TypeAlias

from episodic_trainer.core.errors import UsageError, suggestion
from episodic_trainer.support.imports import LazyModule

keras: Any = LazyModule('keras')
own_layers: Any = LazyModule('episodic_trainer.networks.models.layers')
picture_layers: Any = LazyModule('episodic_trainer.networks.models.picture_layers')

Tensor: TypeAlias = Any
"""A symbolic Keras tensor while a model is built, and the framework's while it runs."""


def is_jax() -> bool:
    """Says whether Keras runs on JAX."""
    return keras.backend.backend() == 'jax'


def look_up(module: Any, identifier: Any, what: str, expected: str) -> Any:
    """Returns what a Keras module, such as `keras.losses`, makes of a name, an object or a function."""
    try:
        return module.get(identifier)
    except (ValueError, TypeError) as error:
        names = map(str.lower, dir(module)) if module is keras.optimizers else dir(module)
        hint = suggestion(str(identifier), names)
        raise UsageError(f'{what} is {identifier!r}, which is not {expected}.{hint}') from error
