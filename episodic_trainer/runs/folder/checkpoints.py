"""A run's `checkpoints/`: `epoch-N.ckpt` to resume from, and `best-N.ckpt` with the networks alone."""

import contextlib
import itertools
import pathlib
import re
import shutil
import warnings
from typing import Any

from episodic_trainer.core.errors import DataError
from episodic_trainer.support.archive import read_archive, replacing, write_archive
from episodic_trainer.support.versions import VersionError

KIND = 'checkpoint'
FOLDER, SET_ASIDE = 'checkpoints', 'set_aside'


def epoch_of(path: pathlib.Path) -> int:
    """Returns the epoch after which a checkpoint was taken."""
    return int(path.stem.partition('-')[2])


class Checkpoints:
    """Reads, writes and prunes the checkpoints in a run's folder, by default those in its `checkpoints/`."""

    def __init__(self, run_dir: pathlib.Path, folder: str = FOLDER) -> None:
        self._run_dir, self._folder = run_dir, run_dir / folder
        self._first_mark = self._folder / '.none-yet'
        self._damaged: set[pathlib.Path] = set()

    def files(self, prefix: str = 'epoch') -> list[pathlib.Path]:
        """Returns the files of one kind, newest first."""
        files = [each for each in self._folder.glob('*') if re.fullmatch(rf'{prefix}-\d+\.ckpt', each.name)]
        return sorted(files, key=epoch_of, reverse=True)

    @property
    def awaits_first(self) -> bool:
        """Whether a run has begun here that has yet to save, as opposed to one that has lost its files."""
        return self._first_mark.exists() and not self.files()

    def read(self, part: tuple[str, ...] = (), *, best: bool = False) -> Any:
        """Returns the newest checkpoint to resume from that is whole, or that part of it; or the best."""
        if best and self.files() and not self.files('best'):
            raise DataError(f'{self._run_dir} has kept no best network. Use the latest.')
        return self._read_first(self.files('best')[:1] if best else self.files(), part)

    def read_latest(self, part: tuple[str, ...]) -> Any:
        """Is `read` for a part that the best checkpoints have too, which stand in if no other is whole."""
        return self._read_first([*self.files(), *self.files('best')], part)

    def _read_first(self, files: list[pathlib.Path], part: tuple[str, ...]) -> Any:
        errors: dict[pathlib.Path, DataError] = {}
        for path in files:
            try:
                state = read_archive(path, KIND, part)
            except VersionError:
                raise
            except DataError as error:
                errors[path] = error
                continue
            self._damaged.update(errors)
            for damage in errors.values():
                warnings.warn(f'{damage}. Using the checkpoint before it, {path.name}.', stacklevel=1)
            return state
        if errors:
            raise DataError('\n'.join(f'{error}.' for error in errors.values()))
        is_run = (self._run_dir / 'config.gin').exists()
        raise DataError(
            f'{self._run_dir} {"has no checkpoint yet" if is_run else "is not a run folder"}. Give the '
            "output folder of a run that has finished an epoch. A sweep's are in its trials/ID/seed-N."
        )

    def is_whole(self, path: pathlib.Path) -> bool:
        """Says whether the networks in a checkpoint can be read."""
        try:
            return bool(read_archive(path, KIND, ('networks',)))
        except DataError:
            return False

    def _best_until(self, epoch: int) -> pathlib.Path | None:
        return next((each for each in self.files('best') if epoch_of(each) <= epoch), None)

    def roll_back(self, epoch: int) -> None:
        """Sets aside the damaged checkpoints and those of later epochs, and removes half-written files."""
        for path in [*self.files(), *self.files('best')]:
            if path in self._damaged or epoch_of(path) > epoch:
                self._set_aside(path)
        self._damaged.clear()
        for path in self._folder.glob('.*.partial'):
            path.unlink()
        if self.files():
            self._first_mark.unlink(missing_ok=True)
        else:
            with replacing(self._first_mark):
                pass

    def _set_aside(self, path: pathlib.Path) -> None:
        folder = self._run_dir / SET_ASIDE
        folder.mkdir(exist_ok=True)
        names = itertools.chain([path.name], (f'{path.stem}-{n}{path.suffix}' for n in itertools.count(2)))
        shutil.move(path, next(folder / name for name in names if not (folder / name).exists()))

    def write(self, state: dict[str, Any], best: dict[str, Any] | None, keep: int) -> None:
        """Saves a new best, if there is one, and then `state`. Only then does it remove older files."""
        if best is not None:
            self._write('best', best)
        self._write('epoch', state)
        self._first_mark.unlink(missing_ok=True)
        kept = self.files()[:keep]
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

    def _write(self, prefix: str, state: dict[str, Any]) -> None:
        write_archive(self._folder / f'{prefix}-{state["epoch"]:06d}.ckpt', KIND, state)
