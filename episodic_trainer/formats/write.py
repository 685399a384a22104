"""Writes episodes in any writable format, without ever putting existing data at risk."""

import dataclasses
import functools
import itertools
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.choices import WRITERS
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_choice
from episodic_trainer.formats import discovery
from episodic_trainer.formats.dataset import Dataset, describe_env
from episodic_trainer.formats.lerobot import folder as lerobot_folder
from episodic_trainer.formats.minari.metadata import dataset_id
from episodic_trainer.formats.options import check_options, option_names
from episodic_trainer.formats.tfrecord import record_files
from episodic_trainer.support.imports import gym

_READ_ONLY_SUFFIXES = ('.csv', '.tsv', '.json', '.jsonl', '.parquet', '.arrow', '.npz', '.h5', '.hdf5', '.gz')
_MINARI_FILE = re.compile(r'(data/)?(main_data\.hdf5|\.?metadata\.json|\d+/(metadata\.json|part-\d+\.\w+))')
_LEROBOT_FILE = re.compile(
    r'meta/((info|stats|episodic_trainer)\.json|tasks\.parquet)'
    r'|(data|meta/episodes|videos/[^/]+)/chunk-\d+/file-\d+\.(parquet|mp4)'
)


class Writer(Protocol):
    """The function that writes a format. Any further keyword-only parameters are the format's options."""

    def __call__(self, episodes: Iterable[Episode], path: pathlib.Path, /, *, source: Dataset | None) -> int:
        """Writes one or more episodes to a free path as they arrive, and returns their number."""


@configurable
def write_episodes(
    episodes: Iterable[Episode],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    overwrite: bool = False,
    source: Any = None,
    **options: Any,
) -> int:
    """Saves episodes as they arrive, and returns their number.

    If recording to a new path is interrupted, the whole episodes so far stay there. A dataset that
    replaces another, or is converted from the files of `source`, appears only once it is complete.

    Args:
        episodes: One or more episodes: any iterable, such as a list, a generator or a `Dataset`.
        path: The folder to write for Minari and LeRobot, or the file for TF-Agents.
        format: 'minari', 'lerobot', 'tf_agents' or 'tf_agents_transitions'. The default is 'tf_agents' for a
            path that ends in '.tfrecord', and 'minari' for any other.
        overwrite: Whether to replace a dataset that is already there.
        source: A `Dataset` or a Gymnasium environment, whose spaces and other facts are recorded. It defaults
            to `episodes` if that is a `Dataset`.
        **options: The options of the format's writer, such as `episodes_per_shard` for TF-Agents, or `fps`,
            `video` and `task` for LeRobot.
    """
    path = pathlib.Path(os.path.abspath(os.path.expanduser(path)))
    if source is None and isinstance(episodes, Dataset):
        source = episodes
    elif not isinstance(source, Dataset | None):
        source = describe_env(source)
    if format is None:
        if path.suffix.lower() in _READ_ONLY_SUFFIXES:
            raise UsageError(
                f'{path.suffix} files can be read, but not written. End the path in .tfrecord for TF-Agents '
                'records, or give it no suffix for a Minari folder.'
            )
        format = 'tf_agents' if path.suffix.lower() in record_files.SUFFIXES else 'minari'
    write = functools.partial(_writer(format, path), source=source)
    check_options(f"The '{format}' format", options, option_names(write))
    write = functools.partial(write, **options)
    try:
        existing = _find_existing(path)
        inputs = source.files if source else ()
        for each in existing:
            _check_apart(each, inputs)
            _check_replaceable(each, overwrite)
        remaining = iter(episodes)
        if (first := next(remaining, None)) is None:
            raise UsageError(f'There are no episodes to write to {path}.')
        episodes = itertools.chain([first], remaining)
        if getattr(first, 'action_start', None) is not None:
            write = functools.partial(write, source=_with_action_space(source, first, path))
            # The space says where actions start. In a file, a number of actions means that they count from 0.
            episodes = (dataclasses.replace(episode, action_space_size=None) for episode in episodes)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not inputs and all(map(_is_empty_folder, existing)):
            return write(episodes, path)
        return _replace(existing, path, functools.partial(write, episodes))
    except OSError as error:
        raise UsageError(f'{path} cannot be written ({error}). Choose another place.') from error


def _with_action_space(source: Dataset | None, episode: Episode, path: pathlib.Path) -> Dataset:
    source = source or Dataset(path, '', lambda: iter(()))
    if episode.action_space_size is None:
        return source
    space = gym.spaces.Discrete(episode.action_space_size, start=episode.action_start)
    return dataclasses.replace(source, action_space=space)


def _writer(format: str, path: pathlib.Path) -> Writer:
    if check_choice('format', format, WRITERS) == 'minari':
        from episodic_trainer.formats.minari import writer as minari  # Importing h5py is slow.

        return functools.partial(minari.write, dataset_id=dataset_id(path))
    if format == 'lerobot':
        from episodic_trainer.formats.lerobot import writer as lerobot

        return lerobot.write
    from episodic_trainer.formats.tf_agents import writer as tf_agents

    return functools.partial(tf_agents.write, transitions=format == 'tf_agents_transitions')


def _find_existing(path: pathlib.Path) -> list[pathlib.Path]:
    """Returns what an earlier write to `path` may have made: `path`, shards beside it, and sidecars."""
    shards = r'(_\d+-\d+)?' if path.suffix.lower() in record_files.SUFFIXES else ''
    pattern = re.compile(rf'{re.escape(path.stem)}{shards}{re.escape(path.suffix)}(\.spec)?')
    beside = sorted(path.parent.iterdir()) if path.parent.is_dir() else []
    others = [each for each in beside if each != path and pattern.fullmatch(each.name)]
    return [path, *others] if os.path.lexists(path) else others


def _check_apart(output: pathlib.Path, inputs: Iterable[pathlib.Path]) -> None:
    output = output.resolve()
    for each in inputs:
        file = (lerobot_folder.root_of(each) or each).resolve()
        is_part = file.name == 'metadata.json' and output.is_relative_to(file.parent)
        is_part |= lerobot_folder.root_of(output / 'file') == file
        if is_part or file.is_relative_to(output):
            raise UsageError(f'Writing to {output} would replace the input {file}. Choose another output.')


def _is_empty_folder(path: pathlib.Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _check_replaceable(path: pathlib.Path, overwrite: bool) -> None:
    if _is_empty_folder(path):
        return
    if not overwrite:
        raise UsageError(
            f'{path} already exists. Choose another path, or replace it with --overwrite (overwrite=True).'
        )
    if path.is_dir() and (stray := _find_stray(path)):
        raise UsageError(
            f'{path} is not just one dataset, since it holds {stray}, so it is not replaced. Choose another '
            'path, or remove the folder yourself.'
        )


def _find_stray(folder: pathlib.Path) -> pathlib.Path | None:
    """Returns a file beneath `folder` that is not part of one dataset of the kinds that are written here."""
    own = _LEROBOT_FILE if lerobot_folder.stand_in(folder) else _MINARI_FILE
    for file in folder.rglob('*'):
        name = file.relative_to(folder).as_posix()
        if file.is_file() and not own.fullmatch(name) and file.name != '.DS_Store':
            is_shard = file.parent == folder and (
                not file.stat().st_size or discovery.detect(file) == 'tf_agents'
            )
            if not is_shard:
                return file
    # Minari's names are common ones, so their content must agree.
    return next((file for file in folder.rglob('metadata.json') if discovery.detect(file) != 'minari'), None)


def _replace(existing: list[pathlib.Path], path: pathlib.Path, write: Callable[[pathlib.Path], int]) -> int:
    """Writes beside `path`, and then swaps the result for the `existing` files."""
    aside = pathlib.Path(tempfile.mkdtemp(prefix=f'.{path.name}.', dir=path.parent))
    new, old = aside / 'new', aside / 'old'
    new.mkdir()
    old.mkdir()
    moved = []
    try:
        count = write(new / path.name)
        moves = [(each, old / each.name) for each in existing]
        for origin, target in moves + [(each, path.parent / each.name) for each in new.iterdir()]:
            origin.rename(target)
            moved.append((origin, target))
    except BaseException:
        for origin, target in reversed(moved):
            target.rename(origin)
        shutil.rmtree(aside)
        raise
    shutil.rmtree(aside)
    return count
