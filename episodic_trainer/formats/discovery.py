"""Finds the episode files that a path stands for, and the format of each."""

import glob
import importlib
import os
import pathlib
import re
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple, TypeAlias

from episodic_trainer.core.errors import DataError, UsageError, suggestion
from episodic_trainer.formats.io.blame import blame

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Format(NamedTuple):
    """A readable format.

    Attributes:
        title: Its name in messages.
        module: Its reader, which has `detect(path) -> bool` to look at the content of one file, and
            `open_files(paths, *, options...) -> Dataset` for all the files that it detected.
    """

    title: str
    module: str


FORMATS = {
    'minari': Format('Minari', 'minari.reader'),
    'rlds': Format('RLDS', 'rlds.reader'),
    'tf_agents': Format('TF-Agents TFRecords', 'tf_agents.reader'),
    'example_episodes': Format('one tf.Example per episode', 'tfrecord.example_episodes'),
    'rllib': Format('RLlib', 'rllib.reader'),
    'd3rlpy': Format('d3rlpy', 'arrays.d3rlpy'),
    'd4rl': Format('D4RL', 'arrays.d4rl'),
    'npz': Format('.npz', 'arrays.npz'),
    'tables': Format('tables (CSV, TSV, JSON Lines, Parquet)', 'tables.reader'),
}
"""From the most particular to the most general, which is the order in which they are tried."""

_KNOWN = f'The formats that can be read are: {", ".join(each.title for each in FORMATS.values())}.'
_DATA_NAME = re.compile(r'\.(h5|hdf5|npz|csv|tsv|jsonl|ndjson|parquet|arrow|tfrecords?)\b', re.IGNORECASE)
_PROSE_NAME = re.compile(r'^(readme|licen[cs]e|notice)\b|\.(md|rst|html|py|ipynb|gin|log)$', re.IGNORECASE)
_RESULTS = {'metrics.jsonl': 'config.gin', 'results.csv': 'sweep.json'}
"""Each table that this library writes, and the file beside it that shows it to be ours."""


def reader(format: str) -> ModuleType:
    """Returns the module that reads `format`."""
    return importlib.import_module(f'{__package__}.{FORMATS[format].module}')


def natural_key(path: object) -> list[str | int]:
    """Sorts 'episode_2' before 'episode_10'."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r'([0-9]{1,100})', str(path)))]


def detect(file: pathlib.Path) -> str | None:
    """Returns the format of one file, or `None` if it has none."""
    with blame(file):
        with file.open('rb') as stream:
            if not stream.read(1):
                return None
        return next((name for name in FORMATS if reader(name).detect(file)), None)


def find_files(paths: Paths, format: str | None = None) -> dict[str, list[pathlib.Path]]:
    """Returns the episode files at `paths` by format, each of them once. There is at least one."""
    entries = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(entries, Sequence) or not all(isinstance(e, str | os.PathLike) and e for e in entries):
        raise UsageError(f'Episodes are read from a path or a list of paths, but got {paths!r:.200}.')
    if not entries:
        raise UsageError('The list of paths to read episodes from is empty.')
    found: dict[str, dict[pathlib.Path, pathlib.Path]] = {}
    for entry in entries:
        with blame(entry):
            for file, name in _find(os.path.expanduser(entry), format).items():
                found.setdefault(name, {}).setdefault(file.resolve(), file)
    return {name: list(files.values()) for name, files in found.items()}


def walk(path: pathlib.Path, seen: set[pathlib.Path] | None = None) -> Iterator[pathlib.Path]:
    """Yields the files at or beneath `path` that are not hidden, in natural order."""
    seen = set() if seen is None else seen
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in seen:  # Links can form a loop.
        seen.add(path.resolve())
        metadata = path / 'metadata.json'
        if metadata.is_file() and metadata.stat().st_size and reader('minari').detect(metadata):
            yield metadata  # It speaks for its whole folder, which may hold a million files.
            return
        for child in sorted(path.iterdir(), key=natural_key):
            if not child.name.startswith('.') and child.name != '__MACOSX':
                yield from walk(child, seen)


def _find(entry: str, format: str | None) -> dict[pathlib.Path, str]:
    path = pathlib.Path(entry)
    if path.is_file():
        if not path.stat().st_size:
            raise DataError(f'{path} is empty. {_KNOWN}')
        if not (name := format or detect(path)):
            raise DataError(f'{path} is damaged, or is not an episode file. {_KNOWN}')
        return {path: name}
    files = [file for root in _roots(entry) for file in walk(root) if _may_be_data(file)]
    detected = {file: detect(file) for file in files}
    chosen = _choose(detected, format)
    if not chosen:
        listed = ', '.join(file.name for file in files[:5]) + (', ...' if len(files) > 5 else '')
        others = f' Its files ({listed}) are empty, damaged or of another kind.' if files else ''
        raise DataError(
            f'{entry} holds no {FORMATS[format].title if format else "episode"} files.{others} {_KNOWN}'
        )
    _report_left_out([file for file in files if file not in chosen], chosen)
    return chosen


def _may_be_data(file: pathlib.Path) -> bool:
    """Rules out prose, and the tables of our own runs and sweeps, which `--data .` would come upon."""
    marker = _RESULTS.get(file.name)
    return not _PROSE_NAME.search(file.name) and not (marker and file.with_name(marker).is_file())


def _roots(entry: str) -> list[pathlib.Path]:
    """Returns the files and folders that a folder's name, a glob or a Minari id stands for."""
    path = pathlib.Path(entry)
    if path.is_dir():
        return [path]
    if path.exists():
        raise DataError(f'{entry} is a pipe or a device, but episodes are read from files. Save it as one.')
    if matches := glob.glob(entry, recursive=True):
        return [pathlib.Path(match) for match in sorted(matches, key=natural_key)]
    store = pathlib.Path(os.environ.get('MINARI_DATASETS_PATH') or '~/.minari/datasets').expanduser()
    if (store / entry / 'data').is_dir():
        return [store / entry / 'data']
    if re.fullmatch(r'[\w-]+(/[\w-]+)*-v\d+', entry):
        raise DataError(
            f'{entry} is neither a path nor a Minari dataset in {store}. To fetch it, run: '
            f'minari download {entry}'
        )
    beside = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    problem = 'matches no file' if glob.has_magic(entry) else 'does not exist'
    raise DataError(f'{entry} {problem}.{suggestion(str(path), beside)} {_KNOWN}')


def _choose(detected: dict[pathlib.Path, str | None], format: str | None) -> dict[pathlib.Path, str]:
    """Picks the data among the files of a folder."""
    known = {file: name for file, name in detected.items() if name}
    if format:
        chosen = [file for file, name in known.items() if name == format]
        return dict.fromkeys(chosen or [file for file in detected if _DATA_NAME.search(file.name)], format)
    # Beside a dataset of a particular format, a table is a log or a summary of it.
    return {file: name for file, name in known.items() if name != 'tables'} or known


def _report_left_out(files: list[pathlib.Path], chosen: dict[pathlib.Path, str]) -> None:
    """Speaks up about files that are not read although their names say that they hold data."""
    last_shards = {_pattern(file): file for file in chosen}
    for file in files:
        if sibling := last_shards.get(_pattern(file)):
            title = FORMATS[chosen[sibling]].title
            problem = f'{file} is named like {sibling.name} but is not in its format, {title}.'
            if file.stat().st_size and natural_key(file) < natural_key(sibling):
                raise DataError(
                    f'{problem} It is probably damaged: restore it, or move it away to read the rest.'
                )
            warnings.warn(f'{problem} It is left out: its recording was probably killed.', stacklevel=2)
        elif _DATA_NAME.search(file.name):
            warnings.warn(
                f'{file} is left out: it is damaged, or of another kind than the episode files beside it.',
                stacklevel=2,
            )


def _pattern(file: pathlib.Path) -> str:
    """Returns a file's name without the numbers and hashes that tell shards apart."""
    return re.sub(r'[0-9a-f]{16,}|\d+', '#', file.name)
