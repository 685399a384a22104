"""A run's `checkpoints/`: `epoch-N.ckpt` and `rows/` to resume from, and `best-N.ckpt` with networks only."""

import contextlib
import itertools
import pathlib
import re
import shutil
import time
import warnings
from typing import Any, NamedTuple

from episodic_trainer.core.errors import DataError
from episodic_trainer.runs.folder.row_files import RowFiles
from episodic_trainer.support.archive import read_archive, replacing, write_archive
from episodic_trainer.support.versions import VersionError

KIND = 'checkpoint'
FOLDER, SET_ASIDE, ROWS = 'checkpoints', 'set_aside', 'rows'


class RowCost(NamedTuple):
    """The bytes that a save wrote to `rows/`, all those that it needs there, and the time that it took."""

    n_written: float
    n_needed: float
    seconds: float


def epoch_of(path: pathlib.Path) -> int:
    """Returns the epoch after which a checkpoint was taken."""
    return int(path.stem.partition('-')[2])


def _sentence(error: DataError) -> str:
    return f'{str(error).removesuffix(".")}.'


class Checkpoints:
    """Reads, writes and prunes the checkpoints in a run's folder, by default those in its `checkpoints/`."""

    def __init__(self, run_dir: pathlib.Path, folder: str = FOLDER) -> None:
        self._run_dir, self._folder = run_dir, run_dir / folder
        self._first_mark = self._folder / '.none-yet'
        self._damaged: set[pathlib.Path] = set()
        self.rows = RowFiles(self._folder / ROWS)
        self._row_files: dict[pathlib.Path, list[str]] = {}  # Those that each checkpoint is known to need.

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
                state = self._with_rows(path, read_archive(path, KIND, part))
            except VersionError:
                raise
            except DataError as error:
                errors[path] = error
                continue
            self._damaged.update(errors)
            if not part and path.name.startswith('epoch'):
                self._row_files = {path: state.pop('row_files', [])}
            for damage in map(_sentence, errors.values()):
                warnings.warn(f'{damage} Using the checkpoint before it, {path.name}.', stacklevel=1)
            return state
        if errors:
            raise DataError('\n'.join(map(_sentence, errors.values())))
        is_run = (self._run_dir / 'config.gin').exists()
        raise DataError(
            f'{self._run_dir} {"has no checkpoint yet" if is_run else "is not a run folder"}. Give the '
            "output folder of a run that has finished an epoch. A sweep's are in its trials/ID/seed-N."
        )

    def _with_rows(self, path: pathlib.Path, state: Any) -> Any:
        try:
            return self.rows.read(state)
        except DataError as error:
            raise type(error)(f"{path} has its networks, but not its buffer's rows. {error}") from error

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
        files = self.files()
        for path in [*files, *self.files('best')]:
            if path in self._damaged or epoch_of(path) > epoch:
                self._set_aside(path, self._run_dir / SET_ASIDE)
        self._damaged.clear()
        are_all_left = self.files() == files
        for path in self._unneeded_rows():
            if are_all_left or path.suffix == '.partial':
                path.unlink()
            else:
                self._set_aside(path, self._run_dir / SET_ASIDE / ROWS)
        for path in self._folder.glob('.*.partial'):
            path.unlink()
        if self.files():
            self._first_mark.unlink(missing_ok=True)
        else:
            with replacing(self._first_mark):
                pass

    def _unneeded_rows(self) -> list[pathlib.Path]:
        if not (names := set(self.rows.sizes())):
            return []
        known, self._row_files = self._row_files, {}
        for path in self.files():
            with contextlib.suppress(DataError):  # It lists none, or is damaged and so of no use.
                known[path] = known[path] if path in known else read_archive(path, KIND, ('row_files',))
            self._row_files[path] = known.get(path, [])
            names.difference_update(self._row_files[path])
        return [self._folder / ROWS / name for name in sorted(names)]

    def _set_aside(self, path: pathlib.Path, folder: pathlib.Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        names = itertools.chain([path.name], (f'{path.stem}-{n}{path.suffix}' for n in itertools.count(2)))
        shutil.move(path, next(folder / name for name in names if not (folder / name).exists()))

    def write(self, state: dict[str, Any], best: dict[str, Any] | None, keep: int) -> RowCost:
        """Saves the new rows, any new best, and then `state`. Only then does it remove older files."""
        start = time.perf_counter()
        state, n_written, n_needed = self.rows.write(state)
        cost = RowCost(n_written, n_needed, time.perf_counter() - start)
        if best is not None:
            self._write('best', best)
        self._row_files[self._write('epoch', state)] = state.get('row_files', [])
        self._first_mark.unlink(missing_ok=True)
        kept = self.files()[:keep]
        # A run that falls back to an older checkpoint needs the best of that time.
        needed = {*kept, *(self._best_until(epoch_of(each)) for each in kept)}
        for old in {*self.files(), *self.files('best')} - needed:
            old.unlink()
        for old in self._unneeded_rows():
            old.unlink()
        return cost

    def kept_networks(self, until: int) -> dict[int, dict[str, Any]]:
        """Returns the networks' states of each epoch up to `until` that some whole file still holds."""
        networks = {}
        for path in [*self.files(), *self.files('best')]:
            if epoch_of(path) <= until:
                with contextlib.suppress(DataError):
                    networks[epoch_of(path)] = read_archive(path, KIND, ('networks',))
        return networks

    def _write(self, prefix: str, state: dict[str, Any]) -> pathlib.Path:
        write_archive(path := self._folder / f'{prefix}-{state["epoch"]:06d}.ckpt', KIND, state)
        return path
