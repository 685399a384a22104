"""Gymnasium's spaces as signatures and as pytrees of arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.support.imports import gym


@configurable
def space_signature(space: Any) -> PyTree:
    """Returns the pytree of `TensorSignature`s that holds one element of a Gymnasium space.

    `Dict` becomes a dict and `Tuple` a tuple. Dtypes are kept, except that float64 becomes float32.
    `Discrete` and `MultiDiscrete` set `n_values`, the latter to its largest size.
    """
    return map_space(_leaf_signature, space)


def _leaf_signature(space: Any) -> TensorSignature:
    check_starts_at_zero(space)
    if isinstance(space, gym.spaces.Discrete):
        return TensorSignature((), space.dtype, int(space.n))
    if isinstance(space, gym.spaces.MultiDiscrete):
        return TensorSignature(space.shape, space.dtype, int(space.nvec.max()))
    return TensorSignature(space.shape, np.float32 if space.dtype == np.float64 else space.dtype)


def map_space(function: Callable[[Any], Any], space: Any) -> PyTree:
    """Applies `function` to each space of arrays within `space`, and returns a pytree of the results."""
    spaces = gym.spaces
    if isinstance(space, spaces.Dict):
        return {key: map_space(function, child) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_space(function, child) for child in space.spaces)
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return function(space)
    raise UsageError(
        f'{space!r:.80} is not a space of fixed-size arrays. Wrap the environment so that it uses only Box, '
        'Discrete, MultiDiscrete, MultiBinary, Dict and Tuple.'
    )


def check_starts_at_zero(space: Any) -> None:
    """Refuses discrete values that are not indices, since heads and one-hot codes count from 0."""
    if np.any(getattr(space, 'start', 0)):
        raise UsageError(
            f'Discrete values must start at 0, but the space is {space}. Shift them with '
            'gymnasium.wrappers.TransformAction or TransformObservation.'
        )


def element_copier(space: Any) -> Callable[[PyTree], PyTree]:
    """Returns a function that copies an element of `space` into new arrays of the space's dtypes."""

    def leaf_copier(leaf: Any) -> Callable[[Any], Any]:
        if isinstance(leaf, gym.spaces.Discrete):
            return leaf.dtype.type  # A scalar, which unlike an array can be a dict key.
        return functools.partial(np.array, dtype=leaf.dtype)

    copiers = map_space(leaf_copier, space)
    return copiers if callable(copiers) else functools.partial(_apply, copiers)


def _apply(functions: PyTree, element: PyTree) -> PyTree:
    if isinstance(functions, dict):
        return {key: _apply(child, element[key]) for key, child in functions.items()}
    if isinstance(functions, tuple):
        return tuple(_apply(*pair) for pair in zip(functions, element, strict=True))
    return functions(element)
