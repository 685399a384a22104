"""LZ4 compression of observations, for keeping them in memory and sending them between processes."""

import dataclasses
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.support.imports import import_extra


def lz4_block() -> Any:
    """Returns the module `lz4.block`, or says how to install it."""
    return import_extra('lz4.block', 'formats', 'LZ4 compression')


@dataclasses.dataclass(frozen=True)
class _CompressedArray:
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: list[bytes]

    @classmethod
    def of(cls, array: Any) -> '_CompressedArray':
        array = np.ascontiguousarray(array)
        # Blocks of about a megabyte find what neighbouring frames share, and stay far below LZ4's limit.
        blocks = np.array_split(array.reshape(-1).view(np.uint8), 1 + (array.nbytes >> 20))
        return cls(array.shape, array.dtype, [lz4_block().compress(block) for block in blocks])

    def restore(self) -> np.ndarray:
        data = bytearray().join(map(lz4_block().decompress, self.blocks))
        return np.frombuffer(data, self.dtype).reshape(self.shape)


class CompressedEpisode:
    """An episode with LZ4-compressed observations, to pickle and send. `add_episode` accepts one.

    Args:
        episode: The episode to compress. It is left unchanged.
    """

    def __init__(self, episode: Episode) -> None:
        self._episode = _map_observations(_CompressedArray.of, episode)

    def decompress(self) -> Episode:
        """Returns the episode as it was."""
        return _map_observations(_CompressedArray.restore, self._episode)


def _map_observations(function: Any, episode: Episode) -> Episode:
    steps = episode.transition_batch
    return episode.with_steps(
        observation=pytree.tree_map(function, steps.observation),
        next_observation=pytree.tree_map(function, steps.next_observation),
    )
