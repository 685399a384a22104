"""robomimic's and robosuite's HDF5 files: a group of arrays for each episode, as in `data/demo_0`."""

import contextlib
import functools
import json
import pathlib
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays import hdf5_arrays
from episodic_trainer.formats.arrays.flat import Array
from episodic_trainer.formats.dataset import Dataset, chain
from episodic_trainer.formats.inputs import EVERYTHING, Inputs
from episodic_trainer.formats.inventory import brief
from episodic_trainer.formats.io import hdf5
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.folders import natural_key
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows import conventions, demonstrations
from episodic_trainer.formats.rows.columns import Columns, Layout, Path, given_roles, nest, used_names
from episodic_trainer.formats.rows.usage import ColumnUsage
from episodic_trainer.formats.splits import choose_split

TITLE = 'robomimic'
_NO_ROLES = dict.fromkeys(('end', 'start', 'length', 'episode', 'step', 'time', 'truncated'))
"""A group is one episode, in order, so arrays with such names are agent info."""


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is HDF5 with groups of actions in a group `data`."""
    if not hdf5.is_hdf5(path):
        return False
    with contextlib.suppress(Exception), hdf5.open_file(path) as file:
        data = hdf5_arrays.group(file, 'data')
        first = next(name for name in data if name.startswith('demo') or not hdf5_arrays.is_array(data, name))
        return 'actions' not in file and (
            first.startswith('demo') or 'actions' in hdf5_arrays.group(data, first)
        )
    return False


def open_files(
    paths: list[pathlib.Path],
    *,
    inputs: Inputs = EVERYTHING,
    split: str | None = None,
    columns: Columns | None = None,
) -> Dataset:
    """Opens files, which are read in turn.

    Args:
        paths: The files.
        inputs: The keys of the observation to read.
        split: The name of a filter key in `mask`, such as 'train'. By default every demonstration is read.
        columns: Maps roles to other arrays than the usual ones, as in `{'action': 'actions_abs'}`.
    """
    return chain([_open(path, inputs, split, columns) for path in paths])


def _open(path: pathlib.Path, inputs: Inputs, split: str | None, columns: Columns | None) -> Dataset:
    with blame(path), hdf5.open_file(path) as file:
        data = hdf5_arrays.group(file, 'data')
        names = sorted((name for name in data if not hdf5_arrays.is_array(data, name)), key=natural_key)
        splits = _masks(file, set(names))
        chosen = choose_split(names, splits, split, path)
        if not chosen:
            raise DataError(f'it has no demonstrations{f" in {split!r}" if split else ""}.')
        arrays = dict(hdf5_arrays.arrays_in(hdf5_arrays.group(data, next(iter(chosen)))))
        layout, usage = _layout(arrays, columns, inputs)
        known = set(arrays)
        metadata = {key: text for key, value in data.attrs.items() if (text := _as_json(value)) is not None}
    conventions.report_unread_rewards(usage.left_out, columns, path)

    def read() -> Iterator[Episode]:
        with blame(path), hdf5.open_file(path) as file:
            data = hdf5_arrays.group(file, 'data')
            for name, info in chosen.items():
                with blame(path, name):
                    episode = _episode(hdf5_arrays.group(data, name), layout, known)
                episode.info = {'name': name, **info}
                yield episode

    return Dataset(
        path,
        'robomimic (HDF5)',
        read,
        n_episodes=len(chosen),
        metadata=metadata,
        columns=usage.used,
        left_out_columns=usage.left_out,
        splits={name: len(members) for name, members in splits.items()},
    )


def _masks(file: Any, names: set[str]) -> dict[str, set[str]]:
    """Returns the names of the demonstrations under each filter key."""
    masks = {}
    for key, array in hdf5_arrays.arrays_in(hdf5_arrays.group(file, 'mask')) if 'mask' in file else ():
        listed = array.load(0, len(array), f"'mask/{key}'").tolist()
        masks[key] = {name.decode() if isinstance(name, bytes) else name for name in listed}
        if absent := masks[key] - names:
            warn(f"{file.filename}: 'mask/{key}' lists {brief(sorted(map(str, absent)))}, which it lacks.")
    return {key: members & names for key, members in masks.items()}


def _layout(arrays: dict[str, Array], columns: Columns | None, inputs: Inputs) -> tuple[Layout, ColumnUsage]:
    """Gives roles to the arrays of the first demonstration."""
    names = [name for name, array in arrays.items() if array.shape and array.dtype.kind in 'biuf']
    given = _NO_ROLES | {'next_observation': None} | _observation(names) | given_roles(columns)
    layout = demonstrations.resolve(names, given, is_table=False)
    skipped = demonstrations.skip_inputs(layout, inputs)
    skipped |= {f'next_{name}' for name in skipped}
    seen = {path[1:]: leaf for path, leaf in layout.items() if path[0] == 'observation'}
    is_stored = all(isinstance(leaf, str) and f'next_{leaf}' in names for leaf in seen.values())
    if is_stored and 'next_observation' not in given_roles(columns):
        layout |= {('next_observation', *keys): f'next_{name}' for keys, name in seen.items()}
    count = len(arrays[used_names(layout, 'action')[0]])
    reasons = {name: 'not numbers for each step' for name in arrays if name not in names}
    for path, name in list(layout.items()):
        if path[0] == 'agent_info' and isinstance(name, str):
            if name.partition('/')[0] == 'next_obs':
                reasons[name] = 'the next observation is read only if it has every key of the observation'
            elif name == 'states':  # Their size can change with the scene.
                reasons[name] = "the simulator's own"
            elif len(arrays[name]) != count:
                reasons[name] = 'not numbers for each step'
            if name in reasons or name.startswith('obs/'):
                del layout[path]
    usage = ColumnUsage()
    usage.update(layout, [name for name in arrays if name not in skipped], reasons)
    return layout, usage


def _observation(names: list[str]) -> dict[str, Any]:
    """Returns the arrays in `obs`. Only a raw recording, which has none, shows the simulator's states."""
    if seen := {tuple(name.split('/')[1:]): name for name in names if name.startswith('obs/')}:
        return {'observation': nest(seen)}
    return {'observation': {'states': 'states'}} if 'states' in names and 'obs' not in names else {}


def _episode(demo: Any, layout: Layout, known: Container[str]) -> Episode:
    def load(name: str) -> np.ndarray:
        *groups, last = name.split('/')
        array = hdf5_arrays.array(functools.reduce(hdf5_arrays.group, groups, demo), last)
        if array.dtype.kind not in 'biuf':
            raise DataError(f'{name!r} holds {array.dtype}, not numbers.')
        return array.load(0, len(array), repr(name))

    def stack(names: list[str]) -> np.ndarray:
        return np.concatenate([rows.reshape(len(rows), -1) for rows in map(load, names)], axis=1)

    if 'rewards' in demo and 'rewards' not in known:
        raise DataError(
            "it has 'rewards', but the first demonstration has none. Give them all the same arrays."
        )
    leaves: dict[Path, np.ndarray] = {
        path: load(leaf) if isinstance(leaf, str) else stack(leaf) for path, leaf in layout.items()
    }
    conventions.check_next_shapes(leaves, 'it')
    count = next(len(rows) for path, rows in leaves.items() if path[0] == 'action')
    rows = nest(leaves)
    for role in rows.keys() & {'reward', 'discount', 'terminated', 'solved'}:
        if rows[role].size != count:
            raise DataError(f'{layout[role,]!r} has the shape {rows[role].shape}, for {count} actions.')
        rows[role] = rows[role].reshape(count)
    # `dones` may be set on every step at which the task is achieved, and the recording goes on regardless.
    episode = Episode.from_arrays(
        rows['observation'],
        rows['action'],
        rows.get('reward', np.zeros(count, np.float32)),
        terminated='terminated' in rows and bool(rows['terminated'][-1:].any()),
        agent_info=rows.get('agent_info'),
        discount=rows.get('discount'),
        solved=bool(rows['solved'].any()) if 'solved' in rows else None,
    )
    if 'next_observation' in rows and not episode.has_final_observation:
        episode = episode.with_steps(next_observation=rows['next_observation'])
        episode.has_final_observation = True
    return episode


def _as_json(value: Any) -> Any:
    """Returns an attribute as JSON data. `env_args` and `env_info` are JSON text."""
    value = value.item() if isinstance(value, np.generic) else value
    value = value.decode(errors='replace') if isinstance(value, bytes) else value
    if isinstance(value, str) and value.startswith('{'):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value if isinstance(value, str | int | float) else None
