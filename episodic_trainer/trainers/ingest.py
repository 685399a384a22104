"""Taking episodes in: into which bucket their rows go, and whether to training or to validation."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.episodes import is_held_out
from episodic_trainer.core.errors import UsageError, function_name, suggestion
from episodic_trainer.core.hooks import HookGroup
from episodic_trainer.core.protocols import ReplayStore
from episodic_trainer.functions.episode_fields import solved
from episodic_trainer.replay.buffer import ColumnAdder, HierarchicalReplayBuffer, column_adder
from episodic_trainer.replay.hierarchy import PLAIN_KEYS, bucket_key
from episodic_trainer.replay.row_layout import RowMismatchError
from episodic_trainer.support.held_signals import held_signals
from episodic_trainer.trainers.row_maker import RowMaker, prepared

Level: TypeAlias = str | Callable[[Any], Hashable]
"""An attribute of the episode, a key of its `info`, or a function of it."""


@dataclasses.dataclass
class Ingest:
    """Stores all of an episode's rows or, after an error, none, with the hooks back as they were.

    Attributes:
        row_maker: Makes the rows.
        prepare: The hooks that rewrite an episode first, or `None`s.
        levels: They name its bucket.
        validation_fraction: About this share of episodes is held out, unless their files say which.
        demonstrations: The rows that these will share batches with.
        is_noting: Whether the stores, which must then be buffers, note the rows in their `origins`.
    """

    row_maker: RowMaker
    prepare: list[Any]
    levels: tuple[Level, ...]
    validation_fraction: float = 0.0
    demonstrations: HierarchicalReplayBuffer | None = None
    is_noting: bool = False

    def __post_init__(self) -> None:
        self.functions = [*self.row_maker.functions, *self.prepare]
        self._hooks = HookGroup([*self.functions, *self.levels])
        self._adder_store: ReplayStore | None = None
        self._adder: ColumnAdder | None = None

    def stacks(self, episode: Any) -> list[Any]:
        """Returns the stacks of rows that `add` would store."""
        maker = self.row_maker
        return [vars(maker.finish(maker.read(each))) for each in prepared(episode, self.prepare)]

    def add(self, episode: Any, training: ReplayStore, validation: ReplayStore) -> None:
        """Adds the episode to one of the two stores. All that `prepare` makes of it goes to the same."""
        if not self._hooks.holders:
            self._add(episode, training, validation)
            return
        with held_signals:  # So that the hooks count the episode only if the store has it.
            before = self._hooks.get_state()
            try:
                self._add(episode, training, validation)
            except BaseException:
                self._hooks.set_state(before)
                raise

    def _add(self, episode: Any, training: ReplayStore, validation: ReplayStore) -> None:
        episodes = prepared(episode, self.prepare)
        additions: list[Any] = []
        store, capacity = training, training.capacity
        for each in episodes:
            bucket = [_key(each, level) for level in self.levels] if self.levels else []
            results: dict[int, Any] = {}
            is_plain = store is self._adder_store and len(episodes) == 1 and not self.is_noting
            if is_plain and self._adder and (columns := self.row_maker.columns(each, results)):
                if not self._adder(columns, bucket):
                    self._adder_store = None
                return
            rows = self.row_maker.read(each, results)
            if self.validation_fraction and not additions:
                stated = is_held_out(episode)
                if falls_to_validation(rows, self.validation_fraction) if stated is None else stated:
                    store = validation
            rows = self.row_maker.finish(rows)
            if rows.valid is not None and rows.valid.ndim == 2 and rows.valid.shape[1] > capacity:
                raise UsageError(
                    f'A window of {rows.valid.shape[1]} steps is longer than the replay_buffer_capacity of '
                    f'{capacity}. Raise the capacity, or shorten the windows.'
                )
            additions.append((vars(rows), bucket))
        if not additions:
            return
        try:
            if self.demonstrations is not None and not store.n_added:
                self.demonstrations.check(additions[0][0])
            if self.is_noting:
                _add_and_note(store, additions)
            else:
                store.add_all(additions)
        except RowMismatchError as error:
            raise UsageError(
                f'{error} The first episode, demonstration or restored trainer fixes which masks, weights '
                'and extras rows have, and their shapes and dtypes: make the functions give the same every '
                'time.'
            ) from None
        signature = self.row_maker.column_signature
        if store is not self._adder_store and signature and not self.validation_fraction:
            self._adder_store, self._adder = store, column_adder(store, signature)


def _add_and_note(buffer: Any, additions: list[Any]) -> None:
    first = buffer.n_added
    buffer.add_all(additions)
    digest = buffer.origins.digest([stacked for stacked, _ in additions])
    buffer.origins.unproven.append([first, buffer.n_added, digest])


def check_levels(levels: Sequence[Level] | Level | None) -> tuple[Level, ...]:
    """Returns the levels as a tuple; one level may be given bare."""
    listed = tuple(levels) if isinstance(levels, list | tuple) else () if levels is None else (levels,)
    if not all(isinstance(level, str) or callable(level) for level in listed):
        raise UsageError(
            f'replay_buffer_sampling_hierarchy must list names or functions, but it is {levels!r}.'
        )
    return listed


def _key(episode: Any, level: Level) -> Hashable:
    """Returns the episode's key at one level of the hierarchy."""
    if not isinstance(level, str):
        key = level(episode)
    elif (key := getattr(episode, level, None)) is not None:
        key = bool(key) if level == 'solved' else key
    elif level in (info := getattr(episode, 'info', None) or {}):
        key = info[level]
    elif level == 'solved':
        key = solved(episode)
    elif not hasattr(episode, level):
        raise UsageError(
            f'The hierarchy level {level!r} is neither an attribute of the episode nor a key of its info, '
            f'which has {list(info)}.{suggestion(level, [*map(str, info), *dir(episode)])}'
        )
    if type(key) in PLAIN_KEYS:
        return key
    return bucket_key(key, f'The level {level if isinstance(level, str) else function_name(level)!r}')


def falls_to_validation(rows: Batch, fraction: float) -> bool:
    """Decides by content alone, so that neither a restart, a seed nor the order of episodes moves one."""
    digest = hashlib.sha256()
    for leaf in pytree.leaves((rows.input, rows.target)):
        digest.update(np.ascontiguousarray(leaf).data)
    return int.from_bytes(digest.digest()[:8]) < fraction * 2**64
