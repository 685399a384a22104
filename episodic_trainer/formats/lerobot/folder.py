"""Where a LeRobot dataset keeps its files, and what those in `meta/` say."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import arrow_arrays
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.folders import natural_key
from episodic_trainer.formats.io.json_files import parse_values, read_head, read_json, read_text
from episodic_trainer.support.versions import VersionError, check_version

INFO = 'meta/info.json'
TASKS = 'meta/tasks.parquet'
EXTENSION = 'meta/episodic_trainer.json'
"""What our writer knows beyond LeRobot's fields. LeRobot does not look there."""
EXTENSION_VERSION = 1

_NUMBERED = 'chunk-{chunk_index:03d}/file-{file_index:03d}'
V3_PATHS = {
    'data_path': f'data/{_NUMBERED}.parquet',
    'video_path': f'videos/{{video_key}}/{_NUMBERED}.mp4',
    'image_path': 'images/{image_key}/episode-{episode_index:06d}/frame-{frame_index:06d}.png',
    'episodes_path': f'meta/episodes/{_NUMBERED}.parquet',
}
_V2_PATHS = {
    'data_path': 'data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet',
    'video_path': 'videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4',
    'image_path': 'images/{image_key}/episode_{episode_index:06d}/frame_{frame_index:06d}.png',
}
_PATHS = {'v2.0': _V2_PATHS, 'v2.1': _V2_PATHS, 'v3.0': V3_PATHS}
_SUBFOLDERS = ('meta', 'data', 'videos', 'images')
_FIELD = re.compile(r'\{(\w+)(?::(0?\d?d))?\}')


def stand_in(folder: pathlib.Path) -> pathlib.Path | None:
    """Returns the file that speaks for `folder`, if that is a dataset. Beside data it may be damaged."""
    file = folder / INFO
    if file.is_file() and (
        (folder / 'data/chunk-000').is_dir() or '"codebase_version"' in read_head(file, 1 << 20)
    ):
        return file
    return None


def root_of(file: pathlib.Path) -> pathlib.Path | None:
    """Returns the folder of the dataset to which a file belongs, if there is one."""
    for folder in (*file.parents[:4], *pathlib.Path(os.path.abspath(file)).parents[:4]):
        if folder.name in _SUBFOLDERS and stand_in(folder.parent):
            return folder.parent
    return None


def is_sidecar(file: pathlib.Path) -> bool:
    """Says whether a file belongs to a dataset, but is none of its tables of steps."""
    return file.absolute().parent.parent.name != 'data' and root_of(file) is not None


@dataclasses.dataclass
class Folder:
    """One dataset on disk.

    Attributes:
        root: Its folder.
        info: The content of its `info.json`.
    """

    root: pathlib.Path
    info: dict[str, Any]

    @classmethod
    def open(cls, root: pathlib.Path) -> 'Folder':
        with blame(root / INFO):
            info = read_json(root / INFO)
            if (version := info.get('codebase_version')) not in list(_PATHS):
                raise VersionError(
                    f'{root} is in LeRobot format {version!r:.20}, but {", ".join(_PATHS)} can be read. '
                    "Convert it with LeRobot's scripts, or upgrade episodic_trainer."
                )
            features, fps = info.get('features'), info.get('fps')
            if not isinstance(features, dict) or not all(map(_is_feature, features.values())):
                raise DataError("'features' must give a dtype and a shape for each feature.")
            if not isinstance(fps, int | float) or not 0 < fps < float('inf'):
                raise DataError(f"'fps' must be a positive number, but it is {fps!r:.40}.")
        return cls(root, info)

    @property
    def is_v3(self) -> bool:
        return self.info['codebase_version'] == 'v3.0'

    def inside(self, name: str) -> pathlib.Path:
        """Returns a path that the dataset names. Links are followed, as Hugging Face's cache needs."""
        if pathlib.PureWindowsPath(name).anchor or '..' in pathlib.PureWindowsPath(name).parts:
            raise DataError(f'it names the path {name!r:.200}, which leads outside the dataset.')
        return self.root / name

    def file(self, kind: str, **fields: int | str) -> pathlib.Path:
        """Fills in the template for a `kind` of path. `str.format` would let it read attributes."""

        def fill(field: re.Match[str]) -> str:
            if field[1] not in fields:
                raise DataError(f'the {kind} in {INFO} has the unknown field {field[0]!r:.60}.')
            return format(fields[field[1]], field[2] or '')

        return self.inside(_FIELD.sub(fill, self._template(kind)))

    def files(self, kind: str) -> list[pathlib.Path]:
        """Returns, in order, the files that fit a template whose fields are numbers."""
        self.inside(template := self._template(kind))
        pieces = _FIELD.split(pathlib.PurePosixPath(template).as_posix())[::3]
        pattern = re.compile('[0-9]+'.join(map(re.escape, pieces)))
        found = self.root.glob(re.sub(r'\*+', '*', '*'.join(pieces)))
        fitting = [file for file in found if pattern.fullmatch(file.relative_to(self.root).as_posix())]
        return sorted(fitting, key=natural_key)

    def _template(self, kind: str) -> str:
        return self.info.get(kind) or _PATHS[self.info['codebase_version']][kind]

    def episodes(self) -> dict[int, dict[str, Any]]:
        """Returns what is listed of each episode, by its number: its length, and its places in videos."""
        files = self.files('episodes_path') if self.is_v3 else [self.root / 'meta/episodes.jsonl']
        listed: dict[int, dict[str, Any]] = {}
        for file in filter(pathlib.Path.is_file, files):
            with blame(file):
                listed |= {int(row['episode_index']): row for row in _rows(file)}
        return listed

    def tasks(self) -> dict[int, str]:
        """Returns the text of each task by its number."""
        file = self.root / (TASKS if self.is_v3 else 'meta/tasks.jsonl')
        with blame(file):
            rows = _rows(file) if file.is_file() else ()
            # pandas gives that name to an index without one.
            tasks: dict[int, Any] = {
                int(row['task_index']): row.get('task', row.get('__index_level_0__')) for row in rows
            }
            if bad := [number for number, text in tasks.items() if not isinstance(text, str)]:
                raise DataError(f'task {bad[0]} has no text.')
        return tasks

    def splits(self, numbers: list[int]) -> dict[str, list[int]]:
        """Returns those of the episodes' `numbers` that are in each split."""
        splits = {}
        for name, text in (self.info.get('splits') or {}).items():
            if not (bounds := re.fullmatch(r'\s*(\d*)\s*:\s*(\d*)\s*', str(text))):
                raise DataError(f"the split {name!r} in {INFO} is {text!r:.40}, not a range such as '0:50'.")
            start, stop = int(bounds[1] or 0), float(bounds[2] or 'inf')
            splits[name] = [number for number in numbers if start <= number < stop]
        return splits

    def extension(self) -> dict[str, Any]:
        """Returns what our writer added, unless the features have been changed since."""
        if not (file := self.root / EXTENSION).is_file():
            return {}
        with blame(file):
            ours = read_json(file)
            check_version(file, ours.get('version'), EXTENSION_VERSION)
            return ours if set(ours['features']) == set(self.info['features']) else {}


def _is_feature(feature: Any) -> bool:
    is_dict = isinstance(feature, dict)
    return is_dict and isinstance(feature.get('dtype'), str) and isinstance(feature.get('shape'), list)


def _rows(file: pathlib.Path) -> Iterator[dict[str, Any]]:
    if file.suffix == '.jsonl':
        yield from parse_values(read_text(file))
        return
    with arrow_arrays.open_parquet(file) as parquet:
        names = [name for name in parquet.schema_arrow.names if not name.startswith('stats/')]
        for batch in arrow_arrays.parquet_batches(parquet, names):
            yield from batch.to_pylist()
