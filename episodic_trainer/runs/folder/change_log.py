"""A run's `changes.json`: what each resume has changed, and from which epoch."""

import json
import pathlib
import warnings
from typing import TypedDict

from episodic_trainer.support.archive import replacing
from episodic_trainer.support.versions import VersionError, check_version

_FILE, _VERSION = 'changes.json', 1


class Change(TypedDict):
    """`what` was `before`, and is `after` from `epoch` on."""

    epoch: int
    what: str
    before: str
    after: str


def describe(change: Change) -> str:
    return f'From epoch {change["epoch"]}, {change["what"]} is {change["after"]} (it was {change["before"]}).'


def write_changes(run_dir: pathlib.Path, changes: list[Change]) -> None:
    """Records the changes in a run's folder, unless there is nothing to say."""
    if changes or (run_dir / _FILE).exists():
        with replacing(run_dir / _FILE) as file:
            file.write(json.dumps({'version': _VERSION, 'changes': changes}, indent=1).encode())


def read_changes(run_dir: pathlib.Path) -> list[Change]:
    """Returns what a run has recorded, which may be nothing."""
    path = run_dir / _FILE
    try:
        record = json.loads(path.read_bytes())
        check_version(path, record['version'], _VERSION)
        return [
            Change(epoch=int(c['epoch']), what=str(c['what']), before=str(c['before']), after=str(c['after']))
            for c in record['changes']
        ]
    except VersionError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError):
        warnings.warn(f'{path} is damaged, so the changes that it held are not shown.', stacklevel=1)
    except FileNotFoundError:
        pass
    return []
