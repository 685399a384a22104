"""A run's `checkpoints/`: `epoch-N.ckpt` to resume from, and `best-N.ckpt` with the networks alone."""

import contextlib
import pathlib
import re
import warnings
from typing import Any

from episodic_trainer.core.errors import DataError
from episodic_trainer.support.archive import read_archive, write_archive
from episodic_trainer.support.versions import VersionError

KIND = 'checkpoint'


def is_checkpoint(path: pathlib.Path, prefix: str = 'epoch|best') -> bool:
    """Says whether a file is named as a checkpoint."""
    return bool(re.fullmatch(rf'({prefix})-\d+\.ckpt', path.name))


def epoch_of(path: pathlib.Path) -> int:
    """Returns the epoch after which a checkpoint was taken."""
    return int(path.stem.partition('-')[2])


class Checkpoints:
    """Reads, writes and prunes the checkpoints in a run's folder."""

    def __init__(self, run_dir: pathlib.Path) -> None:
        self._run_dir, self._folder = run_dir, run_dir / 'checkpoints'
        self._damaged: set[pathlib.Path] = set()

    def files(self, prefix: str = 'epoch') -> list[pathlib.Path]:
        """Returns the files of one kind, newest first."""
        files = [each for each in self._folder.glob('*') if is_checkpoint(each, prefix)]
        return sorted(files, key=epoch_of, reverse=True)

    def read(self, part: tuple[str, ...] = (), *, best: bool = False) -> Any:
        """Returns the newest checkpoint that is whole, or that part of it; or else the best."""
        files = self.files()
        if best and files:
            if (path := self._best_until(epoch_of(files[0]))) is None:
                raise DataError(f'{self._run_dir} has kept no best network. Use the latest.')
            return read_archive(path, KIND, part)
        for path in files:
            try:
                return read_archive(path, KIND, part)
            except VersionError:
                raise
            except DataError as error:
                if path == files[-1]:
                    fix = 'No earlier checkpoint is left: restore one from a copy, or train in a new folder.'
                    raise DataError(f'{error}. {fix}') from None
                self._damaged.add(path)
                warnings.warn(f'{error}. Using the checkpoint before it.', stacklevel=1)
        is_run = (self._run_dir / 'config.gin').exists()
        raise DataError(
            f'{self._run_dir} {"has no checkpoint yet" if is_run else "is not a run folder"}. Give the '
            "output folder of a run that has finished an epoch. A sweep's are in its trials/ID/seed-N."
        )

    def _best_until(self, epoch: int) -> pathlib.Path | None:
        return next((each for each in self.files('best') if epoch_of(each) <= epoch), None)

    def roll_back(self, epoch: int) -> None:
        """Removes the best networks of later epochs, and files that a killed process left half-written."""
        later = [each for each in self.files('best') if epoch_of(each) > epoch]
        for path in [*later, *self._folder.glob('.*.partial')]:
            path.unlink()

    def write(self, state: dict[str, Any], best: dict[str, Any] | None, keep: int) -> None:
        """Saves a new best, if there is one, and then `state`. Only then does it remove older files."""
        if best is not None:
            self._write('best', best)
        self._damaged.discard(self._write('epoch', state))
        kept = [each for each in self.files() if each not in self._damaged][:keep]
        # A run that falls back to an older checkpoint needs the best of that time.
        needed = {*kept, *(self._best_until(epoch_of(each)) for each in kept)}
        for old in {*self.files(), *self.files('best')} - needed:
            old.unlink()

    def kept_networks(self, until: int) -> dict[int, dict[str, Any]]:
        """Returns the networks' states of each epoch up to `until` that some whole file still holds."""
        networks = {}
        for path in [*self.files(), *self.files('best')]:
            if epoch_of(path) <= until:
                with contextlib.suppress(DataError):
                    networks[epoch_of(path)] = read_archive(path, KIND, ('networks',))
        return networks

    def _write(self, prefix: str, state: dict[str, Any]) -> pathlib.Path:
        path = self._folder / f'{prefix}-{state["epoch"]:06d}.ckpt'
        write_archive(path, KIND, state)
        return path
