"""Gymnasium's spaces as pytrees, signatures and bounds. `None` stands for a space that is not known."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import TensorSignature, without_text
from episodic_trainer.support.imports import gym

_SCALARS = (int, float, np.generic)


@configurable
def space_signature(space: Any) -> PyTree:
    """Returns the pytree of `TensorSignature`s that holds one element of a Gymnasium space.

    `Dict` becomes a dict and `Tuple` a tuple. Dtypes are kept, except that float64 becomes float32.
    `Discrete` and `MultiDiscrete` set `n_values` and `start`, the latter to cover all its elements.
    `Text` leaves are left out.
    """
    return map_space(_leaf_signature, space)


def _leaf_signature(space: Any) -> TensorSignature:
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        start, n_values = discrete_range(space)
        return TensorSignature(space.shape, space.dtype, n_values, start)
    return TensorSignature(space.shape, np.float32 if space.dtype == np.float64 else space.dtype)


def discrete_range(space: Any) -> tuple[int, int]:
    """Returns the first value and the number of values that cover a `Discrete` or `MultiDiscrete` space."""
    sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    start = int(np.min(space.start))
    return start, int(np.max(space.start + sizes.astype(np.int64))) - start


def action_facts(space: Any) -> dict[str, Any]:
    """Returns the fields of an `Episode` that describe an action space."""
    if isinstance(space, gym.spaces.Discrete):
        return {'action_space_size': int(space.n), 'action_start': int(space.start) or None}
    starts = space_tree(space, lambda leaf: np.array(getattr(leaf, 'start', 0)))
    is_shifted = any(map(np.count_nonzero, pytree.leaves(starts)))
    return {'action_space_size': None, 'action_start': starts if is_shifted else None}


def with_action_start(episode: Episode, space: Any) -> Episode:
    """Returns an episode that says where its actions start, if in their space that is not at 0."""
    if space is None or isinstance(space, gym.spaces.Box):
        return episode
    facts = action_facts(space)
    return episode if facts['action_start'] is None else dataclasses.replace(episode, **facts)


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
    """Returns a pytree of `function` applied to each innermost space that holds arrays. Text is left out."""

    def convert(leaf: Any) -> Any:
        if space_bounds(leaf) is None:
            raise UsageError(
                f'{leaf!r:.80} is not a space of fixed-size arrays. Wrap the environment so that it uses '
                'only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple, or Text beside those.'
            )
        return function(leaf)

    # A string stands in for each Text, so that the same parts are left out as of an element.
    tree = space_tree(space, lambda leaf: repr(leaf) if isinstance(leaf, gym.spaces.Text) else leaf)
    return pytree.tree_map(convert, without_text(tree))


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


def element_copier(space: Any) -> Callable[[PyTree], PyTree]:
    """Returns a function that copies an element of `space` into new arrays, changing no value."""

    def leaf_copier(leaf: Any) -> Callable[[Any], Any]:
        return np.array if isinstance(leaf, gym.spaces.Text) else map_space(lambda _: np.array, leaf)

    copiers = space_tree(space, leaf_copier)
    return copiers if callable(copiers) else functools.partial(_apply, copiers)


def in_space_dtypes(rows: PyTree, space: Any, what: str) -> PyTree:
    """Returns stacked elements in the dtypes of their space. A leaf that would lose values keeps its own."""
    if pytree.is_container(rows):
        parts, children = subspaces(space) or {}, pytree.children(rows).items()
        cast = [in_space_dtypes(child, parts.get(key), f'{what}[{key!r}]') for key, child in children]
        return pytree.rebuild(rows, cast)
    dtype = getattr(space, 'dtype', None)
    if dtype is None or dtype == rows.dtype or dtype.kind == 'U':
        return rows
    if rows.dtype.kind not in 'biuf':
        raise UsageError(f'{what} must be numbers, as its space is {space!r:.80}, but it is {rows[0]!r:.80}.')
    with np.errstate(invalid='ignore', over='ignore'):
        narrow = rows.astype(space.dtype)
    is_changed = narrow != rows
    if space.dtype.kind == 'f':
        is_changed &= ~np.isnan(rows)
    if space.dtype == np.float32:  # Rounding is no loss while it tells whole numbers apart.
        is_changed &= np.abs(rows) > 2**24
    if not is_changed.any():
        return narrow
    warnings.warn(
        f'{what} has {rows.dtype} values that the {space.dtype} of its space cannot hold, so it is '
        f'recorded as {rows.dtype}. Correct the space; a wrapper that changes values must change it too.',
        stacklevel=1,
    )
    return rows


def spare_action(action: PyTree) -> PyTree:
    """Returns an action that the environment may change in place."""
    if type(action) is np.ndarray:
        return action.copy()
    return action if isinstance(action, _SCALARS) else copy.deepcopy(action)


def as_reward(reward: Any) -> float:
    """Returns a step's reward as a number, even from an array of one element."""
    if isinstance(reward, float | int):
        return float(reward)
    array = np.asarray(reward)
    if array.size != 1 or not hasattr(array.item(), '__float__'):
        raise UsageError(
            f"The environment's reward must be one number, but it is {reward!r:.80}. Combine several with "
            'gymnasium.wrappers.TransformReward.'
        )
    return float(array.item())


def _apply(functions: PyTree, element: PyTree) -> PyTree:
    if isinstance(functions, dict):
        return {key: _apply(child, element[key]) for key, child in functions.items()}
    if isinstance(functions, tuple):
        return tuple(_apply(*pair) for pair in zip(functions, element, strict=True))
    return functions(element)
