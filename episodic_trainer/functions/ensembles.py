"""Heads with K members on axis 1, each trained on its own random share of the rows."""

import functools
import zlib
from collections.abc import Callable

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.pytree import PyTree


@configurable
def target_ensemble(episode: Episode, target: Callable[[Episode], PyTree], n_members: int) -> PyTree:
    """Returns `[T, K, ...]`: the same target for each of the K members of an ensemble.

    Args:
        episode: An episode of T steps.
        target: A target function, `episode -> [T, ...]`.
        n_members: K, the number of members.
    """
    n_members = check_count('n_members', n_members)
    return pytree.tree_map(lambda rows: np.repeat(rows[:, None], n_members, axis=1), target(episode))


@configurable
def mask_bootstrap(
    episode: Episode,
    target: np.ndarray,
    probability: float = 0.5,
    seed: int = 0,
    mask: Callable[[Episode, np.ndarray], np.ndarray] | None = None,
) -> np.ndarray:
    """Returns `[T, K, ...]` float32: 1 where a member trains on a step, sampled for each step and member.

    The result depends only on `seed` and the episode's observations, actions and rewards. So it is the
    same in every process, after every restart, and for every head with K members.

    Args:
        episode: An episode of T steps.
        target: The head's `[T, K, ...]` target, from `target_ensemble`. K is the number of members.
        probability: The chance that a member trains on a step.
        seed: Selects the random pattern, together with the episode.
        mask: Another mask function, whose result is multiplied in. It is given one member's `[T, ...]`
            target.
    """
    target = np.asarray(target)
    if target.ndim < 2:
        raise UsageError(
            f'mask_bootstrap needs a [T, K, ...] target, but it is {target.shape}. Use target_ensemble.'
        )
    rng = np.random.default_rng([check_count('seed', seed, 0), _checksum(episode)])
    included = rng.random(target.shape[:2]) < check_range('probability', probability, 0, 1)
    member = np.ones(len(target)) if mask is None else np.asarray(mask(episode, target[:, 0]))
    factors = [included, member[:, None], np.ones(target.shape, bool)]
    rank = max(factor.ndim for factor in factors)
    aligned = (factor.reshape(factor.shape + (1,) * (rank - factor.ndim)) for factor in factors)
    return functools.reduce(np.multiply, aligned).astype(np.float32)


@configurable
def ensemble_statistics(outputs: PyTree) -> tuple[PyTree, PyTree]:
    """Returns the mean and the standard deviation of `[B, K, ...]` `outputs` over their K members."""
    for path, leaf in pytree.named_leaves(outputs).items():
        if np.ndim(leaf) < 2:
            raise UsageError(f'Ensemble outputs are [B, K, ...], but {path or "this"} is {np.shape(leaf)}.')
    return (
        pytree.tree_map(lambda members: np.mean(members, axis=1), outputs),
        pytree.tree_map(lambda members: np.std(members, axis=1), outputs),
    )


def _checksum(episode: Episode) -> int:
    checksum = 0
    for name in ('observation', 'action', 'reward'):
        for leaf in pytree.leaves(getattr(episode.transition_batch, name, None)):
            array = np.ascontiguousarray(leaf)
            # The bytes of other dtypes may be addresses, which differ between processes.
            if array.dtype.kind in 'biufSU':
                checksum = zlib.crc32(array.data, checksum)
    return checksum
