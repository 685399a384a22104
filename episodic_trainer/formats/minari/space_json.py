"""Gymnasium spaces as Minari writes them in JSON."""

import json
import string
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.spaces import dtype_bounds, subspaces
from episodic_trainer.formats.io import limits
from episodic_trainer.support.imports import gym

_MAX_TEXT_LENGTH = 1 << 16


def parse_space(stored: Any, depth: int = 0) -> Any:
    """Returns the space that a JSON string, or the object in it, describes."""
    limits.check_nesting(depth, 'A space')
    fields = json.loads(stored) if isinstance(stored, str) else stored
    match fields['type']:
        case 'Dict':
            parts = fields['subspaces'].items()
            return gym.spaces.Dict({key.replace('%2F', '/'): parse_space(v, depth + 1) for key, v in parts})
        case 'Tuple':
            return gym.spaces.Tuple([parse_space(each, depth + 1) for each in fields['subspaces']])
        case 'Box':
            dtype, shape = np.dtype(fields['dtype']), tuple(fields['shape'])
            limits.check_array(shape, dtype.itemsize, 'A space')
            low, high = (np.array(fields[bound], dtype) for bound in ('low', 'high'))
            return gym.spaces.Box(low, high, shape, dtype)
        case 'Discrete':
            return gym.spaces.Discrete(fields['n'], start=fields.get('start', 0))
        case 'MultiDiscrete':
            return gym.spaces.MultiDiscrete(fields['nvec'], fields['dtype'], start=fields.get('start'))
        case 'MultiBinary':
            return gym.spaces.MultiBinary(fields['n'])
        case 'Text':
            return gym.spaces.Text(**{key: fields[key] for key in ('max_length', 'min_length', 'charset')})
    raise DataError(f'It declares a space of the type {fields["type"]!r:.80}, which Minari does not store.')


def describe_space(space: Any) -> dict[str, Any]:
    """Returns the JSON object from which `parse_space` makes `space`."""
    spaces = gym.spaces
    if isinstance(space, spaces.Dict):
        return {'type': 'Dict', 'subspaces': {key: describe_space(each) for key, each in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {'type': 'Tuple', 'subspaces': [describe_space(each) for each in space]}
    if isinstance(space, spaces.Box):
        bounds = {'low': space.low.tolist(), 'high': space.high.tolist()}
        return {'type': 'Box', 'dtype': str(space.dtype), 'shape': list(space.shape), **bounds}
    if isinstance(space, spaces.Discrete):
        return {'type': 'Discrete', 'dtype': 'int64', 'start': int(space.start), 'n': int(space.n)}
    if isinstance(space, spaces.MultiDiscrete):
        values = {'nvec': space.nvec.tolist(), 'start': space.start.tolist()}
        return {'type': 'MultiDiscrete', 'dtype': str(space.dtype), **values}
    if isinstance(space, spaces.MultiBinary):
        return {'type': 'MultiBinary', 'n': space.n}
    if isinstance(space, spaces.Text):
        lengths = {'max_length': space.max_length, 'min_length': space.min_length}
        return {'type': 'Text', 'charset': space.characters, **lengths}
    raise UsageError(f'Minari cannot store the space {space}. Use Box, Discrete, Dict or Tuple spaces.')


def infer_space(rows: PyTree, known: Any = None, n_values: int | None = None) -> Any:
    """Returns a space for stacked rows: `known` wherever that fits them, and else the widest that does.

    Args:
        rows: Dicts and tuples of `[T, ...]` arrays.
        known: The space of their source, if any.
        n_values: The number of values, if the rows are discrete.
    """
    spaces = gym.spaces
    if pytree.is_container(rows):
        given = subspaces(known) or {}
        parts = {key: infer_space(child, given.get(key)) for key, child in pytree.children(rows).items()}
        return spaces.Dict(parts) if isinstance(rows, dict) else spaces.Tuple(parts.values())
    shape, dtype = rows.shape[1:], rows.dtype
    if dtype.kind == 'U':
        widest = spaces.Text(_MAX_TEXT_LENGTH, min_length=0, charset=string.printable)
        return known if isinstance(known, spaces.Text) else widest
    if isinstance(known, spaces.Space) and known.shape == shape:
        return known
    if n_values is not None and dtype.kind in 'iu' and not shape:
        return spaces.Discrete(n_values)
    return spaces.Box(*dtype_bounds(dtype), shape, dtype)
