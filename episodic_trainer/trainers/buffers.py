"""Lets the trainer treat alike its own buffer, one that it is given, and a service that others add to."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from episodic_trainer.data.batches import Batch
from episodic_trainer.data.errors import UsageError
from episodic_trainer.data.pytree import PyTree
from episodic_trainer.replay.buffer import HierarchicalReplayBuffer
from episodic_trainer.replay.service import ReplayService
from episodic_trainer.trainers.drawing import scan, scan_length

Buffer: TypeAlias = HierarchicalReplayBuffer | ReplayService


def check_given_buffer(buffer: Any, depth: int, **options: tuple[Any, Any]) -> None:
    """Refuses a buffer that does not fit the trainer's `options`, each a value and its default."""
    if not isinstance(buffer, Buffer):
        raise UsageError(
            f'replay_buffer must be a replay buffer or a ReplayService, but it is {buffer!r:.80}. In gin: '
            '@ReplayService().'
        )
    if buffer.hierarchy_depth != depth:
        raise UsageError(
            f'The replay_buffer has a hierarchy_depth of {buffer.hierarchy_depth}, but '
            f'replay_buffer_sampling_hierarchy names {depth} levels. Make the two equal.'
        )
    for name, (value, default) in options.items():
        own = name.removeprefix('replay_buffer_')
        if value not in (default, getattr(buffer, own, default)):
            raise UsageError(
                f'{name}={value!r} is for a buffer that the trainer makes, but it was given a replay_buffer. '
                f'Leave it at {default!r}, and give {own} to the {type(buffer).__name__} instead.'
            )


def add_all(buffer: Buffer, additions: list[tuple[PyTree, Any]]) -> None:
    """Adds all the `(rows, buckets)` pairs, or none."""
    if isinstance(buffer, ReplayService):
        buffer.add_all(additions)
        return
    if len(additions) > 1:
        buffer.check(*(rows for rows, _ in additions))
    for addition in additions:
        buffer.add(*addition)


def row_counts(buffer: Buffer) -> tuple[int, int]:
    """Returns the rows held and the rows ever added, of one instant."""
    if isinstance(buffer, ReplayService):
        counts = buffer.statistics()
        return counts['rows'], counts['added']
    return len(buffer), buffer.n_added


def unseen_rows(buffer: Buffer, since: int) -> tuple[int, Iterator[Batch]]:
    """Returns the number of the next row to arrive, and the rows from `since` up to it."""
    if isinstance(buffer, ReplayService):
        n_added, parts = buffer.snapshot(scan_length(buffer.row_bytes), since)
        return n_added, (Batch(**rows) for rows in parts)
    return buffer.n_added, scan(buffer, since)
