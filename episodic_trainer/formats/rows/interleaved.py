"""Brings together the rows of episodes that are interleaved, as a vector environment logs them."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.rows.blocks import Rows, size_in_bytes


@dataclasses.dataclass
class IdOrder:
    """Watches episode ids go by. If they only ever rise, none comes back, and none need be remembered.

    Attributes:
        rises: Whether they have so far.
        first: The first id.
        last: The latest.
    """

    rises: bool = True
    first: Any = None
    last: Any = None

    def update(self, ids: np.ndarray) -> None:
        for id_ in ids[_run_ends(ids)].tolist():
            if self.first is None:
                self.first = id_
            elif id_rank(id_) < id_rank(self.last):
                self.rises = False
            self.last = id_


def last_rows(blocks: Iterable[Rows]) -> dict[Any, int] | None:
    """Returns the index of each episode's last row, or `None` if every episode's rows are together."""
    last: dict[Any, int] = {}
    offset, previous, is_interleaved = 0, None, False
    for ids in (block['episode'] for block in blocks):
        ends = _run_ends(ids)
        for id_, end in zip(ids[ends].tolist(), ends.tolist(), strict=True):
            is_interleaved |= id_ != previous and id_ in last
            last[id_], previous = offset + end, id_
        offset += len(ids)
    return last if is_interleaved else None


def regroup(blocks: Iterable[Rows], ids: Iterable[Rows], what: object) -> Iterator[Rows]:
    """Yields the same rows, episode by episode. Interleaved ones come in the order of their ids, once whole.

    Args:
        blocks: Rows with the role 'episode'.
        ids: A pass over the same rows that needs only that role. It is made first.
        what: Their file, for messages.
    """
    if not (last := last_rows(ids)):
        yield from blocks
        return
    waiting = collections.deque(sorted(last, key=id_rank))
    held: dict[Any, list[Rows]] = collections.defaultdict(list)
    offset = held_bytes = 0
    for block in blocks:
        if not len(block['row']):
            continue
        if not offset and not block.keys() & {'step', 'time', 'start', 'terminated', 'truncated', 'end'}:
            raise DataError(
                f'{what}: an episode id comes back after other ids. With no step column and no end flags, '
                'interleaved episodes cannot be told from a reused id. Add either, or make the ids unique.'
            )
        for id_, indices in rows_by_id(block['episode']):
            held[id_].append(pytree.take(block, indices))
        offset += len(block['row'])
        held_bytes += size_in_bytes(block)
        while waiting and last[waiting[0]] < offset:
            for piece in held.pop(waiting.popleft()):
                held_bytes -= size_in_bytes(piece)
                yield piece
        if held_bytes > limits.MAX_DECOMPRESSED_BYTES:
            raise DataError(
                f'{what}: the episodes are so interleaved that over {limits.MAX_DECOMPRESSED_BYTES:,} '
                'bytes of rows would have to wait in memory. Sort the rows by episode.'
            )


def env_ends(blocks: Iterable[Rows]) -> dict[str, int] | None:
    """Returns the index of each environment's last row, or `None` if the rows need not be split by them.

    They need not if there is one environment, or if episode ids tell them apart.
    """
    owners: dict[Any, str] = {}
    last: dict[str, int] = {}
    offset, is_mixed = 0, False
    for block in blocks:
        envs = block['env'].tolist()
        ids = block['episode'].tolist() if 'episode' in block else [None] * len(envs)
        is_mixed |= any(owners.setdefault(id_, env) != env for id_, env in set(zip(ids, envs, strict=True)))
        last.update(zip(envs, itertools.count(offset)))
        offset += len(envs)
    is_measurement = any(re.fullmatch(r'-?\d*[.,]\d+', env) for env in last)
    return last if is_mixed and not is_measurement else None


def split_envs(blocks: Iterable[Rows], ends: dict[str, int], what: object) -> Iterator[list[Rows]]:
    """Yields the rows of each environment once they are all read, given what `env_ends` returned."""
    waiting = collections.deque(ends)
    held: dict[str, list[Rows]] = collections.defaultdict(list)
    offset = held_bytes = 0
    for block in blocks:
        for env, indices in rows_by_id(block['env']):
            held[env].append(pytree.take(block, indices))
        offset += len(block['row'])
        held_bytes += size_in_bytes(block)
        while waiting and ends[waiting[0]] < offset:
            pieces = held.pop(waiting.popleft())
            held_bytes -= sum(map(size_in_bytes, pieces))
            yield pieces
        limits.check_decompressed_size(held_bytes, f'{what}: the rows of environments that take turns')


def rows_by_id(ids: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields each distinct one of at least one id, with its indices in order."""
    order = np.argsort(ids, kind='stable')
    for indices in np.split(order, _run_ends(ids[order])[:-1] + 1):
        yield ids.item(indices[0]), indices


def _run_ends(ids: np.ndarray) -> np.ndarray:
    """Returns the index of the last id in each run of equal ones."""
    return np.flatnonzero(np.append(ids[1:] != ids[:-1], len(ids) > 0))


def id_rank(id_: Any) -> Any:
    """Orders 'ep9' before 'ep10'."""
    return (len(id_), id_) if isinstance(id_, str | bytes) else id_
