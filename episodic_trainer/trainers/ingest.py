"""Taking episodes into a trainer's buffers."""

import dataclasses
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.hooks import HookGroup
from episodic_trainer.core.protocols import ReplayStore
from episodic_trainer.replay.buffer import HierarchicalReplayBuffer
from episodic_trainer.replay.row_layout import RowMismatchError
from episodic_trainer.trainers.levels import Level, bucket_of, is_held_out
from episodic_trainer.trainers.row_maker import RowMaker, prepared


@dataclasses.dataclass
class Ingest:
    """Stores all of an episode's rows or, after an error, none, with the hooks back as they were.

    Attributes:
        row_maker: Makes the rows.
        prepare: The hooks that rewrite an episode first, or `None`s.
        levels: They name its bucket.
        validation_fraction: About this share of episodes is held out.
        demonstrations: The rows that these will share batches with.
    """

    row_maker: RowMaker
    prepare: list[Any]
    levels: tuple[Level, ...]
    validation_fraction: float = 0.0
    demonstrations: HierarchicalReplayBuffer | None = None

    def __post_init__(self) -> None:
        self._hooks = HookGroup([*self.row_maker.functions, *self.prepare, *self.levels])

    def add(self, episode: Any, training: ReplayStore, validation: ReplayStore) -> None:
        """Adds the episode to one of the two stores. All that `prepare` makes of it goes to the same."""
        before = self._hooks.get_state() if self._hooks.holders else None
        try:
            additions, held_out = self._make_rows(episode, training.capacity)
            if additions:
                self._store(additions, validation if held_out else training)
        except Exception:
            if before is not None:
                self._hooks.set_state(before)
            raise

    def _make_rows(self, episode: Any, capacity: int) -> tuple[list[Any], bool]:
        """Returns the argument of `add_all`, and whether the episode is held out."""
        additions: list[Any] = []
        held_out = False
        for each in prepared(episode, self.prepare):
            bucket = bucket_of(each, self.levels) if self.levels else []
            rows = self.row_maker.read(each)
            if self.validation_fraction and not additions:
                held_out = is_held_out(rows, self.validation_fraction)
            rows = self.row_maker.finish(rows)
            if rows.valid is not None and rows.valid.ndim == 2 and rows.valid.shape[1] > capacity:
                raise UsageError(
                    f'A window of {rows.valid.shape[1]} steps is longer than the replay_buffer_capacity of '
                    f'{capacity}. Raise the capacity, or shorten the windows.'
                )
            additions.append((vars(rows), bucket))
        return additions, held_out

    def _store(self, additions: list[Any], store: ReplayStore) -> None:
        try:
            if self.demonstrations is not None and not store.n_added:
                self.demonstrations.check(additions[0][0])
            store.add_all(additions)
        except RowMismatchError as error:
            raise UsageError(
                f'{error} The first episode, demonstration or restored trainer fixes which masks, weights '
                'and extras rows have, and their shapes and dtypes: make the functions give the same every '
                'time.'
            ) from None
