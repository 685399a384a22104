"""The numbered Parquet and video files into which LeRobot v3.0 packs many episodes each."""

import contextlib
import fractions
import io
import json
import pathlib
from typing import Any

import numpy as np

from episodic_trainer.formats.lerobot.features import Features
from episodic_trainer.formats.lerobot.folder import TASKS, V3_PATHS
from episodic_trainer.support.imports import import_extra

CHUNK_SIZE = 1000
FILE_MEGABYTES = 100

_MAX_VIDEO_SECONDS = 500
"""LeRobot finds frames by float32 times within 0.1 ms, which is too fine for them after 1,000 s."""
_MAX_EPISODES = 2000
_IMAGES_A_GROUP = 100


def _import(module: str = 'pyarrow') -> Any:
    return import_extra(module, 'formats', 'Writing LeRobot datasets')


class ChunkFiles(contextlib.ExitStack):
    """The files with one number: a table of steps, a table of episodes, and a video for each camera."""

    def __init__(self, root: pathlib.Path, number: int, features: Features, fps: float) -> None:
        super().__init__()
        self._root, self._features, self._fps = root, features, fps
        self._place = {'chunk_index': number // CHUNK_SIZE, 'file_index': number % CHUNK_SIZE}
        self._files: list[pathlib.Path] = []
        self._steps: Any = None
        self._videos: dict[str, _Video] = {}
        self._episodes: list[dict[str, Any]] = []
        self.callback(self._write_episodes)

    @property
    def is_full(self) -> bool:
        size = max((file.stat().st_size for file in self._files if file.exists()), default=0)
        is_long = any(video.seconds > _MAX_VIDEO_SECONDS for video in self._videos.values())
        return size >= FILE_MEGABYTES << 20 or is_long or len(self._episodes) >= _MAX_EPISODES

    def add(self, columns: dict[str, np.ndarray], listed: dict[str, Any]) -> None:
        """Appends an episode. `listed` is its row in the table of episodes, apart from where it lies."""
        arrays, places = {}, {'data': self._place, 'meta/episodes': self._place}
        for name, rows in columns.items():
            kind = self._features[name]['dtype']
            if kind != 'video':
                arrays[name] = _images(rows) if kind == 'image' else _array(rows)
                continue
            if name not in self._videos:
                self._videos[name] = _Video(
                    self._file('video_path', video_key=name), rows.shape[1:], self._fps
                )
                self.callback(self._videos[name].close)
            places[f'videos/{name}'] = self._place | self._videos[name].add(rows)
        table = _import().table(arrays)
        if self._steps is None:
            writer = _import('pyarrow.parquet').ParquetWriter(self._file('data_path'), table.schema)
            self._steps = self.enter_context(writer)
        has_images = any(feature['dtype'] == 'image' for feature in self._features.values())
        self._steps.write_table(table, _IMAGES_A_GROUP if has_images else None)
        self._episodes.append(
            listed | {f'{at}/{k}': v for at, place in places.items() for k, v in place.items()}
        )

    def _write_episodes(self) -> None:
        if self._episodes:
            table = _import().Table.from_pylist(self._episodes)
            _import('pyarrow.parquet').write_table(table, self._file('episodes_path'))

    def _file(self, kind: str, **fields: str) -> pathlib.Path:
        self._files.append(file := self._root / V3_PATHS[kind].format(**self._place, **fields))
        file.parent.mkdir(parents=True, exist_ok=True)
        return file


def write_tasks(root: pathlib.Path, tasks: list[str]) -> None:
    """Writes the table that LeRobot reads with pandas, for which the texts must be the index."""
    table = _import().table({'task_index': range(len(tasks)), 'task': tasks})
    types = {'task_index': ('int64', 'int64'), 'task': ('unicode', 'object')}
    columns = [
        {'name': n, 'field_name': n, 'pandas_type': p, 'numpy_type': t, 'metadata': None}
        for n, (p, t) in types.items()
    ]
    pandas = json.dumps({'index_columns': ['task'], 'column_indexes': [], 'columns': columns})
    _import('pyarrow.parquet').write_table(table.replace_schema_metadata({'pandas': pandas}), root / TASKS)


def video_info(shape: tuple[int, ...], fps: float) -> dict[str, Any]:
    """Returns what `info.json` says of a video with frames of `shape`."""
    height, width, channels = shape
    pixels = 'yuv444p' if height % 2 or width % 2 else 'yuv420p'  # Halving the colours needs even sides.
    facts: dict[str, Any] = {'height': height, 'width': width, 'channels': channels, 'fps': fps}
    facts |= {'codec': 'h264', 'pix_fmt': pixels, 'is_depth_map': False}
    return {f'video.{key}': value for key, value in facts.items()} | {'has_audio': False}


class _Video:
    """An H.264 file. Every other frame is a key frame, since LeRobot seeks to each one that it reads."""

    def __init__(self, file: pathlib.Path, shape: tuple[int, ...], fps: float) -> None:
        self._rate, self._count = fractions.Fraction(fps).limit_denominator(1001), 0
        self._container = _import('av').open(str(file), 'w', format='mp4')
        self._stream = self._container.add_stream('libx264', self._rate, {'g': '2', 'crf': '18', 'bf': '0'})
        self._stream.height, self._stream.width = shape[:2]
        self._stream.pix_fmt = video_info(shape, fps)['video.pix_fmt']

    @property
    def seconds(self) -> float:
        return float(self._count / self._rate)

    def add(self, frames: np.ndarray) -> dict[str, Any]:
        """Appends an episode, and returns where it lies."""
        start, make = self.seconds, _import('av').VideoFrame.from_ndarray
        for pixels in frames:
            frame = make(np.ascontiguousarray(pixels), format='rgb24')
            frame.pts, self._count = self._count, self._count + 1
            self._container.mux(self._stream.encode(frame))
        return {'from_timestamp': start, 'to_timestamp': self.seconds}

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())


def _array(rows: np.ndarray) -> Any:
    """Returns `[T, ...]` as Hugging Face's datasets store it: plain values, vectors, or nested lists."""
    arrow = _import()
    array = arrow.array(rows.ravel())
    if rows.ndim == 2:
        return array if rows.shape[1] == 1 else arrow.FixedSizeListArray.from_arrays(array, rows.shape[1])
    for size in reversed(rows.shape[1:]):
        array = arrow.ListArray.from_arrays(np.arange(0, len(array) + 1, size), array)
    return array


def _images(frames: np.ndarray) -> Any:
    arrow, cells = _import(), []
    for index, frame in enumerate(frames):
        _import('PIL.Image').fromarray(frame).save(content := io.BytesIO(), 'PNG', compress_level=3)
        cells.append({'bytes': content.getvalue(), 'path': f'frame-{index:06d}.png'})
    return arrow.array(cells, arrow.struct({'bytes': arrow.binary(), 'path': arrow.string()}))
