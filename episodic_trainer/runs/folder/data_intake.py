"""Giving a run's trainers each stored episode once, however its files grow, move or are saved again."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import os
import pathlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, UsageError, counted
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.io.folders import ZARR_MARKS
from episodic_trainer.formats.lerobot.folder import INFO as LEROBOT_INFO
from episodic_trainer.runs.folder.checkpoints import Checkpoints
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.support.archive import Path
from episodic_trainer.trainers.file_rows import FileRows

_STAND_INS = ('metadata.json', 'dataset_info.json', LEROBOT_INFO, *ZARR_MARKS)
"""Each stands for the whole folder from which it has this path."""


@dataclasses.dataclass
class DataIntake:
    """A run's `fill_fn`, which keeps a fingerprint of each episode that it has taken from files.

    Attributes:
        read: Starts a pass over all the episodes.
        dataset: Their files, unless a function makes them.
        limit: The most episodes to take.
        is_only_source: Whether no agent adds episodes, so that the buffer must never evict any.
        is_read_elsewhere: Whether they are demonstrations, which a trainer takes when it is made.
    """

    read: Callable[[], Iterator[Episode]]
    dataset: Dataset | None
    limit: int | None
    is_only_source: bool
    is_read_elsewhere: bool

    def __post_init__(self) -> None:
        self._taken: list[int] | None = None
        self._stamps: dict[str, str] = {}
        self._new: list[int] = []
        self._way_on = ''

    def __call__(self, trainer: Any) -> None:
        if self.dataset is not None:
            self._taken, self._stamps = [], _stamps(self.dataset)
        for number, each in enumerate(_as_list(trainer)):
            self._take(each, None, is_noted=not number)

    def file_rows(self, trainer: Any) -> FileRows:
        """Returns the trainer's way from these episodes to rows."""
        return trainer.demonstration_rows if self.is_read_elsewhere else trainer.file_rows

    def _chosen(self, indices: list[int] | None) -> Iterator[tuple[int, Episode]]:
        """Yields the episodes at `indices`, or else all up to the limit, each after its index."""
        wanted = set(indices or ())
        for pair in enumerate(itertools.islice(self.read(), indices[-1] + 1 if indices else self.limit)):
            if not indices or pair[0] in wanted:
                yield pair

    def _take(self, trainer: Any, indices: list[int] | None, is_noted: bool) -> None:
        if self.dataset is None:
            self._add(trainer, self._chosen(indices), is_noted)
            return
        with self.file_rows(trainer).noting():
            self._add(trainer, self._chosen(indices), is_noted)
        again = (episode for _, episode in self._chosen(indices))
        self.file_rows(trainer).prove(again, were_added_as_read=not self.is_read_elsewhere)

    def _add(self, trainer: Any, episodes: Iterator[tuple[int, Episode]], is_noted: bool) -> None:
        buffers = (trainer.replay_buffer, trainer.validation_buffer)
        must_fit = self.is_only_source or not any(buffer.n_added for buffer in buffers)
        for index, episode in episodes:
            if is_noted and self._taken is not None:
                self._taken.append(episode_fingerprint(episode))
            if self.is_read_elsewhere:
                continue
            try:
                trainer.add_episode(episode)
            except UsageError as error:
                source = self.dataset.path if self.dataset else 'the data'
                raise UsageError(f'Episode {index} of {source}: {error}') from None
            if must_fit and any(buffer.n_added > len(buffer) for buffer in buffers):
                raise UsageError(
                    f'The data has more rows than the replay_buffer_capacity of {buffers[0].capacity}, so '
                    'some would never be trained on. Raise SupervisedTrainer.replay_buffer_capacity; without '
                    'an agent, it fits the data if left unset. If memory is short, set '
                    "replay_buffer_directory, or replay_buffer_compression='lz4'; or use fewer episodes with "
                    'Experiment.max_data_episodes.'
                )

    def record(self) -> dict[str, Any]:
        """Returns what a checkpoint holds about the data, which is nothing if it has no files."""
        if self._taken is None:
            return {}
        return {'data': {'episodes': np.array(self._taken, np.uint64), 'stamps': self._stamps}}

    def compare(self, state: dict[str, Any], way_on: str) -> None:
        """Begins a resume from the checkpoint `state`, by refusing data that has done more than grow."""
        self._way_on, self._new = way_on, []
        if 'data' not in state:
            return
        if self.dataset is None:
            raise UsageError(f'The run has read its data from files, and not from a function.\n{way_on}')
        self._taken, self._stamps = state['data']['episodes'].tolist(), state['data']['stamps']
        if (stamps := _stamps(self.dataset)) != self._stamps:
            with self._advising():
                self._new = self._find_new(stamps)

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise DataError(f'{error}\n{self._way_on}') from None

    def refilled(self, trainer: Any, state: dict[str, Any]) -> dict[str, Any]:
        """Returns a trainer's saved state with the rows that it leaves out, after `compare`."""
        taken = set(self._taken or ())

        def episodes() -> Iterator[Episode]:
            yield from (episode for episode in self.read() if episode_fingerprint(episode) in taken)

        with self._advising():
            return self.file_rows(trainer).refilled(state, episodes())

    def resume(self, trainer: Any, state: dict[str, Any], n_played: int) -> tuple[int, int]:
        """Adds the episodes that the checkpoint `state` lacks, and returns their count before and after.

        Args:
            trainer: The restored one, or a dict of several.
            state: The checkpoint.
            n_played: How many episodes the run's agent has added.
        """
        if self.dataset is None:
            return 0, 0
        stamps = _stamps(self.dataset)
        if 'data' not in state:
            self._adopt(_as_list(trainer)[0].statistics()['episodes'] - n_played, stamps)
            return 0, 0
        with self._advising():
            for number, each in enumerate(_as_list(trainer) if self._new else ()):
                self._take(each, self._new, is_noted=not number)
        self._stamps, n_before = stamps, len(state['data']['episodes'])
        return n_before, n_before + len(self._new)

    def _find_new(self, stamps: dict[str, str]) -> list[int]:
        """Returns the indices of the episodes that are not yet taken. All that were must still be there."""
        unseen, new = collections.Counter(self._taken), []
        for index, episode in enumerate(self.read()):
            if unseen[fingerprint := episode_fingerprint(episode)]:
                unseen[fingerprint] -= 1
            else:
                new.append(index)
        n_taken, files = len(self._taken or ()), _differing_files(self._stamps, stamps)
        if unseen.total():
            raise DataError(
                f'The data has changed: it has lost or altered {unseen.total()} of the '
                f'{counted(n_taken, "episode")} that the run has trained on, and has {len(new)} that it has '
                f'not seen. {files}'
            )
        room = len(new) if self.limit is None else self.limit - n_taken
        if new and room and self.is_read_elsewhere:
            raise DataError(
                f'The data has {counted(len(new), "new episode")}, but a run cannot add to its '
                f'demonstrations. {files}'
            )
        if len(new) > room and stamps.keys() - self._stamps.keys():
            warnings.warn(
                f'Experiment.max_data_episodes leaves out {counted(len(new) - room, "episode")}. {files}',
                stacklevel=1,
            )
        return new[:room]

    def _adopt(self, n_taken: int, stamps: dict[str, str]) -> None:
        """Begins the record of a run of version 0.1, which tells only how many episodes it has taken."""
        found = list(map(episode_fingerprint, itertools.islice(self.read(), self.limit)))
        if self.is_read_elsewhere or len(found) == n_taken:
            self._taken, self._stamps = found, stamps
            return
        warnings.warn(
            f'The data has {counted(len(found), "episode")}, but the run took {n_taken}, and has no record '
            f'of which. It goes on with those alone. {self._way_on}',
            stacklevel=1,
        )


@dataclasses.dataclass
class WithoutFileRows:
    """A trainer as a run's checkpoints hold it."""

    trainer: Any
    intake: DataIntake

    def get_state(self) -> dict[str, Any]:
        return self.trainer.get_state(leaving_out=self.intake.file_rows(self.trainer))

    def set_state(self, state: dict[str, Any]) -> None:
        self.trainer.set_state(self.intake.refilled(self.trainer, state))


@contextlib.contextmanager
def explaining_new_data(
    output_dir: Path | None, find_dataset: Callable[[], Dataset | None]
) -> Iterator[None]:
    """Adds to a reader's error the files that have changed since the run read them, and the way on."""
    try:
        yield
    except DataError as error:
        if output_dir is None:
            raise
        if not (files := changed_files((folder := RunFolder(output_dir)).checkpoints, find_dataset)):
            raise
        raise DataError(f'{error}\nThe data has changed. {files}\n{folder.fresh_start_on_data}') from None


def changed_files(checkpoints: Checkpoints, find_dataset: Callable[[], Dataset | None]) -> str:
    """Says which files differ from those that a run has read; '' if none do, or it has no record."""
    with contextlib.suppress(UsageError):
        before = checkpoints.read(('data', 'stamps'))
        try:
            dataset = find_dataset()
        except UsageError:
            return _differing_files(before, {file: before[file] for file in filter(os.path.exists, before)})
        if dataset is not None:
            return _differing_files(before, _stamps(dataset))
    return ''


def _as_list(trainer: Any) -> list[Any]:
    return list(trainer.values()) if isinstance(trainer, dict) else [trainer]


def episode_fingerprint(episode: Episode) -> int:
    """Returns 64 bits that depend on the steps and outcome. Checkpoints hold them, so never change them."""
    steps, digest = episode.transition_batch, hashlib.sha256()
    fields = [steps.observation, steps.action, steps.reward, steps.done, steps.agent_info, steps.discount]
    fields += [pytree.take(steps.next_observation, slice(-1, None)), bool(episode.solved)]
    for leaf in pytree.leaves([field for field in fields if field is not None]):
        rows = np.asarray(leaf)
        if rows.dtype.kind not in 'biuf':
            digest.update(ascii(rows.tolist()).encode())
        else:  # A new file can turn a table's column of whole numbers into floats.
            digest.update(np.ascontiguousarray(rows, None if rows.dtype.itemsize == 1 else np.float64).data)
    return int.from_bytes(digest.digest()[:8])


def every_file(dataset: Dataset) -> Iterator[pathlib.Path]:
    """Yields the files by which a dataset was found, or in place of a sidecar, all that it stands for."""
    for found in dataset.files:
        roots = [found.parents[name.count('/')] for name in _STAND_INS if found.match(name)]
        yield from sorted(filter(os.path.isfile, roots[0].rglob('*'))) if roots else [found]


def stamp(file: Path) -> str:
    """Returns a text that any write to the file changes. While it matches, the file need not be read."""
    status = os.stat(file)
    return f'{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}'


def _stamps(dataset: Dataset) -> dict[str, str]:
    return {os.path.abspath(file): stamp(file) for file in every_file(dataset)}


def _differing_files(before: dict[str, str], after: dict[str, str]) -> str:
    groups = {
        'Written to since': [file for file in before if after.get(file, before[file]) != before[file]],
        'Gone': [file for file in before if file not in after],
        'New': [file for file in after if file not in before],
    }
    return ' '.join(
        f'{title}: {", ".join(files[:5])}{f" and {len(files) - 5} more" * (len(files) > 5)}.'
        for title, files in groups.items()
        if files
    )
