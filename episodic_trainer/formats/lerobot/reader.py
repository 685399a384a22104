"""Reads LeRobot datasets, an episode at a time."""

import dataclasses
import itertools
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, check_count
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.dataset import ENV_FACTS, Dataset, chain
from episodic_trainer.formats.inputs import EVERYTHING, Inputs
from episodic_trainer.formats.inventory import brief
from episodic_trainer.formats.io import arrow_arrays, limits
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.lerobot import cameras, features
from episodic_trainer.formats.lerobot.features import COUNTERS, SCALAR_ROLES, TASK, is_camera
from episodic_trainer.formats.lerobot.folder import INFO, Folder, root_of
from episodic_trainer.formats.rows.columns import Columns, Layout, nest, used_names
from episodic_trainer.formats.rows.usage import ColumnUsage
from episodic_trainer.formats.splits import choose_split
from episodic_trainer.support.imports import gym

TITLE = 'LeRobot'


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a file of a LeRobot dataset."""
    return root_of(path) is not None


def open_files(
    paths: list[pathlib.Path],
    *,
    inputs: Inputs = EVERYTHING,
    split: str | None = None,
    picture_side: int | None = None,
    columns: Columns | None = None,
) -> Dataset:
    """Opens the datasets to which the files belong, each of them whole and once.

    Args:
        paths: Any of their files.
        inputs: The keys of the observation to read. Other cameras are not decoded, and may be missing.
        split: One of the splits in `info.json`; by default, all episodes.
        picture_side: Shrinks each frame as it is decoded, by `core.pictures.shrink`.
        columns: The features for some roles, where their names do not tell.
    """
    side = None if picture_side is None else check_count('picture_side', picture_side)
    roots = {}
    for path in paths:
        if (root := root_of(path)) is None:
            raise DataError(f'{path} is no part of a LeRobot dataset, which has the file {INFO}.')
        roots[root.resolve()] = root
    folders, named = list(map(Folder.open, roots.values())), {path.resolve() for path in paths}
    for folder in folders:
        with blame(folder.root):
            tables = {file.resolve() for file in folder.files('data_path')}
        if tables & named and tables - named:
            warn(
                f'{folder.root} is read whole, although only {len(tables & named)} of its {len(tables)} '
                "Parquet files are named. To read just those, without cameras and tasks, set format='tables'."
            )
    return chain([_open(folder, inputs, split, side, columns) for folder in folders])


def _open(
    folder: Folder, inputs: Inputs, split: str | None, side: int | None, columns: Columns | None
) -> Dataset:
    with blame(folder.root):
        info, ours, tasks = folder.info, folder.extension(), folder.tasks()
        listed = folder.episodes() or {number: {} for number, _ in _pieces(folder, ())}
        layout, usage = _place(folder, ours, bool(tasks), inputs, columns)
        splits = folder.splits(list(listed))
        chosen = choose_split(listed, splits, split, folder.root)
        reader = _Reader(folder, layout, listed, chosen, tasks, ours, side)
        facts = {key: value for key, value in ours.get('facts', {}).items() if key in ENV_FACTS}
        facts['env_wrappers'] = tuple(facts.get('env_wrappers', ()))
        stated = {'fps': info['fps'], 'robot_type': info.get('robot_type')}
        return Dataset(
            path=folder.root,
            format=f'LeRobot {info["codebase_version"]}',
            read=reader.read,
            n_episodes=len(chosen),
            files=(folder.root / INFO,),
            action_space=ours.get('discrete') and gym.spaces.Discrete(**ours['discrete']),
            metadata=ours.get('metadata', {}) | stated | {'names': features.element_names(info['features'])},
            columns=usage.used,
            left_out_columns=usage.left_out,
            splits={name: len(numbers) for name, numbers in splits.items()},
            **facts,
        )


def _place(
    folder: Folder, ours: dict[str, Any], has_tasks: bool, inputs: Inputs, columns: Columns | None
) -> tuple[Layout, ColumnUsage]:
    """Returns where each feature that is read goes, and the account of them all."""
    declared = folder.info['features']
    reasons = features.unreadable(declared)
    readable = {name: feature for name, feature in declared.items() if name not in reasons}
    if ours:
        layout: Layout = {tuple(each['path']): name for name, each in ours['features'].items() if each}
    else:
        layout = features.by_convention(readable, has_tasks=has_tasks)
    layout = features.with_columns(layout, readable, columns)
    paths = {'/'.join(map(str, path[1:])): path for path in layout if path[0] == 'observation'}
    wanted = set(inputs.choose(paths))
    for key, path in paths.items():
        if key not in wanted:
            reasons |= dict.fromkeys(used_names({path: layout.pop(path)}), 'not among the inputs')
    if not inputs.keys:
        for name, reason in reasons.items():
            if name.startswith(('observation.', 'action')):
                warn(f'{folder.root}: {name} is left out, as it is {reason}.')
    usual = {
        name: 'a picture of the next step' for name in readable if is_camera(readable[name]) and not columns
    }
    usual |= dict.fromkeys(COUNTERS, 'a time or a number for keeping order')
    if not has_tasks:
        usual[TASK] = 'meta/ lists no tasks'
    usage = ColumnUsage()
    usage.update(layout, declared, usual | reasons)
    return layout, usage


@dataclasses.dataclass
class _Reader:
    """Turns the rows of one dataset into episodes.

    Attributes:
        folder: The dataset.
        layout: Where the features go.
        listed: What `meta/` says of each episode, or else nothing for each that `data/` has.
        chosen: The episodes to read, with the entries for their `info`.
        tasks: The text of each task.
        ours: What our writer added.
        side: The option `picture_side`.
    """

    folder: Folder
    layout: Layout
    listed: dict[int, dict[str, Any]]
    chosen: dict[int, dict[str, Any]]
    tasks: dict[int, str]
    ours: dict[str, Any]
    side: int | None

    def read(self) -> Iterator[Episode]:
        root, found = self.folder.root, set()
        runs = _pieces(self.folder, [*used_names(self.layout), 'frame_index', 'timestamp'])
        for number, pieces in itertools.groupby(runs, key=lambda piece: piece[0]):
            with blame(root, f'episode {number}'):
                if number in found:
                    raise DataError('its rows are in two places under data/. Remove the file that is stale.')
                found.add(number)
                if number in self.chosen:
                    yield self._episode(number, _joined(piece[1] for piece in pieces))
        if missing := sorted(self.chosen.keys() - found):
            warn(f'{root} was not recorded or copied to the end: data/ lacks episodes {brief(missing)}.')
        if unlisted := sorted(found - self.listed.keys()):
            warn(f'{root}: episodes {brief(unlisted)} are left out, as meta/ does not list them.')

    def _episode(self, number: int, rows: dict[str, Any]) -> Episode:
        length = len(rows['episode_index'])
        if (stated := self.listed[number].get('length', length)) != length:
            raise DataError(f'it has {length:,} rows, but meta/ gives its length as {stated!r:.20}.')
        if 'frame_index' in rows and (np.diff(np.ravel(rows['frame_index'])) != 1).any():
            raise DataError('its frame_index does not rise by 1 from row to row.')
        leaves = {}
        for path, names in self.layout.items():
            is_seen = path[0] == 'observation'
            if isinstance(names, str):
                leaves[path] = self._feature(names, number, rows, is_seen)
            else:
                parts = [self._feature(name, number, rows, is_seen) for name in names]
                leaves[path] = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
            if path[0] in SCALAR_ROLES:
                if leaves[path].size != length or leaves[path].dtype.kind not in 'biuf':
                    raise DataError(
                        f'{names} does not hold one number a step, so it cannot be the {path[0]}. Name '
                        f'another with columns={{{path[0]!r}: ...}}, or None.'
                    )
                leaves[path] = leaves[path].reshape(length)
        tree = {role: _with_tuples(node) for role, node in nest(leaves).items()}
        is_done, is_cut = (role in tree and bool(tree[role][-1]) for role in ('terminated', 'truncated'))
        # With a last row of zeros, the observations and the next ones are views of the same arrays.
        episode = Episode.from_arrays(
            tree['observation'],
            tree['action'],
            tree.get('reward', np.zeros(length, np.float32)),
            terminated=is_done and not is_cut,
            agent_info=tree.get('agent_info'),
            discount=tree.get('discount'),
            solved=bool(tree['solved'].any()) if 'solved' in tree else None,
            info={'episode_index': number, **self.chosen[number]},
        )
        episode.has_final_observation = False
        if discrete := self.ours.get('discrete'):
            episode.action_space_size, episode.action_start = discrete['n'], discrete['start'] or None
        return episode

    def _feature(self, name: str, number: int, rows: dict[str, Any], is_padded: bool) -> np.ndarray:
        """Returns a row for each step, and if `is_padded` one more of zeros."""
        feature, length = self.folder.info['features'][name], len(rows['episode_index'])
        if not is_camera(feature):
            values = self._values(name, feature, rows)
            return np.concatenate([values, np.zeros_like(values[:1])]) if is_padded else values
        try:
            steps = np.ravel(rows.get('frame_index', np.arange(length)))
            if feature['dtype'] == 'video':
                times = np.ravel(rows.get('timestamp', steps / self.folder.info['fps']))
                frames = cameras.video_frames(self.folder, name, number, self.listed[number], times)
            else:
                frames = cameras.image_frames(self.folder, name, number, rows.get(name, {}), steps)
            return cameras.stack_frames(frames, length, self.side)[: length + is_padded]
        except DataError as error:
            raise DataError(f'{self.folder.root}, episode {number}, camera {name}: {error}') from error

    def _values(self, name: str, feature: dict[str, Any], rows: dict[str, Any]) -> np.ndarray:
        if name not in rows:
            raise DataError(f'{INFO} declares the feature {name}, but the rows have no such column.')
        values = rows[name]
        if name == TASK:
            numbers, positions = np.unique(np.ravel(values), return_inverse=True)
            if unknown := [each for each in numbers.tolist() if each not in self.tasks]:
                raise DataError(f'its {TASK} is {unknown[0]}, but meta/ lists no such task.')
            return _texts([self.tasks[each] for each in numbers.tolist()], len(values), name)[positions]
        is_objects = not isinstance(values, np.ndarray) or values.dtype == object
        if is_objects and not all(isinstance(value, str) for value in np.ravel(values)):
            raise DataError(f'{name} has gaps, or rows of several lengths.')
        if is_objects:
            values = _texts(values.ravel().tolist(), values.size, name).reshape(values.shape)
        if written := self.ours.get('features', {}).get(name):
            return values.reshape(len(values), *written['shape'])
        # LeRobot gives every single value the shape [1]. Of those, only quantities are vectors here.
        if values.size == len(values) and feature['shape'] == [1]:
            return values.reshape((-1, 1) if values.dtype.kind == 'f' else -1)
        return values


def _pieces(folder: Folder, columns: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Yields each run of rows that has one episode's number, as an Arrow batch of `columns`."""
    wanted = {*columns, 'episode_index'}
    for file in folder.files('data_path'):
        with blame(file), arrow_arrays.open_parquet(file) as parquet:
            names = [name for name in parquet.schema_arrow.names if name in wanted]
            if 'episode_index' not in names:
                raise DataError('it has no column episode_index.')
            for batch in arrow_arrays.parquet_batches(parquet, names):
                numbers = np.ravel(arrow_arrays.to_columns(batch.select(['episode_index']))['episode_index'])
                starts = [0, *np.flatnonzero(np.diff(numbers)) + 1, len(numbers)]
                for start, stop in itertools.pairwise(starts):
                    yield int(numbers[start]), batch.slice(start, stop - start)


def _texts(texts: list[str], n_rows: int, name: str) -> np.ndarray:
    limits.check_array((n_rows, max(map(len, texts))), 4, name)
    return np.array(texts, str)


def _joined(batches: Iterator[Any]) -> dict[str, Any]:
    """Returns the columns of an episode's batches."""
    pieces, size = [], 0
    for batch in batches:
        limits.check_decompressed_size(size := size + batch.nbytes, 'The episode')
        pieces.append(arrow_arrays.to_columns(batch))
    return pieces[0] if len(pieces) == 1 else pytree.concatenate(pieces)


def _with_tuples(node: PyTree) -> PyTree:
    """Turns the dicts whose keys are numbers, which only our writer's paths give, into tuples."""
    if not isinstance(node, dict):
        return node
    children = {key: _with_tuples(child) for key, child in node.items()}
    return tuple(children.values()) if isinstance(next(iter(node)), int) else children
