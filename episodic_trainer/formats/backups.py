"""Finds the files of a folder that are backups or copies, and so are not more data."""

import collections
import hashlib
import pathlib
import re

from episodic_trainer.formats.inventory import brief, warn_left_out
from episodic_trainer.formats.io.remarks import warn

_BACKUP = re.compile(
    r'^~|~$|^#.*#$|\.(bak|backup|bk|bkp|old|orig|save|sav|sw[op]|tmp|temp|lock|crdownload|part)(\.?\d*)$',
    re.IGNORECASE,
)
_COPY_MARK = re.compile(
    r'^(copy|backup) of |^(backup|old)[ _-]'
    r'|[ _.-]+\(?(copy|kopie|copie|copia|backup|bak|old|orig|auto ?(saved?|recovered))'
    r'[ _-]?\(?[-\d]*\)?(?=\.|$)'
    r'| \([^()]*conflicted copy[^()]*\)|\.sync-conflict-[-\w]+',
    re.IGNORECASE,
)
_TAIL = re.compile(r'(.+?\.[a-z][a-z\d]{1,6})(?!\.(gz|bz2|xz)$)[-._]\D+', re.IGNORECASE)
"""A whole name and a word after it, as in 'a.csv.autosave' and 'a.csv-e'. A number would make it a shard."""
_BACKUP_FOLDER = re.compile(r'backups?|bak|old', re.IGNORECASE)


def is_backup(file: pathlib.Path) -> bool:
    """Says whether a name is one that editors and browsers give to backups, locks and unfinished files."""
    return bool(_BACKUP.search(file.name))


def shard_pattern(name: object) -> str:
    """Returns a name without the numbers and hashes that tell shards apart."""
    return re.sub(r'[0-9a-f]{16,}|\d+', '#', str(name))


def find_copies(files: list[pathlib.Path]) -> dict[pathlib.Path, str]:
    """Returns those of `files` that are copies of others among them, each with the reason, and warns."""
    present = set(files)
    named = {file for file in files if present.intersection(_originals(file))}
    copies = {file: 'named as a copy of another file' for file in files if file in named}
    rest = [file for file in files if file not in named]
    copies |= dict.fromkeys(_repeats(rest), 'the same bytes as another file')
    warn_left_out(copies)
    stems = collections.defaultdict(list)
    for file in rest:
        if file not in copies:
            stems[file.parent, re.sub(r'(\.[a-z][a-z\d]{1,6})?(\.(gz|bz2|xz|zip))?$', '', file.name)].append(
                file
            )
    for alike in [group for group in stems.values() if len(group) > 1][:1]:
        warn(f'{brief(alike)} are all read. If they hold the same steps in several formats, name only one.')
    return copies


def _originals(file: pathlib.Path) -> list[pathlib.Path]:
    """Returns the files of which `file` would be a copy, by its name or that of its folder."""
    name = _COPY_MARK.sub('', file.name)
    originals = [file.parent / name] if name != file.name else []
    if tailed := _TAIL.fullmatch(file.name):
        originals.append(file.parent / tailed[1])
    if _BACKUP_FOLDER.fullmatch(file.parent.name):
        originals.append(file.parent.parent / name)
    return originals


def _repeats(files: list[pathlib.Path]) -> list[pathlib.Path]:
    """Returns the files that have the bytes of one with a shorter name."""
    sizes = collections.defaultdict(list)
    for file in sorted(files, key=lambda file: len(str(file))):
        sizes[file.stat().st_size].append(file)
    repeats = []
    for group in sizes.values():
        if len({shard_pattern(file) for file in group}) == 1:  # This saves reading them.
            continue
        firsts: dict[bytes, pathlib.Path] = {}
        for file in group:
            with file.open('rb') as stream:
                first = firsts.setdefault(hashlib.file_digest(stream, 'sha256').digest(), file)
            if not _are_recordings(first, file):
                repeats.append(file)
    return repeats


def _are_recordings(first: pathlib.Path, second: pathlib.Path) -> bool:
    """Says whether files are numbered as recordings are, which a deterministic agent may make all alike."""
    are_numbered = all(re.search(r'\d', file.stem) for file in (first, second))
    return shard_pattern(first) == shard_pattern(second) or (are_numbered and first.stem not in second.stem)
