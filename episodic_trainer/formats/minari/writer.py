"""Writes Minari datasets in HDF5, without loss."""

import contextlib
import json
import pathlib
import re
import shutil
from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import differences
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.io import hdf5
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.minari import extension, hdf5_storage
from episodic_trainer.formats.minari.metadata import facts_to_write
from episodic_trainer.formats.minari.reader import MAIN_DATA, METADATA
from episodic_trainer.formats.minari.space_json import describe_space, infer_space
from episodic_trainer.formats.rows.blocks import breaks

_MINARI_VERSION = '0.5.0'
"""The oldest release with this layout. Minari refuses datasets from releases newer than itself."""

_COMPRESS_FROM_BYTES = 1 << 16
_REWARD_STATISTICS = ('sum', 'mean', 'std', 'max', 'min')


def write(
    episodes: Iterable[Episode], path: pathlib.Path, *, dataset_id: str, source: Dataset | None = None
) -> int:
    """Writes at least one episode under `path / 'data'`, and returns their number.

    Each episode reaches the disk before the next is asked for. The metadata is marked as finished last
    of all, so that a reader can tell a recording that was killed.
    """
    folder, is_new = path / 'data', not path.exists()
    folder.mkdir(parents=True)
    source = source or Dataset(path, '', lambda: iter(()))  # It states nothing.
    metadata: dict[str, Any] = {}
    count, n_steps, n_padded, is_finished = 0, 0, 0, False

    def save_metadata() -> None:
        totals = {
            'total_episodes': count,
            'total_steps': n_steps,
            'dataset_size': round((folder / MAIN_DATA).stat().st_size / 1e6, 1),
            extension.NAME: {'version': extension.VERSION, 'finished': is_finished},
        }
        aside = folder / f'.{METADATA}'
        aside.write_text(json.dumps({**totals, **metadata}))
        aside.replace(folder / METADATA)

    try:
        with hdf5.open_file(folder / MAIN_DATA, 'w-') as file:
            for episode in episodes:
                try:
                    members = _members(episode)
                    if not count:
                        layout = _layout(members)
                        metadata = _metadata(members, episode.action_space_size, dataset_id, source)
                        save_metadata()
                    elif changed := differences(layout, _layout(members)):
                        raise UsageError(
                            f'It differs from the first, but a dataset has one space: {changed}.'
                        )
                except UsageError as error:
                    raise UsageError(f'Episode {count} cannot be written to {path}. {error}') from error
                _add_episode(file, count, members, episode)
                count, n_steps = count + 1, n_steps + len(episode)
                n_padded += not episode.has_final_observation
        is_finished = True
    finally:
        if count:
            save_metadata()
        else:
            shutil.rmtree(path if is_new else folder)
    if n_padded:
        warn(
            f'{n_padded} episodes have no final observation, which Minari requires, so {path.name} repeats '
            'their last one. episodic_trainer leaves it out when reading; other tools will take it as real.'
        )
    return count


def _members(episode: Episode) -> dict[str, PyTree]:
    """Returns the contents of an episode's group."""
    if not isinstance(episode, Episode):
        raise UsageError(f'It is a {type(episode).__name__}, not an Episode.')
    if not len(episode):
        raise UsageError('It has no steps.')
    steps = episode.transition_batch
    is_last = np.arange(len(episode)) == len(episode) - 1
    observations = episode.observations()
    if not episode.has_final_observation:
        observations = pytree.tree_map(lambda rows: np.concatenate([rows, rows[-1:]]), observations)
    elif breaks(steps.observation, steps.next_observation, exact=True).any():
        raise UsageError('Its next observations are not the observations of the following steps.')
    members = {
        'observations': observations,
        'actions': steps.action,
        'rewards': steps.reward,
        'terminations': is_last & episode.terminated,
        'truncations': is_last & (not episode.terminated),
        'infos': _with_final_row(steps.agent_info or {}, episode.final_agent_info),
        'discounts': steps.discount,
        extension.NAME: extension.encode(episode),
    }
    for name in ('observations', 'actions'):
        if not pytree.leaves(members[name]):
            raise UsageError(f'It has no {name}, which Minari requires.')
    return {name: _storable(tree, name) for name, tree in members.items() if tree is not None}


def _with_final_row(rows: PyTree, final: PyTree) -> PyTree:
    """Minari's infos have a row for the final observation. It is zeros where the agent recorded nothing."""
    if pytree.is_container(rows):
        given = pytree.children(final) if pytree.is_container(final) else {}
        branches = pytree.children(rows).items()
        return pytree.rebuild(rows, (_with_final_row(child, given.get(key)) for key, child in branches))
    if rows is None:
        return None
    rows = np.asarray(rows)
    padded = np.concatenate([rows, np.zeros_like(rows[:1])])
    if final is not None and not pytree.is_container(final) and np.shape(final) == rows.shape[1:]:
        padded[-1] = final
    return padded


def _storable(tree: PyTree, what: str) -> PyTree:
    """Returns `tree` as dicts, tuples and arrays that HDF5 can hold. A named tuple becomes a dict."""
    if not pytree.is_container(tree):
        array = np.asarray(tree)
        if array.dtype.kind not in 'biufU':
            raise UsageError(f'{what} has the dtype {array.dtype}, but only numbers and text can be saved.')
        return array
    children = pytree.children(tree)
    if not isinstance(tree, dict) and not hasattr(tree, '_fields'):
        return tuple(_storable(child, f'{what}[{index}]') for index, child in children.items())
    for key in children:
        if not isinstance(key, str) or re.search(r'^\.?$|^_index_\d+$|%2F|\0', key):
            raise UsageError(f'{what} has the key {key!r}, which Minari cannot store. Use a plain name.')
    return {
        key.replace('/', '%2F'): _storable(child, f'{what}[{key!r}]')
        for key, child in children.items()
        if child is not None
    }


def _layout(members: dict[str, PyTree]) -> dict[str, str]:
    leaves = pytree.named_leaves({name: members[name] for name in ('observations', 'actions')})
    return {path: 'text' if rows.dtype.kind == 'U' else str(rows.shape[1:]) for path, rows in leaves.items()}


def _add_episode(file: h5py.File, number: int, members: dict[str, PyTree], episode: Episode) -> None:
    group = file.create_group(None)  # It gets its name once it is whole.
    _fill(group, members)
    rewards = members['rewards'].astype(np.float64)
    with np.errstate(all='ignore'):
        summary = {f'rewards_{name}': getattr(rewards, name)() for name in _REWARD_STATISTICS}
    group.attrs.update({'id': number, 'total_steps': len(rewards), **summary})
    seed = None if 'random_opening' in episode.info else episode.info.get('seed')  # It must give the start.
    if isinstance(seed, int | np.integer) and 0 <= seed < 2**64:
        group.attrs['seed'] = seed
    if isinstance(options := episode.info.get('options'), dict):  # Those of the reset.
        for path, value in pytree.named_leaves({'options': options}).items():
            if isinstance(value, int | float | str | np.generic | np.ndarray) and np.size(value) <= 1000:
                with contextlib.suppress(TypeError, ValueError):  # The extension holds it in any case.
                    group.attrs[path] = value
    hdf5_storage.append_episode(file, number, group)


def _fill(group: h5py.Group, tree: PyTree) -> None:
    for key, child in pytree.children(tree).items():
        name = key if isinstance(key, str) else f'_index_{key}'
        if pytree.is_container(child):
            _fill(group.create_group(name), child)
        elif child.dtype.kind == 'U':
            group.create_dataset(name, data=child.astype(object), dtype=h5py.string_dtype())
        elif child.dtype.itemsize == 1 and child.nbytes >= _COMPRESS_FROM_BYTES:
            group.create_dataset(name, data=child, compression='lzf')  # Frames shrink; floats do not.
        else:
            group.create_dataset(name, data=child)


def _metadata(members: PyTree, n_actions: int | None, dataset_id: str, source: Dataset) -> dict[str, Any]:
    observation_space = infer_space(members['observations'], source.observation_space)
    action_space = infer_space(members['actions'], source.action_space, n_actions)
    return {
        'dataset_id': dataset_id,
        'data_format': 'hdf5',
        'jpeg_encoding': False,
        'minari_version': _MINARI_VERSION,
        'observation_space': json.dumps(describe_space(observation_space)),
        'action_space': json.dumps(describe_space(action_space)),
        **facts_to_write(source),
    }
