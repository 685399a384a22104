"""A run's `changes.json`: what each resume has changed, and from which epoch."""

import pathlib
from typing import Any, TypedDict

from episodic_trainer.support.json_records import JsonRecord

_RECORD = JsonRecord('changes', version=1, if_damaged='are not shown')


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
    _RECORD.write(run_dir, changes)


def read_changes(run_dir: pathlib.Path) -> list[Change]:
    """Returns what a run has recorded, which may be nothing."""
    return _RECORD.read(run_dir, _parse) or []


def _parse(entries: Any) -> list[Change]:
    return [
        Change(epoch=int(c['epoch']), what=str(c['what']), before=str(c['before']), after=str(c['after']))
        for c in entries
    ]
