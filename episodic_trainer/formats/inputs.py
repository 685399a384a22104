"""Keeps some keys of a dict observation: the option `inputs`."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, suggestion, wrong_value
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.spaces import space_tree, subspaces
from episodic_trainer.support.imports import gym

_SLICED = re.compile(r'(.+)\[ *(-?\d+ *|(?:-?\d+)? *: *(?:-?\d+)? *(?:: *(?:[1-9]\d*)? *)?)\]')
_MAX_LISTED = 40


class Inputs:
    """The keys that the user has chosen: paths such as 'arm/joints', subtrees, or slices such as 'state[:2]'.

    `open_dataset` applies them to every episode. A reader that can skip what is not wanted takes the
    option `inputs: Inputs`, and reads only the leaves that `choose` returns, whole.

    Attributes:
        keys: As given; none stands for the whole observation.
        left_out: The leaves, and the parts of leaves, that have been passed over so far.
    """

    def __init__(self, keys: str | Sequence[str] | None = None) -> None:
        listed = [keys] if isinstance(keys, str) else keys
        is_valid = isinstance(listed, list | tuple) and listed and all(isinstance(k, str) for k in listed)
        if keys is not None and not is_valid:
            raise wrong_value(
                'inputs', "a list of the observation's keys, such as ['img', 'state[:2]']", keys
            )
        self.keys = tuple(listed or ())
        self.left_out: list[str] = []

    def choose(self, paths: Iterable[str]) -> list[str]:
        """Given the paths of all the observation's leaves, as in 'arm/joints', returns those to read."""
        paths = list(paths)
        chosen = self._match(paths) if self.keys else set(paths)
        return [path for path in paths if path in chosen]

    def select(self, observation: PyTree, *, n_batch_axes: int = 1) -> PyTree:
        """Returns the chosen parts of observations that are stacked on `n_batch_axes`, as a dict."""
        if not self.keys:
            return observation

        def cut(path: str, leaf: Any, slices: list[str]) -> np.ndarray:
            return np.take(leaf, self._indices(path, np.shape(leaf)[n_batch_axes:], slices), axis=-1)

        return self._prune(observation, cut)

    def narrow(self, space: Any) -> Any:
        """Returns the Gymnasium space of what `select` makes of the elements of `space`."""
        if not self.keys or space is None:
            return space

        def cut(path: str, leaf: Any, slices: list[str]) -> Any:
            at = (..., self._indices(path, leaf.shape or (), slices))
            if isinstance(leaf, gym.spaces.MultiDiscrete):
                return gym.spaces.MultiDiscrete(leaf.nvec[at], leaf.dtype, start=leaf.start[at])
            if isinstance(leaf, gym.spaces.MultiBinary):
                return gym.spaces.MultiBinary(np.empty(leaf.shape)[at].shape)
            return gym.spaces.Box(leaf.low[at], leaf.high[at], dtype=leaf.dtype)

        def as_space(node: PyTree) -> Any:
            if isinstance(node, dict):
                return gym.spaces.Dict([(key, as_space(child)) for key, child in node.items()])
            return gym.spaces.Tuple(map(as_space, node)) if isinstance(node, tuple) else node

        return as_space(self._prune(space if subspaces(space) is None else space_tree(space), cut))

    def wrap(self, env: Any) -> Any:
        """Returns an environment that observes what is chosen, given one that observes as the data does."""
        if not self.keys or subspaces(env.observation_space) is None:  # A lone array stands for a lone key.
            return env
        select = functools.partial(self.select, n_batch_axes=0)
        return gym.wrappers.TransformObservation(env, select, self.narrow(env.observation_space))

    def _prune(self, tree: PyTree, cut: Any) -> PyTree:
        chosen = self._match(list(pytree.named_leaves(tree)) if isinstance(tree, Mapping) else [''])

        def visit(node: PyTree, path: str) -> PyTree:
            if not pytree.is_container(node):
                return cut(path, node, chosen[path]) if chosen.get(path) else node if path in chosen else None
            parts = pytree.children(node).items()
            visited = {key: visit(child, f'{path}/{key}' if path else str(key)) for key, child in parts}
            kept = {key: child for key, child in visited.items() if child is not None}
            return (kept if isinstance(node, Mapping) else tuple(kept.values())) or None

        return visit(tree, '')

    def _match(self, paths: list[str]) -> dict[str, list[str]]:
        """Returns the chosen leaves, each with its slices; with none, if it is wanted whole."""
        if paths == ['']:
            raise UsageError(
                f'inputs={list(self.keys)} chooses keys of a dict observation, but this observation is no '
                'dict. Leave inputs out. In a table or flat arrays, the option columns chooses what it holds.'
            )
        whole: set[str] = set()
        sliced: dict[str, list[str]] = {}
        for key in self.keys:
            if beneath := [path for path in paths if f'{path}/'.startswith(f'{key.rstrip("/")}/')]:
                whole.update(beneath)
            elif (match := _SLICED.fullmatch(key)) and match[1] in paths:
                sliced.setdefault(match[1], []).append(match[2])
            else:
                raise _unknown(key, paths)
        chosen: dict[str, list[str]] = sliced | {path: [] for path in whole}
        self._note(path for path in paths if path not in chosen)
        return chosen

    def _indices(self, path: str, shape: tuple[int, ...], slices: list[str]) -> np.ndarray:
        """Returns the positions on the last axis that any of `slices` covers, in their own order."""
        size = shape[-1] if shape else 0
        kept = np.zeros(size, bool)
        for text in slices:
            bounds = [int(part) if part.strip() else None for part in text.split(':')]
            if len(bounds) == 1:
                bounds.append((bounds[0] or 0) + 1 or None)
            if any(abs(bound or 0) > size for bound in bounds[:2]) or not kept[slice(*bounds)].size:
                raise UsageError(
                    f"inputs names '{path}[{text}]', but {path!r} has the shape {shape}. A slice must lie "
                    'within the last axis, and not be empty.'
                )
            kept[slice(*bounds)] = True
        gaps = np.flatnonzero(np.diff(~kept, prepend=False, append=False)).reshape(-1, 2)
        self._note(f'{path}[{start}:{stop}]' for start, stop in gaps)
        return np.flatnonzero(kept)

    def _note(self, names: Iterable[str]) -> None:
        self.left_out += [name for name in names if name not in self.left_out]


EVERYTHING = Inputs()
"""The default of a reader's option."""


def _unknown(key: str, paths: list[str]) -> UsageError:
    name, bracket, _ = key.partition('[')
    listed = ', '.join(paths[:_MAX_LISTED]) + (', ...' if len(paths) > _MAX_LISTED else '')
    if bracket and any(f'{path}/'.startswith(f'{name}/') for path in paths):
        hint = " Only one array can be sliced, on its last axis, as in 'state[:2]' or 'state[3:5]'."
    else:
        spelt = re.sub(r'^obs(ervations?)?/', '', name.replace('.', '/'))
        ends = [path for path in paths if f'/{path}'.endswith(f'/{spelt}')]
        hint = suggestion(ends[0] if ends else spelt, [*paths, *(path.rpartition('/')[0] for path in paths)])
    return UsageError(
        f'inputs names {key!r}, which the observation does not have.{hint} Its keys are {listed}.'
    )
