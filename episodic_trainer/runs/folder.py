"""A run's folder: `config.gin`, `metrics.jsonl` and `checkpoints/epoch-N.ckpt`."""

import contextlib
import json
import math
import pathlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

from episodic_trainer.data.archive import Path, read_archive, replacing, write_archive
from episodic_trainer.data.errors import DataError, UsageError
from episodic_trainer.data.locks import try_lock
from episodic_trainer.data.signatures import differences
from episodic_trainer.formats.text import read_text
from episodic_trainer.runs.configs import config_values

_KIND = 'checkpoint'
_MAY_CHANGE = ('Run.n_epochs', 'Run.goal', 'Run.progress', 'Run.keep_checkpoints')


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = pathlib.Path(path)
        self.config = self.path / 'config.gin'
        self.metrics = self.path / 'metrics.jsonl'

    def checkpoints(self) -> list[pathlib.Path]:
        """Returns the checkpoint files, newest first."""
        files = [
            each for each in self.path.glob('checkpoints/*') if re.fullmatch(r'epoch-\d+\.ckpt', each.name)
        ]
        return sorted(files, key=lambda each: -int(each.stem.partition('-')[2]))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from writing here. The lock dies with its owner."""
        if self.metrics.exists() and not self.config.exists():
            raise UsageError(
                f'{self.path} holds a metrics.jsonl that is not from a run. Choose another folder.'
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / '.lock').open('w')
        except OSError as error:
            raise UsageError(
                f'Cannot keep a run in {self.path}: {error.strerror}. Choose another folder.'
            ) from error
        with lock:
            if not try_lock(lock.fileno()):
                raise UsageError(
                    f'Another process is training in {self.path}. Wait for it, or choose another folder.'
                )
            yield

    def config_changes(self, text: str) -> str:
        """Says how a config differs from the saved one in what shapes results; '' if the run can go on."""
        if not self.config.is_file() or not self.checkpoints():
            return ''
        try:
            saved, new = (
                {key: repr(value) for key, value in config_values(each).items() if key not in _MAY_CHANGE}
                for each in (read_text(self.config), text)
            )
        except SyntaxError as error:
            raise DataError(f'{self.config} is damaged at line {error.lineno}: {error.msg}') from error
        return differences(saved, new)

    def write_config(self, text: str) -> None:
        if changes := self.config_changes(text):
            raise UsageError(
                f'{self.path} holds a run with another config: {changes}.\n'
                f'Choose a new folder, or continue that run with its own config, {self.config}.'
            )
        with replacing(self.config) as file:
            file.write(text.encode())

    def keep_metrics(self, n_epochs: int) -> list[dict[str, Any]]:
        """Cuts the metrics back to the first `n_epochs` epochs, and returns those."""
        kept = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill can leave half a line.
                if json.loads(line)['epoch'] <= n_epochs:
                    kept.append(line + b'\n')
        with replacing(self.metrics) as file:
            file.writelines(kept)
        return [json.loads(line) for line in kept]

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        strict = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        try:
            with self.metrics.open('a') as file:
                file.write(json.dumps(strict) + '\n')
        except OSError as error:
            raise UsageError(f'Cannot write {self.metrics}: {error.strerror}.') from error

    def write_checkpoint(self, state: dict[str, Any], keep: int) -> None:
        path = self.path / 'checkpoints' / f'epoch-{state["epoch"]:06d}.ckpt'
        write_archive(path, _KIND, state)
        files = self.checkpoints()
        for old in files[files.index(path) + keep :]:
            old.unlink()

    def read_checkpoint(self, part: tuple[str, ...] = ()) -> Any:
        """Returns the newest checkpoint that is whole, or that part of it."""
        files = self.checkpoints()
        if not files:
            cause = 'has no checkpoint yet' if self.config.exists() else 'is not a run folder'
            raise DataError(
                f'{self.path} {cause}. Give the output folder of a run that has finished an epoch.'
            )
        for path in files[:-1]:
            try:
                return read_archive(path, _KIND, part)
            except DataError as error:
                warnings.warn(f'{error}. Using the checkpoint before it.', stacklevel=1)
        return read_archive(files[-1], _KIND, part)
