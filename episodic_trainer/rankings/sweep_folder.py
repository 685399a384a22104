"""A sweep's folder: `sweep.json` says what is wanted, and each trial's `outcome.json` what came of it."""

import contextlib
import dataclasses
import json
import pathlib
import re
from typing import Any

from episodic_trainer.core.errors import DataError
from episodic_trainer.rankings.scores import Scoring
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.support.archive import Path, replacing
from episodic_trainer.support.locks import folder_lock, try_lock
from episodic_trainer.support.versions import VersionError, check_version

VERSION = 1
LOG = 'train.log'
_OUTCOME = 'outcome.json'


@dataclasses.dataclass
class Entry:
    """One setting, as the manifest lists it.

    Attributes:
        id: A hash of its whole config, but for what may change in a run. It names the setting's folder.
        bindings: What it varies, as gin text.
    """

    id: str
    bindings: dict[str, str]


@dataclasses.dataclass
class Manifest:
    """What the latest start of the sweep asked for.

    Attributes:
        base: The bindings that the settings start from, as gin text.
        config: The sweep and its base as one gin file, for people to read.
        length: The bindings that say when a trial ends. One that ended under others is not finished.
    """

    scoring: Scoring
    seeds: list[int]
    entries: list[Entry]
    base: dict[str, str]
    config: str
    length: dict[str, str]

    @property
    def varied(self) -> set[str]:
        return {key for entry in self.entries for key in entry.bindings}


@dataclasses.dataclass
class TrialOutcome:
    """The latest news of a trial. `epoch` is where it was stopped early."""

    status: str = 'waiting'
    length: dict[str, str] | None = None
    error: str | None = None
    epoch: int | None = None

    @classmethod
    def read(cls, trial: pathlib.Path) -> 'TrialOutcome':
        """Without a readable outcome a trial is waiting: running it again does no harm, as it resumes."""
        try:
            return cls(**json.loads((trial / _OUTCOME).read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls()

    def write(self, trial: pathlib.Path) -> None:
        _write_json(trial / _OUTCOME, dataclasses.asdict(self))


class SweepFolder:
    """Reads and writes the files of one sweep."""

    def __init__(self, path: Path) -> None:
        self.path = pathlib.Path(path)
        self.manifest = self.path / 'sweep.json'
        self._lock = self.path / '.sweep.lock'

    def setting_config(self, entry: Entry) -> pathlib.Path:
        return self.path / 'trials' / entry.id / 'setting.gin'

    def trial(self, entry: Entry, seed: int) -> pathlib.Path:
        return self.path / 'trials' / entry.id / f'seed-{seed}'

    def runs(self) -> list[RunFolder]:
        """Returns the trials that have begun to log, also of settings that are no longer in the grid."""
        return [RunFolder(path.parent) for path in sorted(self.path.glob('trials/*/*/metrics.jsonl'))]

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other sweeps out. It is patient because `is_running` holds the lock for an instant."""
        return folder_lock(self._lock, 'a sweep', 'Another sweep is running', patience=0.5)

    def is_running(self) -> bool:
        with contextlib.suppress(OSError), self._lock.open('rb') as lock:
            return not try_lock(lock.fileno())
        return False

    def saved(self) -> Manifest | None:
        """Returns the manifest, if any trial has run. One that cannot be read is refused in any case."""
        manifest = self.read_manifest() if self.manifest.exists() else None
        return manifest if self.runs() else None

    def read_manifest(self) -> Manifest:
        if not self.manifest.is_file():
            raise DataError(f"{self.path} is not a sweep's folder: it has no {self.manifest.name}.")
        try:
            fields = json.loads(self.manifest.read_bytes())
            check_version(self.manifest, fields.pop('version'), VERSION)
            fields['scoring'] = Scoring(**fields['scoring'])
            fields['entries'] = [Entry(**each) for each in fields['entries']]
            fields['seeds'] = [int(seed) for seed in fields['seeds']]
            if not all(re.fullmatch(r'\w+', entry.id) for entry in fields['entries']):
                raise ValueError('an id is not a plain name')
            return Manifest(**fields)
        except VersionError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f'{self.manifest} is damaged ({error!r:.100}). Delete it and start the sweep again, which '
                'finds its trials.'
            ) from error

    def write_manifest(self, manifest: Manifest) -> None:
        _write_json(self.manifest, {'version': VERSION} | dataclasses.asdict(manifest))


def write_text(path: pathlib.Path, text: str) -> None:
    """Replaces the file atomically."""
    with replacing(path) as file:
        file.write(text.encode())


def _write_json(path: pathlib.Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + '\n')
