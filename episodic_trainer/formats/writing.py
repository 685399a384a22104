"""Writes episodes in any writable format, without ever putting existing data at risk."""

import functools
import importlib
import inspect
import itertools
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

from episodic_trainer.data.config import configurable
from episodic_trainer.data.episodes import Episode
from episodic_trainer.data.errors import UsageError, check_choice, suggestion
from episodic_trainer.formats import finding
from episodic_trainer.formats.dataset import Dataset

WRITERS: dict[str, tuple[str, dict[str, Any]]] = {
    'minari': ('minari_writer', {}),
    'tf_agents': ('tf_agents_writer', {'transitions': False}),
    'tf_agents_transitions': ('tf_agents_writer', {'transitions': True}),
}
"""For each format, the module whose `write(episodes, path, *, source, ...)` makes it, and fixed options."""


@configurable
def write_episodes(
    episodes: Iterable[Episode],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    overwrite: bool = False,
    source: Dataset | None = None,
    **options: Any,
) -> int:
    """Saves episodes as they arrive, and returns their number.

    If writing to a new path is interrupted, the whole episodes so far stay there. A dataset that is
    overwritten is replaced only once the new one is complete.

    Args:
        episodes: At least one.
        path: Where the dataset goes.
        format: 'minari', 'tf_agents' or 'tf_agents_transitions'. The default is 'tf_agents' for a
            path that ends in '.tfrecord', and 'minari' for any other.
        overwrite: Whether to replace a dataset that is already there.
        source: Gives the spaces and the environment to record. It defaults to `episodes` if that is a
            `Dataset`.
        **options: Those of the format's writer, such as `episodes_per_shard` for TF-Agents.
    """
    path = pathlib.Path(os.path.abspath(os.path.expanduser(path)))
    if source is None and isinstance(episodes, Dataset):
        source = episodes
    if format is None:
        format = 'tf_agents' if path.suffix.lower() in ('.tfrecord', '.tfrecords') else 'minari'
    write = _writer(format, source, options)
    try:
        if source is not None:
            _check_apart(path, source)
        existing = [each for each in (path, path.with_name(f'{path.name}.spec')) if os.path.lexists(each)]
        for each in existing:
            _check_replaceable(each, overwrite)
        remaining = iter(episodes)
        if (first := next(remaining, None)) is None:
            raise UsageError(f'There are no episodes to write to {path}.')
        episodes = itertools.chain([first], remaining)
        path.parent.mkdir(parents=True, exist_ok=True)
        if existing == [path] and _is_empty_folder(path) and format == 'minari':
            return write(episodes, path)
        return (
            _replace(existing, path, functools.partial(write, episodes))
            if existing
            else write(episodes, path)
        )
    except OSError as error:
        raise UsageError(f'{path} cannot be written ({error}). Choose another place.') from error


def _writer(format: str, source: Dataset | None, options: dict[str, Any]) -> Callable[..., int]:
    module, fixed = WRITERS[check_choice('format', format, WRITERS)]
    write = importlib.import_module(f'{__package__}.{module}').write
    known = [name for name in list(inspect.signature(write).parameters)[2:] if name not in (*fixed, 'source')]
    for option in options:
        if option not in known:
            raise UsageError(
                f"The '{format}' format has no option '{option}'.{suggestion(option, known)} "
                f'It takes {", ".join(known) or "none"}.'
            )
    return functools.partial(write, source=source, **fixed, **options)


def _check_apart(path: pathlib.Path, source: Dataset) -> None:
    for file in source.files:
        if file.resolve().is_relative_to(path.resolve()) or file.resolve() == path.with_name(
            f'{path.name}.spec'
        ):
            raise UsageError(f'The output {path} would replace the input {file}. Choose another output.')


def _is_empty_folder(path: pathlib.Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _check_replaceable(path: pathlib.Path, overwrite: bool) -> None:
    if _is_empty_folder(path):
        return
    if not overwrite:
        raise UsageError(
            f'{path} already exists. Choose another path, or replace it with --overwrite (overwrite=True).'
        )
    if path.is_dir():
        files = list(finding.walk(path))
        stray = next((file for file in files if file.stat().st_size and not finding.detect(file)), None)
        if stray or not files:
            raise UsageError(
                f'{path} holds {stray or "hidden files"}, which is no part of a dataset, so it is not '
                'replaced. Choose another path, or remove the folder yourself.'
            )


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
