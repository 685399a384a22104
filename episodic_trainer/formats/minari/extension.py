"""What an `Episode` holds beyond Minari's fields. It is stored as JSON, where Minari does not look."""

import json
from typing import Any

import numpy as np

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.io import limits

NAME = 'episodic_trainer'
"""Its key in the dataset's metadata and in each episode."""

VERSION = 1

_FIELDS = ('return_', 'solved', 'action_space_size', 'info', 'has_final_observation', 'final_agent_info')


def encode(episode: Episode) -> np.ndarray:
    """Returns the episode's own fields as the bytes of a JSON object."""
    fields = {name: _to_json(getattr(episode, name), name, 0) for name in _FIELDS}
    return np.frombuffer(json.dumps(fields).encode(), np.uint8)


def decode(stored: np.ndarray) -> dict[str, Any]:
    """Returns the fields that `encode` stored."""
    fields = json.loads(stored.tobytes(), object_hook=_from_json)
    return {name: fields[name] for name in _FIELDS}


def _to_json(value: Any, what: str, depth: int) -> Any:
    """Tags the values that JSON would change: NumPy's, tuples, bytes, and dicts with other keys than text."""
    limits.check_nesting(depth, what)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in 'biufU':
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        dtype = 'U' if value.dtype.kind == 'U' else value.dtype.str
        return {'$array': [value.ravel().tolist(), dtype, shape]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {'$bytes': value.hex()}
    if isinstance(value, list | tuple):
        items = [_to_json(item, f'{what}[{index}]', depth + 1) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {'$tuple': items}
    if isinstance(value, dict):
        entries = {key: _to_json(item, f'{what}[{key!r}]', depth + 1) for key, item in value.items()}
        if all(isinstance(key, str) and not key.startswith('$') for key in value):
            return entries
        return {'$dict': [[_to_json(key, what, depth + 1), item] for key, item in entries.items()]}
    raise UsageError(
        f'{what} is a {type(value).__name__}, which cannot be saved. Use numbers, text, arrays, and dicts, '
        'lists or tuples of these.'
    )


def _from_json(fields: dict[str, Any]) -> Any:
    match fields:
        case {'$array': [values, dtype, shape]}:
            if np.dtype(dtype).kind not in 'biuf' and dtype != 'U':
                raise DataError(f'It holds an array of the dtype {dtype!r:.40}, not of numbers or text.')
            array = np.array(values, dtype)
            return array[0] if shape is None else array.reshape(shape)
        case {'$bytes': digits}:
            return bytes.fromhex(digits)
        case {'$tuple': items}:
            return tuple(items)
        case {'$dict': pairs}:
            return dict(pairs)
    return fields
