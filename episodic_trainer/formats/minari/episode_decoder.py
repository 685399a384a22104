"""Turns what any of Minari's storages holds for an episode into an `Episode`."""

import math
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.spaces import subspaces, with_action_start
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.io import images, limits
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.minari import extension
from episodic_trainer.formats.rows.columns import nest
from episodic_trainer.support.imports import gym

DERIVED_ATTRIBUTES = frozenset(
    {'id', 'total_steps', 'rewards_sum', 'rewards_mean', 'rewards_std', 'rewards_max', 'rewards_min'}
)
"""What Minari notes of each episode that is no news, and so is left out of its `info`."""

_REQUIRED = ('observations', 'actions', 'rewards', 'terminations', 'truncations')


def check_complete(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns `stored`, which must have all the parts of an episode."""
    if missing := [name for name in _REQUIRED if name not in stored]:
        raise DataError(f'It has no {", ".join(missing)}.')
    return stored


def decode_episode(stored: dict[str, Any], dataset: Dataset) -> Episode:
    """Returns the episode in a complete dict of stored arrays, shaped like the spaces of `dataset`."""
    rewards, terminations, truncations = (_per_step(stored[name], name) for name in _REQUIRED[2:])
    length = len(rewards)
    if not length or not length == len(terminations) == len(truncations):
        raise DataError(
            f'It has {length} rewards, {len(terminations)} terminations and {len(truncations)} truncations, '
            'but needs one of each for every step.'
        )
    if terminations[:-1].any() or truncations[:-1].any():
        warn(f'{dataset.path} has end flags before the ends of episodes; they are ignored.')
    observations = _decode(stored['observations'], dataset.observation_space, 'observations', length, 1)
    actions = _decode(stored['actions'], dataset.action_space, 'actions', length, 0)
    agent_info, final_agent_info, info = _split_infos(stored.get('infos', {}), length)
    attributes = {tuple(path.split('/')): value for path, value in stored.get('attributes', {}).items()}
    fields: dict[str, Any] = {
        'action_space_size': _count_actions(dataset.action_space),
        'info': {**info, **nest(attributes)},
        'final_agent_info': final_agent_info or None,
    }
    if extension.NAME in stored:
        fields = extension.decode(stored[extension.NAME])
        if not fields.pop('has_final_observation'):
            observations = pytree.take(observations, slice(length))
    episode = Episode.from_arrays(
        observations,
        actions,
        rewards,
        terminated=bool(terminations[-1]),
        agent_info=agent_info,
        discount=stored.get('discounts'),
        **fields,
    )
    if episode.solved is None and dataset.reward_threshold is not None and episode.return_ is not None:
        episode.solved = episode.return_ >= dataset.reward_threshold
    return with_action_start(episode, dataset.action_space)


def _count_actions(space: Any) -> int | None:
    return int(space.n) if isinstance(space, gym.spaces.Discrete) and space.start == 0 else None


def _per_step(array: Any, name: str) -> np.ndarray:
    is_numbers = isinstance(array, np.ndarray) and array.dtype.kind in 'biuf'
    if not is_numbers or array.shape[1:] not in ((), (1,)):
        raise DataError(f'Its {name} are not one number for each step.')
    return array.reshape(-1)


def _decode(node: PyTree, space: Any, name: str, length: int, extra: int) -> PyTree:
    """Returns stored observations or actions as `length + extra` rows, nested and shaped like `space`."""
    if isinstance(node, dict):
        children = _children(node)
        parts = dict.fromkeys(children) if space is None else subspaces(space) or {}
        if list(parts)[:1] == [0]:  # Arrow names the items of a tuple '0', '1', ...
            children = {int(key) if str(key).isdecimal() else key: child for key, child in children.items()}
        if parts.keys() != children.keys():
            raise DataError(f'Its {name} have the parts {list(children)}, but their space has {list(parts)}.')
        decoded = {key: _decode(children[key], parts[key], f'{name}/{key}', length, extra) for key in parts}
        return _container(decoded)
    if declared := subspaces(space):
        raise DataError(f'Its {name} are one array, but their space has the parts {list(declared)}.')
    if node.shape[:1] != (length + extra,):
        raise DataError(
            f'It has {len(node) if node.ndim else 1} {name}, but its {length} steps need {length + extra}'
            + (': Minari stores the final observation too.' if extra else '.')
        )
    return _decode_leaf(node, getattr(space, 'shape', None), name)


def _decode_leaf(array: np.ndarray, shape: tuple[int, ...] | None, name: str) -> np.ndarray:
    if array.dtype.kind in 'biuf' and shape is not None and array.size == len(array) * math.prod(shape):
        return array.reshape(len(array), *shape)
    # Nothing marks JPEG frames. They are rows of bytes, all of one length if their sizes happen to agree.
    first = array[0]
    is_row = isinstance(first, np.ndarray) and first.dtype == np.uint8 and first.ndim == 1
    if (is_row or isinstance(first, bytes)) and bytes(first[:3]) == images.JPEG_MAGIC:
        return images.decode_images([bytes(frame) for frame in array], f'Its {name}', shape)
    array = _as_text(array)
    if array.dtype.kind not in ('biufU' if shape is None else 'biuf'):
        raise DataError(f'Its {name} are neither numbers of one shape, nor text, nor JPEG frames.')
    if shape is not None:
        raise DataError(f'Its {name} have the shape {array.shape[1:]}, but their space has {shape}.')
    return array


def _as_text(array: np.ndarray) -> np.ndarray:
    if array.dtype != object or not all(isinstance(item, str) for item in array.flat):
        return array
    limits.check_array(array.shape, 4 * max(map(len, array.flat), default=0), 'An array of text')
    return array.astype(str)


def _split_infos(infos: dict[str, Any], length: int) -> tuple[PyTree, PyTree, PyTree]:
    """Returns what Minari's infos say of each step, of the final observation, and of the whole episode."""
    steps: dict[Any, PyTree] = {}
    final: dict[Any, PyTree] = {}
    whole: dict[Any, PyTree] = {}
    for key, node in _children(infos).items():
        if isinstance(node, dict):
            for part, child in zip((steps, final, whole), _split_infos(node, length), strict=True):
                if child:
                    part[key] = child
        elif (array := _as_text(node)).shape[:1] in ((length,), (length + 1,)):
            steps[key] = array[:length]
            if len(array) > length:
                final[key] = array[length]
        else:
            whole[key] = array if array.ndim else array.item()
    return _container(steps), _container(final), _container(whole)


def _children(node: dict[str, PyTree]) -> dict[Any, PyTree]:
    """Undoes the naming of HDF5 members: a tuple's items are '_index_0', ..., and '/' is '%2F'."""
    if node.keys() == {f'_index_{index}' for index in range(len(node))}:
        return {index: node[f'_index_{index}'] for index in range(len(node))}
    return {key.replace('%2F', '/'): child for key, child in node.items()}


def _container(children: dict[Any, PyTree]) -> PyTree:
    return tuple(children.values()) if children and list(children) == list(range(len(children))) else children
