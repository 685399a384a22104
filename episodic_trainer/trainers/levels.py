"""Where an episode's rows go: into which bucket, and whether to training or to validation."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import UsageError, function_name, suggestion
from episodic_trainer.functions.episode_fields import solved
from episodic_trainer.replay.hierarchy import PLAIN_KEYS, bucket_key

Level: TypeAlias = str | Callable[[Any], Hashable]
"""An attribute of the episode, a key of its `info`, or a function of it."""


def check_levels(levels: Sequence[Level] | Level | None) -> tuple[Level, ...]:
    """Returns the levels as a tuple; one level may be given bare."""
    listed = tuple(levels) if isinstance(levels, list | tuple) else () if levels is None else (levels,)
    if not all(isinstance(level, str) or callable(level) for level in listed):
        raise UsageError(
            f'replay_buffer_sampling_hierarchy must list names or functions, but it is {levels!r}.'
        )
    return listed


def bucket_of(episode: Any, levels: tuple[Level, ...]) -> list[Hashable]:
    """Returns the episode's key at each level."""
    keys = []
    for level in levels:
        key = _read(episode, level)
        if type(key) not in PLAIN_KEYS:
            key = bucket_key(key, f'The level {level if isinstance(level, str) else function_name(level)!r}')
        keys.append(key)
    return keys


def _read(episode: Any, level: Level) -> Any:
    if callable(level):
        return level(episode)
    if (key := getattr(episode, level, None)) is not None:
        return bool(key) if level == 'solved' else key
    info = getattr(episode, 'info', None) or {}
    if level in info:
        return info[level]
    if level == 'solved':
        return solved(episode)
    if hasattr(episode, level):
        return None
    raise UsageError(
        f'The hierarchy level {level!r} is neither an attribute of the episode nor a key of its info, which '
        f'has {list(info)}.{suggestion(level, [*map(str, info), *dir(episode)])}'
    )


def is_held_out(rows: Batch, fraction: float) -> bool:
    """Decides by content alone, so that neither a restart, a seed nor the order of episodes moves one."""
    digest = hashlib.sha256()
    for leaf in pytree.leaves((rows.input, rows.target)):
        digest.update(np.ascontiguousarray(leaf).data)
    return int.from_bytes(digest.digest()[:8]) < fraction * 2**64
