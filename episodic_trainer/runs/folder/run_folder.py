"""A run's folder: `config.gin`, `metrics.jsonl` and `checkpoints/`."""

import contextlib
import json
import math
import os
import pathlib
import shlex
import warnings
from collections.abc import Collection, Iterator
from typing import IO, Any

from episodic_trainer.config.adjustments import adjustable_keys
from episodic_trainer.config.bindings import Config, changes
from episodic_trainer.config.registry import changeable_keys
from episodic_trainer.core.errors import DataError, UsageError, counted
from episodic_trainer.runs.folder.checkpoints import FOLDER, SET_ASIDE, Checkpoints
from episodic_trainer.support.archive import Path, replacing
from episodic_trainer.support.locks import folder_lock
from episodic_trainer.support.text import read_text


def settings(config: Config) -> dict[str, str]:
    """Returns the bindings of a config that decide a run's results, as checkpoints hold them."""
    changeable = changeable_keys()
    return {key: repr(value) for key, value in config.plain_values().items() if key not in changeable}


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = pathlib.Path(path)
        self.config = self.path / 'config.gin'
        self.metrics = self.path / 'metrics.jsonl'
        self.checkpoints = Checkpoints(self.path)

    def locked(self, patience: float = 0) -> contextlib.AbstractContextManager[None]:
        """Keeps other processes from writing here, after waiting `patience` seconds for them."""
        if self.metrics.exists() and not (self.config.exists() or self._any_checkpoints()):
            raise UsageError(
                f'{self.path} holds a metrics.jsonl that is not from a run. Choose another folder.'
            )
        return folder_lock(self.path / '.lock', 'a run', 'Another process is training', patience)

    def _any_checkpoints(self) -> list[pathlib.Path]:
        return [*self.checkpoints.files(), *self.checkpoints.files('best')]

    def has_results(self) -> bool:
        """Says whether the folder holds more than a run leaves that is ended before its first checkpoint."""
        if self.checkpoints.awaits_first:
            return False
        if self._any_checkpoints():
            return True
        return bool(lines := self.read_metrics()) and not self._was_cut_short(len(lines))

    def _was_cut_short(self, n_done: int) -> bool:
        """Version 0.1 left no mark before its first checkpoint, but no folder for checkpoints either."""
        if (self.path / FOLDER).exists() or not self.config.is_file():
            return False
        values = self.read_config().plain_values()
        planned = values.get('Run.n_epochs')
        return isinstance(planned, int) and n_done < planned and not values.get('Run.goal')

    def state_to_resume(self) -> dict[str, Any]:
        """Returns the newest whole checkpoint, or `{}` for a fresh start. Refuses to start over results."""
        if not self.has_results():
            return {}
        if not self.checkpoints.files():
            found = [each.name for each in self._any_checkpoints()]
            found += [f'the metrics of {counted(len(self.read_metrics()), "epoch")}'] * self.metrics.exists()
            raise DataError(
                f'{self.path} holds {" and ".join(found)}, but no checkpoints/epoch-N.ckpt to resume from.\n'
                f'{self._way_on()}'
            )
        try:
            return self.checkpoints.read()
        except DataError as error:
            raise type(error)(f'{error}\n{self.path} cannot be resumed. {self._way_on()}') from None

    def _way_on(self) -> str:
        advice = 'Nothing was changed. Restore a checkpoint from a copy, or train in a new folder'
        for path in self.checkpoints.files('best'):
            if self.checkpoints.is_whole(path):
                return f'{advice}, from the best weights with: --init_from {shlex.quote(str(path))}'
        return f'{advice}. There --init_from CHECKPOINT takes the weights of any whole checkpoint.'

    def config_changes(
        self, config: Config, saved: dict[str, str] | None = None, free: Collection[str] = ()
    ) -> str:
        """Says how a config's `settings` differ from `saved`, or else from `config.gin`; '' if they match."""
        if saved is None:
            if not self.config.is_file() or not self.has_results():
                return ''
            saved = settings(self.read_config())
        return changes(saved, settings(config), {*changeable_keys(), *free})

    def check_config(self, config: Config, saved: dict[str, str], free: Collection[str] = ()) -> None:
        """Refuses `config_changes`, apart from `adjustable_keys` and the keys that are `free`."""
        current = settings(config)
        if changed := changes(saved, current, {*changeable_keys(), *adjustable_keys(saved, current), *free}):
            raise UsageError(
                f'{self.path} holds a run with another config: {changed}.\n'
                f'Continue that run with the config that it wrote to {self.config}, or choose a new folder. '
                f'{self.fresh_start}'
            )

    @property
    def fresh_start(self) -> str:
        """The advice for a change that a resume does not allow."""
        return f"To start from this run's weights there, add: --init_from {shlex.quote(str(self.path))}"

    @property
    def fresh_start_on_data(self) -> str:
        """The advice for data that a resume cannot take in."""
        return f'To train on the data as it is, choose a new folder. {self.fresh_start}'

    def read_config(self) -> Config:
        try:
            return Config.parse(read_text(self.config))
        except SyntaxError as error:
            raise DataError(f'{self.config} is damaged at line {error.lineno}: {error.msg}') from error

    def write_config(self, config: Config) -> None:
        with replacing(self.config) as file:
            file.write(str(config).encode())

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns the metrics of each epoch so far. A kill can leave half a line, which is left out."""
        epochs = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if isinstance((metrics := json.loads(line))['epoch'], int):
                    epochs.append(metrics)
        return epochs

    def roll_back(self, epoch: int) -> list[dict[str, Any]]:
        """Sets aside all that is of the epochs after `epoch`, and returns the metrics of the others."""
        self.checkpoints.roll_back(epoch)
        lines = self.read_metrics()
        kept = [metrics for metrics in lines if metrics['epoch'] <= epoch]
        if later := [metrics for metrics in lines if metrics['epoch'] > epoch]:
            aside = self.path / SET_ASIDE / 'metrics.log'  # As .jsonl, `--data .` would take it for data.
            with replacing(aside) as file:
                file.write(aside.read_bytes() if aside.exists() else b'')
                file.writelines(map(_line, later))
        if len(kept) < epoch:
            warnings.warn(
                f'{self.metrics} has lost {epoch - len(kept)} of its {epoch} epochs. Training is unaffected, '
                'but reports, goals and early stopping go by the rest.',
                stacklevel=1,
            )
        self.write_metrics(kept)
        return kept

    def write_metrics(self, epochs: list[dict[str, Any]]) -> None:
        with replacing(self.metrics) as file:
            file.writelines(map(_line, epochs))

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        with self._appending() as file:
            file.write(_line(metrics))

    def sync_metrics(self) -> None:
        """Waits for the disk, so that a power cut cannot leave a checkpoint without its metrics."""
        with self._appending() as file:
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def _appending(self) -> Iterator[IO[bytes]]:
        try:
            with self.metrics.open('ab') as file:
                yield file
        except OSError as error:
            raise UsageError(
                f'Cannot write {self.metrics}: {error.strerror}. What was saved is unchanged.'
            ) from error


def _line(metrics: dict[str, Any]) -> bytes:
    strict = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
    return json.dumps(strict).encode() + b'\n'
