"""Saving and restoring the parts of a run, as often as it can afford."""

import copy
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.hooks import HookGroup, state_holder, state_holders
from episodic_trainer.core.protocols import Stateful
from episodic_trainer.replay.storage import unjoined_rows
from episodic_trainer.runs.folder.checkpoints import RowCost
from episodic_trainer.runs.folder.run_folder import RunFolder

_BEST_KEEPS = ('settings', 'position')  # What playing its networks needs of the run's progress.
_FREE_SECONDS = 0.25
_ASSUMED_BYTES_PER_SECOND = 2.5e8  # Until a save has been timed.
_LEAST_TIMED_BYTES = 1 << 24  # The time for fewer is mostly that of waiting for the disk once.


class SaveTime:
    """Foresees how long a save will take: a fixed time, and that for the rows of the epochs that it covers.

    Attributes:
        latest: The seconds that the latest took.
    """

    def __init__(self) -> None:
        self._bytes_per_second = _ASSUMED_BYTES_PER_SECOND
        self.latest: float | None = None

    def note(self, seconds: float, rows: RowCost, n_epochs: int) -> None:
        """Learns from a save of so many epochs."""
        if rows.n_written >= _LEAST_TIMED_BYTES and rows.seconds:
            self._bytes_per_second = rows.n_written / rows.seconds
        self.latest, self._fixed = seconds, max(0, seconds - rows.n_written / self._bytes_per_second)
        self._bytes_per_epoch, self._most_bytes = rows.n_written / n_epochs, rows.n_needed

    def expected(self, n_epochs: int) -> float:
        """Returns the seconds for a save of so many epochs, once one has been noted."""
        return self._fixed + min(n_epochs * self._bytes_per_epoch, self._most_bytes) / self._bytes_per_second


class Checkpointer:
    """Writes checkpoints so that all of them together take at most a share of the run's time.

    Args:
        hooks: The user's functions by name. Everything with state inside them is saved.
        keep, share: `Run`'s `keep_checkpoints` and `checkpoint_share`.

    Attributes:
        saved_epoch: That of the latest checkpoint.
    """

    def __init__(
        self,
        folder: RunFolder,
        networks: Mapping[str, Stateful],
        trainers: Mapping[str, Stateful],
        hooks: Mapping[str, Any],
        keep: int,
        share: float,
    ) -> None:
        self._folder = folder
        self._parts = {'networks': networks, 'trainers': trainers, 'hooks': _named_holders(hooks)}
        self._keep = check_count('keep_checkpoints', keep)
        self._share = check_range('checkpoint_share', share, 0, 1)
        self.saved_epoch = 0

    def start(self) -> dict[str, Any]:
        """Starts the clock, and returns the state to resume from; `{}` if there is none."""
        self._started, self._seconds_spent = time.perf_counter(), 0.0
        self._save_time, self._n_epochs = SaveTime(), 1  # The epochs that a save would cover.
        self._unsaved_best: dict[str, Any] | None = None
        return self._folder.state_to_resume()

    def restore(self, state: dict[str, Any]) -> None:
        """Sets the parts' states. A hook that is new stays as it is."""
        if set(state['networks']) != set(self._parts['networks']):
            raise UsageError(f'{self._folder.path} holds a run of other networks: {list(state["networks"])}.')
        saved = state | {'hooks': copy.deepcopy(state.get('hooks', {}))}  # A file's arrays are read-only.
        for kind, parts in self._parts.items():
            for name, part in parts.items():
                if name in saved[kind]:
                    part.set_state(saved[kind][name])
        self.saved_epoch = state['epoch']

    def note_best(self, epoch: int, states: dict[str, Any] | None = None, **progress: Any) -> None:
        """Takes the networks' `states`, by default those of now, to write as the best with the next save.

        `progress` is what will have moved on by then.
        """
        self._unsaved_best = {'epoch': epoch, 'networks': states or self._states('networks'), **progress}

    def save(self, progress: dict[str, Any], is_required: bool) -> None:
        """Writes the run's `progress` with the parts' states, if that is required or there is time."""
        if not (is_required or self._is_affordable()):
            self._n_epochs += 1
            return
        start = time.perf_counter()
        self._folder.sync_metrics()
        state = progress | {kind: self._states(kind) for kind in self._parts}
        best = self._unsaved_best and {key: progress[key] for key in _BEST_KEEPS} | self._unsaved_best
        rows = self._folder.checkpoints.write(state, best, self._keep)
        self.saved_epoch, self._unsaved_best = progress['epoch'], None
        seconds = time.perf_counter() - start
        self._save_time.note(seconds, rows, self._n_epochs)
        self._seconds_spent, self._n_epochs = self._seconds_spent + seconds, 1

    @property
    def seconds_per_save(self) -> float:
        """How long a save would take now. Before any, that is a guess from the size of the states."""
        if self._save_time.latest is None:
            states = {kind: self._states(kind) for kind in self._parts}
            rows = RowCost(*self._folder.checkpoints.rows.count_bytes(states), seconds=0)
            n_bytes = sum(leaf.nbytes for leaf in pytree.leaves(states) if isinstance(leaf, np.ndarray))
            n_written = max(0, n_bytes - rows.n_needed) + rows.n_written
            self._save_time.note(n_written / _ASSUMED_BYTES_PER_SECOND, rows, self._n_epochs)
        return self._save_time.expected(self._n_epochs)

    def _is_affordable(self) -> bool:
        if self._share == 1:
            return True
        allowance = max(_FREE_SECONDS, self._share * (time.perf_counter() - self._started))
        seconds = self.seconds_per_save
        # Time for the last checkpoint, which is always written, is set aside from the start.
        return self._seconds_spent + seconds + min(seconds, self._save_time.latest or 0) <= allowance

    def _states(self, kind: str) -> dict[str, Any]:
        with unjoined_rows():
            return {name: part.get_state() for name, part in self._parts[kind].items()}


def _named_holders(hooks: Mapping[str, Any]) -> dict[str, Stateful]:
    """Gives a hook's name to its outermost holder of state, and numbers those inside that."""
    named = {}
    for name, hook in hooks.items():
        if (outermost := state_holder(hook)) is None:
            continue
        named[name] = outermost
        covered = [outermost, *outermost.holders] if isinstance(outermost, HookGroup) else [outermost]
        inner = [each for each in state_holders(hook) if id(each) not in map(id, covered)]
        named |= {f'{name} inner {number}': each for number, each in enumerate(inner, 1)}
    return named
