"""How a network sees each input: one-hot, normalised, or as it is."""

from collections.abc import Sequence
from typing import Any

from episodic_trainer.config.bindings import Config
from episodic_trainer.core import pytree
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.envs.spaces import discrete_range
from episodic_trainer.support.imports import gym

OneHot = tuple[int, int | None]
"""The `start` and the `n_values` of an input. Without `n_values` it is not one-hot."""


def with_encodings(
    config: Config, structure: Structure, one_hot: Sequence[OneHot], scaled: Sequence[bool]
) -> Config:
    """Returns `config` with these choices for the leaves of the input, where it leaves them open."""
    starts, sizes = zip(*one_hot, strict=True)
    if any(sizes):
        config = config.with_default('infer_signature.n_values', literal(structure.unflatten(sizes)))
    if any(starts):
        config = config.with_default('infer_signature.start', literal(structure.unflatten(starts)))
    return config.with_default('KerasNetwork.normalize_inputs', literal(structure.unflatten(scaled)))


def one_hot_range(space: Any) -> OneHot:
    """Returns that of an observed space, counted from 0 unless it goes below."""
    if space is None or not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return 0, None
    start, n_values = discrete_range(space)
    return min(start, 0), n_values + max(start, 0)


def literal(tree: PyTree) -> PyTree:
    """Returns a pytree in plain dicts and lists, as gin knows neither named tuples nor ordered dicts."""
    if isinstance(tree, dict):
        return {key: literal(child) for key, child in tree.items()}
    return [literal(child) for child in tree] if pytree.is_container(tree) else tree
