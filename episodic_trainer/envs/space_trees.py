"""Looking into Gymnasium's spaces. Where there is no space, as in many files, `None` stands for it."""

from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.support.imports import gym


def subspaces(space: Any) -> dict[Any, Any] | None:
    """Returns the parts of a Dict or Tuple space by key or index, and `None` for any other."""
    is_nested = hasattr(space, 'spaces') and isinstance(space, gym.spaces.Dict | gym.spaces.Tuple)
    return pytree.children(space.spaces) if is_nested else None


def space_tree(space: Any) -> PyTree:
    """Returns a space as dicts and tuples of its innermost spaces."""
    if (parts := subspaces(space)) is None:
        return space
    trees = {key: space_tree(part) for key, part in parts.items()}
    return trees if isinstance(space, gym.spaces.Dict) else tuple(trees.values())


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
