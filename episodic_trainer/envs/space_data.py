"""Action spaces as data that JSON can hold."""

from typing import Any

import numpy as np

from episodic_trainer.envs.spaces import subspaces
from episodic_trainer.support.imports import gym


def space_to_data(space: Any) -> dict[str, Any]:
    """Describes a space of arrays, or a nest of them. An infinite bound becomes the largest number."""
    spaces = gym.spaces
    if (parts := subspaces(space)) is not None:
        name = 'Dict' if isinstance(space, spaces.Dict) else 'Tuple'
        return {'type': name, 'parts': [[key, space_to_data(part)] for key, part in parts.items()]}
    if isinstance(space, spaces.Discrete):
        return {'type': 'Discrete', 'n': int(space.n), 'start': int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {'type': 'MultiBinary', 'n': np.asarray(space.n).tolist()}
    if isinstance(space, spaces.MultiDiscrete):
        name, arrays = 'MultiDiscrete', {'nvec': space.nvec, 'start': space.start}
    else:
        name, arrays = 'Box', {'low': np.nan_to_num(space.low), 'high': np.nan_to_num(space.high)}
    return {'type': name, 'dtype': space.dtype.name} | {key: each.tolist() for key, each in arrays.items()}


def space_from_data(data: dict[str, Any]) -> Any:
    """Undoes `space_to_data`."""
    spaces, name = gym.spaces, data['type']
    if name in ('Dict', 'Tuple'):
        parts = {key: space_from_data(part) for key, part in data['parts']}
        return spaces.Dict(parts) if name == 'Dict' else spaces.Tuple(parts.values())
    if name == 'Discrete':
        return spaces.Discrete(data['n'], start=data['start'])
    if name == 'MultiBinary':
        return spaces.MultiBinary(data['n'])
    dtype = np.dtype(data['dtype'])
    if name == 'MultiDiscrete':
        return spaces.MultiDiscrete(data['nvec'], dtype.type, start=data['start'])
    bounds = np.array([data['low'], data['high']], dtype)
    if dtype.kind == 'f':
        bounds = np.where(np.abs(bounds) == np.finfo(dtype).max, np.copysign(np.inf, bounds), bounds)
    return spaces.Box(*(np.asarray(each, dtype) for each in bounds), dtype=dtype.type)


def nested_space(tree: Any) -> Any:
    """Returns the space of a pytree of spaces."""
    if isinstance(tree, dict):
        return gym.spaces.Dict({key: nested_space(child) for key, child in tree.items()})
    return gym.spaces.Tuple(map(nested_space, tree)) if isinstance(tree, list | tuple) else tree
