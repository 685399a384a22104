"""Copying Keras variables to and from NumPy."""

from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError


def read(variables: list[Any]) -> list[np.ndarray]:
    """Returns copies of their values."""
    return [np.array(each.numpy()) for each in variables]


def assign(*groups: tuple[str, list[Any], list[np.ndarray]]) -> None:
    """Sets each `(name for messages, variables, values)`, or none if any does not fit."""
    for what, variables, values in groups:
        ours, theirs = [tuple(each.shape) for each in variables], [np.shape(each) for each in values]
        if ours != theirs:
            raise UsageError(
                f'{what} has arrays of shapes {theirs}, but this network needs {ours}. Build it with the '
                'same model_fn and optimizer, and the same dtype_policy.'
            )
    for _, variables, values in groups:
        for variable, value in zip(variables, values, strict=True):
            variable.value.assign(np.array(value, variable.dtype))
