"""Gymnasium's spaces as pytrees, signatures and bounds. `None` stands for a space that is not known."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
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


def subspaces(space: Any) -> dict[Any, Any] | None:
    """Returns the parts of a Dict or Tuple space by key or index, and `None` for any other."""
    is_nested = hasattr(space, 'spaces') and isinstance(space, gym.spaces.Dict | gym.spaces.Tuple)
    return pytree.children(space.spaces) if is_nested else None


def space_tree(space: Any, convert: Callable[[Any], Any] = lambda leaf: leaf) -> PyTree:
    """Returns a space as dicts and tuples of its innermost spaces, each passed through `convert`."""
    parts = subspaces(space)
    if parts is None:
        return convert(space)
    trees = {key: space_tree(part, convert) for key, part in parts.items()}
    return trees if isinstance(space, gym.spaces.Dict) else tuple(trees.values())


def map_space(function: Callable[[Any], Any], space: Any) -> PyTree:
    """Returns a pytree of `function` applied to each innermost space, all of which must hold arrays."""

    def convert(leaf: Any) -> Any:
        if space_bounds(leaf) is None:
            raise UsageError(
                f'{leaf!r:.80} is not a space of fixed-size arrays. Wrap the environment so that it uses '
                'only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple.'
            )
        return function(leaf)

    return space_tree(space, convert)


def leaf_spaces(space: Any, root: str = '') -> dict[str, Any]:
    """Returns the innermost spaces by their path, which starts with `root`."""
    leaves = pytree.named_leaves(space_tree(space))
    return {'/'.join(filter(None, (root, path))): leaf for path, leaf in leaves.items()}


def space_bounds(space: Any) -> tuple[Any, Any] | None:
    """Returns the least and the greatest values in a space of arrays, and `None` for any other."""
    if isinstance(space, gym.spaces.Box):
        return space.low, space.high
    if isinstance(space, gym.spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    return (0, 1) if isinstance(space, gym.spaces.MultiBinary) else None


def dtype_bounds(dtype: np.dtype) -> tuple[Any, Any]:
    """Returns the bounds of the widest Box of a dtype."""
    if dtype.kind in 'iu':
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == 'b' else (-np.inf, np.inf)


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
