"""Says which files and columns of a dataset are read, and which are left out."""

import os
import pathlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.io.archives import as_packed
from episodic_trainer.formats.io.folders import zarr_root
from episodic_trainer.formats.io.remarks import warn

_MAX_NAMES = 8
_MAX_WORDS = 50
_MAX_NAME_CHARACTERS = 200


def brief(names: Iterable[object], limit: int = 4) -> str:
    """Lists names; of many, only the first ones, the last and their number."""
    texts = [str(name) for name in names]
    shown = texts if len(texts) <= limit else [*texts[: limit - 2], '...', texts[-1]]
    listed = ', '.join(text[-_MAX_NAME_CHARACTERS:] for text in shown)
    return listed if len(texts) <= limit else f'{listed} ({len(texts):,} in all)'


def warn_left_out(files: Mapping[Any, str]) -> None:
    """Gives one warning for each reason for which files are left out."""
    for reason, names in _by_reason(files).items():
        warn(f'{brief(names)} {"is" if len(names) == 1 else "are"} left out: {reason}.')


def inventory(dataset: Dataset) -> dict[str, Any]:
    """Returns, as JSON, the 'files' and 'columns' that are read, and why others are left out."""
    left_out = {as_packed(file): reason for file, reason in dataset.left_out_files.items()}
    names = [name for file in dataset.files for name in dataset.members.get(file, [file])]
    files = [str(zarr_root(pathlib.Path(name))) for name in names]
    return {
        # Minari's and LeRobot's metadata stand for their whole folders.
        'files': [
            re.sub(r'[/\\](metadata|meta[/\\]info)\.json$', '', file)
            for file in files
            if file not in left_out
        ],
        'left_out_files': left_out,
        'columns': dict(dataset.columns),
        'left_out_columns': dict(dataset.left_out_columns),
        'action_words': list(dataset.action_words),
        'inputs': list(dataset.inputs),
        'left_out_inputs': list(dataset.left_out_inputs),
        'has_rewards': dataset.has_rewards,
        'splits': dict(dataset.splits),
    }


def inventory_lines(found: Mapping[str, Any]) -> list[str]:
    """Returns a few lines for people, given what `inventory` returned."""
    paths = [os.path.abspath(file) for file in (*found['files'], *found['left_out_files'])]
    folder = os.path.commonpath([os.path.dirname(path) for path in paths] or ['.'])

    def files(names: list[str]) -> str:
        return brief(os.path.relpath(name, folder) for name in names)

    lines = [f'Files: {files(found["files"])}'] if found['files'] else []
    reasons = _by_reason(found['left_out_files'])
    lines += [f'  left out: {files(names)} ({reason})' for reason, names in reasons.items()]
    if found['columns']:
        lines.append('Columns:')
    lines += [f'  {role}: {brief(names, _MAX_NAMES)}' for role, names in found['columns'].items()]
    reasons = _by_reason(found['left_out_columns'])
    lines += [f'  left out: {brief(names, _MAX_NAMES)} ({reason})' for reason, names in reasons.items()]
    if found['inputs']:
        lines.append(f'Inputs: {brief(found["inputs"], _MAX_WORDS)}')
    if found['left_out_inputs']:
        lines.append(f'  left out: {brief(found["left_out_inputs"], _MAX_WORDS)}')
    if not found['has_rewards']:
        lines.append('There are no rewards, so each is read as 0.')
    if splits := [f'{name} ({count:,})' for name, count in found['splits'].items()]:
        lines.append(f'Splits: {brief(splits, _MAX_WORDS)}')
    if words := [f'{number} = {word!r}' for number, word in enumerate(found['action_words'])]:
        lines.append(f'Actions: {brief(words, _MAX_WORDS)}')
    return lines


def _by_reason(reasons: Mapping[Any, str]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return groups
