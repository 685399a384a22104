"""Finds the episode files that a path stands for, and the format of each."""

import functools
import glob
import os
import pathlib
import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

from episodic_trainer.core.errors import DataError, UsageError, suggestion
from episodic_trainer.formats.arrays import zarr
from episodic_trainer.formats.backups import find_copies, is_backup, shard_pattern
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.diagnosis import explain
from episodic_trainer.formats.inventory import warn_left_out
from episodic_trainer.formats.io import archives
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.folders import natural_key, walk
from episodic_trainer.formats.lerobot import folder as lerobot_folder
from episodic_trainer.formats.minari.metadata import local_store
from episodic_trainer.formats.tables.sniffer import plain_table

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Reader(Protocol):
    """What the module that reads a format offers.

    Attributes:
        TITLE: The format's name in messages.
    """

    TITLE: str

    def detect(self, path: pathlib.Path, /) -> bool:
        """Says from its content whether a file that is not empty belongs to the format."""

    def open_files(self, paths: list[pathlib.Path], /) -> Dataset:
        """Opens all the files that it detected. Any keyword-only parameters are the format's options."""


@functools.cache
def readers() -> dict[str, Reader]:
    """Returns the readers from the most particular to the most general, the order in which they are tried."""
    from episodic_trainer.formats.arrays import d3rlpy, d4rl, imitation, npz, pickled, robomimic
    from episodic_trainer.formats.lerobot import reader as lerobot
    from episodic_trainer.formats.minari import reader as minari
    from episodic_trainer.formats.rlds import reader as rlds
    from episodic_trainer.formats.rllib import reader as rllib
    from episodic_trainer.formats.tables import reader as tables
    from episodic_trainer.formats.tf_agents import reader as tf_agents
    from episodic_trainer.formats.tfrecord import example_episodes

    return {
        'minari': minari,
        'lerobot': lerobot,
        'rlds': rlds,
        'tf_agents': tf_agents,
        'example_episodes': example_episodes,
        'rllib': rllib,
        'zarr': zarr,
        'robomimic': robomimic,
        'imitation': imitation,
        'pickle': pickled,
        'd3rlpy': d3rlpy,
        'd4rl': d4rl,
        'npz': npz,
        'tables': tables,
    }


_DATA_NAME = re.compile(
    r'\.(h5|hdf5|np[yz]|csv|tsv|jsonl|ndjson|parquet|arrow|feather|tfrecords?|xls[xmb]?|ods|zip)\b',
    re.IGNORECASE,
)
_PROSE_NAME = re.compile(r'^(readme|licen[cs]e|notice)\b|\.(md|rst|html|py|ipynb|gin|log)$', re.IGNORECASE)
_RESULTS = ('metrics.jsonl', 'results.csv')
"""The tables that this library's runs and sweeps write."""
_RUN_SUBFOLDERS = ('checkpoints', 'set_aside')
_SELF_CONTAINED = {'tables', 'npz', 'd4rl', 'd3rlpy', 'robomimic', 'pickle'}
"""The formats whose files need no others beside them."""


class FoundFiles(NamedTuple):
    """The episode files by format, and why each of the other files is left out."""

    by_format: dict[str, list[pathlib.Path]]
    left_out: dict[pathlib.Path, str]


def detect(file: pathlib.Path) -> str | None:
    """Returns the format of one file, or `None` if it has none."""
    with blame(file):
        if plain_table(file):  # These come by the thousand, so the other readers are not asked.
            return 'tables'
        if not file.stat().st_size:
            return None
        return next((name for name, reader in readers().items() if reader.detect(file)), None)


def find_files(paths: Paths, format: str | None = None) -> FoundFiles:
    """Returns the episode files at `paths`, each of them once. There is at least one."""
    entries = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(entries, Sequence) or not all(isinstance(e, str | os.PathLike) and e for e in entries):
        raise UsageError(f'Episodes are read from a path or a list of paths, but got {paths!r:.200}.')
    if not entries:
        raise UsageError('The list of paths to read episodes from is empty.')
    found: dict[str, dict[pathlib.Path, pathlib.Path]] = {}
    left_out: dict[pathlib.Path, str] = {}
    for entry in entries:
        with blame(entry):
            for file, name in _find(os.path.expanduser(entry), format, left_out).items():
                found.setdefault(name, {}).setdefault(file.resolve(), file)
    chosen = {resolved for files in found.values() for resolved in files}
    return FoundFiles(
        {name: list(files.values()) for name, files in found.items()},
        {file: reason for file, reason in left_out.items() if file.resolve() not in chosen},
    )


def _known() -> str:
    return f'The formats that can be read are: {", ".join(each.TITLE for each in readers().values())}.'


def _minari_metadata(folder: pathlib.Path) -> pathlib.Path | None:
    """Returns the file that speaks for a whole Minari folder, which may hold a million others."""
    file = folder / 'metadata.json'
    return file if file.is_file() and file.stat().st_size and readers()['minari'].detect(file) else None


def _stand_in(format: str | None, folder: pathlib.Path) -> pathlib.Path | None:
    """Returns the one file that stands for a whole folder. LeRobot's can also be read as plain tables."""
    lerobot = None if format == 'tables' else lerobot_folder.stand_in(folder)
    if lerobot and lerobot.stat().st_size:  # An empty file has no format, so its neighbours must speak.
        return lerobot
    return _minari_metadata(folder) or zarr.stand_in(folder)


def _find(entry: str, format: str | None, left_out: dict[pathlib.Path, str]) -> dict[pathlib.Path, str]:
    """Returns the format of each episode file that `entry` stands for, and adds the others to `left_out`."""
    path = pathlib.Path(entry)
    is_archive = path.is_file() and _is_archive(path)
    if path.is_file() and not is_archive:
        if not path.stat().st_size:
            raise DataError(f'{path} is empty. {_known()}')
        if not (name := format or detect(path)):
            raise DataError(f'{explain(path)} {_known()}')
        return {path: name}
    roots = [_unpack(path)] if is_archive else _roots(entry)
    stand_in = functools.partial(_stand_in, format)
    files = [file for root in roots for file in walk(root, stand_in) if _may_be_data(file)]
    if format == 'tables':
        files = [file for file in files if not lerobot_folder.is_sidecar(file)]
    if not all(map(is_backup, files)):
        left_out |= dict.fromkeys(filter(is_backup, files), 'a backup or a temporary file')
        files = [file for file in files if not is_backup(file)]
    detected = {file: detect(file) for file in files}
    chosen = _choose(detected, format)
    # A zip beside episode files is usually what they were unpacked from.
    zips = [] if chosen or is_archive else [file for file in files if _is_archive(file)]
    if zips:
        left_out |= (copies := find_copies(zips))
        found = (_find(str(file), format, left_out) for file in zips if file not in copies)
        return {file: name for each in found for file, name in each.items()}
    if not chosen:
        listed = ', '.join(file.name for file in files[:5]) + (', ...' if len(files) > 5 else '')
        others = f' Its files are: {listed}.' if files else ''
        unknown = [file for file in files if not detected[file] and file.stat().st_size]
        if unknown:
            others += f' {explain(max(unknown, key=lambda file: file.stat().st_size))}'
        raise DataError(
            f'{entry} holds no {readers()[format].TITLE if format else "episode"} files.{others} {_known()}'
        )
    left_out |= _report_left_out([file for file in files if file not in chosen], chosen)
    copies = find_copies([file for file, name in chosen.items() if name in _SELF_CONTAINED])
    left_out |= copies
    return {file: name for file, name in chosen.items() if file not in copies}


def _is_archive(file: pathlib.Path) -> bool:
    with blame(file):
        return archives.zip_kind(file) == 'an archive'


def _unpack(file: pathlib.Path) -> pathlib.Path:
    with blame(file):
        return archives.unpack(file)


def _may_be_data(file: pathlib.Path) -> bool:
    """Rules out prose, and the tables of our own runs and sweeps, which `--data .` would come upon."""
    return not _PROSE_NAME.search(file.name) and not (file.name in _RESULTS and _is_in_a_run(file))


def _is_in_a_run(file: pathlib.Path) -> bool:
    """Says whether a file lies in the folder of a run or a sweep, or among a run's checkpoints."""
    folders = [file.parent, *([file.parent.parent] if file.parent.name in _RUN_SUBFOLDERS else [])]
    return any((folder / name).is_file() for folder in folders for name in ('config.gin', 'sweep.json'))


def _roots(entry: str) -> list[pathlib.Path]:
    """Returns the files and folders that a folder's name, a glob or a Minari id stands for."""
    path = pathlib.Path(entry)
    if path.is_dir():
        return [path]
    if path.exists():
        raise DataError(f'{entry} is a pipe or a device, but episodes are read from files. Save it as one.')
    if matches := glob.glob(entry, recursive=True):
        return [pathlib.Path(match) for match in sorted(matches, key=natural_key)]
    store = local_store()
    if (store / entry / 'data').is_dir():
        return [store / entry / 'data']
    if re.fullmatch(r'[\w-]+(/[\w-]+)*-v\d+', entry):
        raise DataError(
            f'{entry} is neither a path nor a Minari dataset in {store}. To fetch it, run: '
            f'minari download {entry}'
        )
    beside = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    problem = 'matches no file' if glob.has_magic(entry) else 'does not exist'
    raise DataError(f'{entry} {problem}.{suggestion(str(path), beside)} {_known()}')


def _choose(detected: dict[pathlib.Path, str | None], format: str | None) -> dict[pathlib.Path, str]:
    """Picks the data among the files of a folder."""
    known = {file: name for file, name in detected.items() if name}
    if format:
        chosen = [file for file, name in known.items() if name == format]
        return dict.fromkeys(chosen or [file for file in detected if _DATA_NAME.search(file.name)], format)
    # Beside a dataset of a particular format, a table is a log or a summary of it.
    # A pickle beside any other is usually what that was converted from.
    others = {file: name for file, name in known.items() if name != 'pickle'}
    return {file: name for file, name in others.items() if name != 'tables'} or others or known


def _report_left_out(files: list[pathlib.Path], chosen: dict[pathlib.Path, str]) -> dict[pathlib.Path, str]:
    """Returns why files are not read, and speaks up about those whose names say that they hold data."""
    last_shards = {shard_pattern(file.name): file for file in chosen}
    has_sidecars = not _SELF_CONTAINED.issuperset(chosen.values())
    suspects, others = {}, {}
    for file in files:
        if sibling := last_shards.get(shard_pattern(file.name)):
            title = readers()[chosen[sibling]].TITLE
            problem = f'{file} is named like {sibling.name} but is not in its format, {title}.'
            if file.stat().st_size and natural_key(file) < natural_key(sibling):
                cause = 'It is of another kind.' if detect(file) else explain(file)
                raise DataError(f'{problem} {cause} Put it right, or move it away to read the rest.')
            suspects[file] = (
                f'named like {sibling.name} but not in its format; its recording was probably killed'
            )
        elif _DATA_NAME.search(file.name) or (file.suffix in ('.pkl', '.pickle') and detect(file)):
            suspects[file] = _why_left_out(file)
        elif not has_sidecars and not _is_in_a_run(file) and not _is_in_a_run(file.parent):
            others[file] = 'not an episode file'
    warn_left_out(suspects)
    return suspects | others


def _why_left_out(file: pathlib.Path) -> str:
    if not file.stat().st_size:
        return 'empty'
    if detect(file):
        return 'of another kind than the episode files beside it'
    return explain(file).replace(archives.as_packed(file), 'it').removeprefix('it: ').removesuffix('.')
