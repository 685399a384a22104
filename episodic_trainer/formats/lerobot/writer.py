"""Writes LeRobot v3.0 datasets."""

import collections
import json
import pathlib
import re
import shutil
from collections.abc import Iterable
from typing import Any

import numpy as np

from episodic_trainer.core import pictures, pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_range, wrong_value
from episodic_trainer.core.signatures import differences
from episodic_trainer.formats.dataset import ENV_FACTS, Dataset
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.lerobot import chunk_files, folder, stats
from episodic_trainer.formats.lerobot.features import COUNTERS, TASK, Features, is_camera
from episodic_trainer.formats.rows.blocks import breaks
from episodic_trainer.formats.splits import SPLIT

_Path = tuple[Any, ...]

_DEFAULT_FPS = 30
_NO_TASK = 'unspecified'
_MAX_AXES = 5
_TASK_PATH = ('observation', 'task')
_NAMES = {
    'reward': 'next.reward',
    'terminated': 'next.done',
    'solved': 'next.success',
    'discount': 'next.discount',
}


def write(
    episodes: Iterable[Episode],
    path: pathlib.Path,
    *,
    source: Dataset | None = None,
    fps: float | None = None,
    video: bool = False,
    task: str | None = None,
) -> int:
    """Writes at least one episode to the folder `path`, and returns their number.

    Args:
        episodes: All with the same leaves and shapes.
        path: A folder that is empty or absent.
        source: Where they come from.
        fps: The steps in a second; by default those of `source`, or else 30.
        video: Whether pictures become H.264 video, which is lossy, in place of PNG images.
        task: The instruction for every step. It becomes the observation's 'task'.
    """
    source = source or Dataset(path, '', lambda: iter(()))  # It states nothing.
    fps = check_range('fps', source.metadata.get('fps', _DEFAULT_FPS) if fps is None else fps, 0.01, 10_000)
    if not isinstance(video, bool):
        raise wrong_value('video', 'True or False', video)
    if not isinstance(task, str | None):
        raise wrong_value('task', 'text', task)
    recording = _Recording(path, source, int(fps) if fps.is_integer() else fps, video, task)
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        for episode in episodes:
            try:
                recording.add(episode)
            except UsageError as error:
                if isinstance(error.__cause__, ImportError):
                    raise
                raise UsageError(
                    f'Episode {recording.count} cannot be written to {path.name}. {error}'
                ) from error
    finally:
        recording.close()
        if is_new and not recording.count:
            shutil.rmtree(path)
    if recording.lost:
        warn(f"LeRobot's format has no place for {'; '.join(recording.lost)}. {path.name} lacks them.")
    return recording.count


class _Recording:
    """A dataset that is being written. The first episode settles its features."""

    def __init__(
        self, root: pathlib.Path, source: Dataset, fps: float, video: bool, task: str | None
    ) -> None:
        self._root, self._source, self._fps, self._video, self._task = root, source, fps, video, task
        self.count, self._n_steps, self._n_files = 0, 0, 0
        self.lost: dict[str, None] = {}
        self._files: chunk_files.ChunkFiles | None = None
        self._tasks: dict[str, int] = {}
        self._stats: dict[str, stats.Stats] = {}
        self._splits: dict[str, list[int]] = collections.defaultdict(list)

    def add(self, episode: Episode) -> None:
        leaves = _leaves(episode, self._task, self._source.has_rewards)
        if not self.count:
            self._settle(leaves, episode)
        self._note_losses(episode, leaves)
        if ('solved',) in self._first:
            leaves.setdefault(('solved',), np.zeros(len(episode), bool))
        leaves = {path: rows for path, rows in leaves.items() if path != ('solved',) or path in self._first}
        leaves = {path: _widened(rows, self._first.get(path)) for path, rows in leaves.items()}
        if changed := differences(_layout(self._first), _layout(leaves)):
            raise UsageError(f'It differs from the first, but a dataset has one set of features: {changed}.')
        texts = leaves[_TASK_PATH].tolist() if TASK in self._names.values() else [_NO_TASK] * len(episode)
        tasks = [self._tasks.setdefault(text, len(self._tasks)) for text in texts]
        columns = {name: leaves[path] for path, name in self._names.items()} | self._counters(tasks)
        columns = {name: rows.reshape(-1, *self._features[name]['shape']) for name, rows in columns.items()}
        described = {
            name: (stats.of_frames if is_camera(self._features[name]) else stats.of_values)(rows)
            for name, rows in columns.items()
            if rows.dtype.kind != 'U'
        }
        listed = {
            'episode_index': self.count,
            'tasks': list(dict.fromkeys(texts)),
            'length': len(episode),
            'dataset_from_index': self._n_steps,
            'dataset_to_index': self._n_steps + len(episode),
            **{f'stats/{name}/{k}': v.tolist() for name, each in described.items() for k, v in each.items()},
        }
        self._open_files().add(columns, listed)
        for name, each in described.items():
            self._stats[name] = stats.merged(self._stats[name], each) if self.count else each
        self._splits[episode.info.get(SPLIT, 'train')].append(self.count)
        self.count, self._n_steps = self.count + 1, self._n_steps + len(episode)

    def _settle(self, leaves: dict[_Path, np.ndarray], episode: Episode) -> None:
        self._first = {path: rows[:0].copy() for path, rows in leaves.items()}
        self._names = {path: _name(path, rows) for path, rows in leaves.items()}
        name, count = collections.Counter(self._names.values()).most_common(1)[0]
        if count > 1:
            raise UsageError(f'Two of its leaves would both be the feature {name}. Rename one.')
        columns = {name: leaves[path] for path, name in self._names.items()} | self._counters([0])
        self._features: Features = {name: self._feature(name, rows) for name, rows in columns.items()}
        size, start = episode.action_space_size, episode.action_start
        if size is None and start is not None:  # `write_episodes` has moved it to the space.
            size = getattr(self._source.action_space, 'n', None)
        self._discrete = {'n': int(size), 'start': int(start or 0)} if size else None

    def _counters(self, tasks: list[int]) -> dict[str, np.ndarray]:
        steps = np.arange(len(tasks))
        times, numbers = (steps / self._fps).astype(np.float32), np.full(len(tasks), self.count)
        return dict(
            zip(COUNTERS, (times, steps, numbers, self._n_steps + steps, np.array(tasks)), strict=True)
        )

    def _feature(self, name: str, rows: np.ndarray) -> dict[str, Any]:
        shape = rows.shape[1:] or (1,)
        if name.startswith('observation.') and _is_frames(rows):
            feature = {'dtype': 'image', 'shape': shape, 'names': ['height', 'width', 'channels']}
            as_video = {'dtype': 'video', 'info': chunk_files.video_info(shape, self._fps)}
            return feature | as_video if self._video else feature
        stated = self._source.metadata.get('names')
        names = stated.get(name) if isinstance(stated, dict) else None
        dtype = 'string' if rows.dtype.kind == 'U' else rows.dtype.name
        return {'dtype': dtype, 'shape': shape, 'names': names if (len(names or ()),) == shape else None}

    def _note_losses(self, episode: Episode, leaves: dict[_Path, np.ndarray]) -> None:
        steps = episode.transition_batch
        losses = {
            'final observations': episode.has_final_observation,
            'next observations that are not those of the following steps': breaks(
                steps.observation, steps.next_observation, exact=True
            ).any(),
            'final_agent_info': bool(episode.final_agent_info),
            "episodes' info": bool(episode.info.keys() - {SPLIT, 'episode_index'}),
            'returns that are not the sum of the rewards': not np.isclose(
                episode.return_ or 0, np.sum(steps.reward, dtype=np.float64), equal_nan=True
            ),
            'solved flags that only some episodes have': (('solved',) in leaves)
            != (('solved',) in self._first),
            'the starts of nested discrete actions': episode.action_start is not None and not self._discrete,
        }
        self.lost |= dict.fromkeys(loss for loss, happens in losses.items() if happens)

    def _open_files(self) -> chunk_files.ChunkFiles:
        if self._files is None or self._files.is_full:
            if self._files is not None:
                self._files.close()
            self._files = chunk_files.ChunkFiles(self._root, self._n_files, self._features, self._fps)
            self._n_files += 1
        return self._files

    def close(self) -> None:
        """Ends the files, and describes the whole episodes that they hold."""
        if self._files is not None:
            self._files.close()
        if not self.count:
            return
        chunk_files.write_tasks(self._root, list(self._tasks))
        totals = {name: {k: v.tolist() for k, v in each.items()} for name, each in self._stats.items()}
        contents = {'meta/stats.json': totals, folder.EXTENSION: self._extension(), folder.INFO: self._info()}
        for name, content in contents.items():
            (self._root / name).write_text(json.dumps(content, indent=4))

    def _info(self) -> dict[str, Any]:
        splits = {name: f'{numbers[0]}:{numbers[-1] + 1}' for name, numbers in self._splits.items()}
        if any(numbers[-1] - numbers[0] >= len(numbers) for numbers in self._splits.values()):
            splits = {'train': f'0:{self.count}'}
            self.lost['splits whose episodes do not follow each other'] = None
        has_videos = any(feature['dtype'] == 'video' for feature in self._features.values())
        return {
            'codebase_version': 'v3.0',
            'robot_type': self._source.metadata.get('robot_type'),
            'total_episodes': self.count,
            'total_frames': self._n_steps,
            'total_tasks': len(self._tasks),
            'chunks_size': chunk_files.CHUNK_SIZE,
            'data_files_size_in_mb': chunk_files.FILE_MEGABYTES,
            'video_files_size_in_mb': chunk_files.FILE_MEGABYTES,
            'fps': self._fps,
            'splits': splits,
            'data_path': folder.V3_PATHS['data_path'],
            'video_path': folder.V3_PATHS['video_path'] if has_videos else None,
            'features': self._features,
        }

    def _extension(self) -> dict[str, Any]:
        """Returns what brings the episodes back in their own nesting, with the facts of their source."""
        placed = {
            name: {'path': path, 'shape': self._first[path].shape[1:]} for path, name in self._names.items()
        }
        features = dict.fromkeys(self._features) | placed
        ours = {'version': folder.EXTENSION_VERSION, 'features': features, 'discrete': self._discrete}
        facts = {key: getattr(self._source, key) for key in ENV_FACTS}
        try:
            return ours | json.loads(json.dumps({'facts': facts, 'metadata': self._source.metadata}))
        except (TypeError, ValueError):
            self.lost['the facts of an environment whose arguments are not JSON'] = None
            return ours


def _leaves(episode: Episode, task: str | None, has_rewards: bool) -> dict[_Path, np.ndarray]:
    """Returns the arrays to write, each under its role and keys."""
    if not isinstance(episode, Episode):
        raise UsageError(f'It is a {type(episode).__name__}, not an Episode.')
    if not len(episode):
        raise UsageError('It has no steps.')
    steps, is_last = episode.transition_batch, np.arange(len(episode)) == len(episode) - 1
    observation = steps.observation
    if task is not None:
        parts = observation if isinstance(observation, dict) else {_lone_key(observation): observation}
        observation = parts | {'task': np.full(len(episode), task)}
    tree = {
        'observation': observation,
        'action': steps.action,
        'reward': steps.reward if has_rewards or np.any(steps.reward) else None,
        'terminated': is_last & episode.terminated,
        'solved': None if episode.solved is None else is_last & bool(episode.solved),
        'discount': steps.discount,
        'agent_info': steps.agent_info,
    }
    for role in ('observation', 'action'):
        if not pytree.leaves(tree[role]):
            raise UsageError(f'It has no {role}, which LeRobot requires.')
    structure = pytree.Structure(tree)
    pairs = zip(structure.keys, structure.flatten(tree), strict=True)
    return {path: _storable(np.asarray(leaf), path) for path, leaf in pairs if leaf is not None}


def _storable(rows: np.ndarray, path: _Path) -> np.ndarray:
    what = '/'.join(map(str, path))
    if rows.dtype.kind not in 'biufU':
        raise UsageError(f'{what} has the dtype {rows.dtype}, but only numbers and text can be saved.')
    if not rows.size or rows.ndim > 1 + (0 if rows.dtype.kind == 'U' else _MAX_AXES):
        raise UsageError(
            f'{what} has the shape {rows.shape[1:]} in each step, but LeRobot holds single texts, and arrays '
            f'that are not empty and have up to {_MAX_AXES} axes.'
        )
    return rows


def _is_frames(rows: Any) -> bool:
    is_rgb = isinstance(rows, np.ndarray) and rows.dtype == np.uint8 and rows.shape[3:] == (3,)
    return is_rgb and pictures.is_picture(rows.shape[1:], channels_first=False)


def _lone_key(observation: Any) -> str:
    return 'image' if _is_frames(observation) else 'state'


def _name(path: _Path, rows: np.ndarray) -> str:
    """Returns the name that LeRobot's policies expect for a leaf. It may become that of a folder."""
    role, *keys = path
    if role in _NAMES or (path == _TASK_PATH and rows.dtype.kind == 'U'):
        return _NAMES.get(role, TASK)
    key = re.sub(r'[^\w.-]', '_', '.'.join(map(str, keys)))
    if role != 'observation':
        return f'{role}.{key}' if keys else role
    key = key.removeprefix('observation.') if keys else _lone_key(rows)
    return f'observation.images.{key.removeprefix("images.")}' if _is_frames(rows) else f'observation.{key}'


def _widened(rows: np.ndarray, first: np.ndarray | None) -> np.ndarray:
    """Gives `rows` the dtype of the first episode's, if that loses nothing."""
    fits = first is not None and first.dtype.kind != 'U' and np.can_cast(rows.dtype, first.dtype)
    return rows.astype(first.dtype, copy=False) if fits and first is not None else rows


def _layout(leaves: dict[_Path, np.ndarray]) -> dict[str, str]:
    return {
        '/'.join(map(str, path)): 'text' if rows.dtype.kind == 'U' else f'{rows.dtype}{list(rows.shape[1:])}'
        for path, rows in leaves.items()
    }
