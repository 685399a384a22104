"""Noticing a symmetry that does not belong to its environment. Each check gives its evidence, or ''."""

import collections
import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from episodic_trainer.config.active import Arguments
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.moments import feature_name
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs import spaces
from episodic_trainer.envs.make import close_env
from episodic_trainer.envs.variables import env_name, space_text
from episodic_trainer.functions.symmetries import Symmetry
from episodic_trainer.support.seeds import seeded_globals
from episodic_trainer.trainers.probe import observation_symmetries

_CHANCE = 1e-4  # That a true symmetry takes the starts so far away, in one feature.
_REPEATS = 3  # How often a first move must have had the same outcome to count as certain.


def check_symmetries(trainer: Arguments, make_env: Callable[[], Any]) -> None:
    """Warns if a trainer's symmetries take observations out of the environment's observation space."""
    if evidence := leaves_space(observation_symmetries(trainer), make_env):
        warnings.warn(
            f'{evidence}, and they would be trained on. If it was meant for another environment, bind '
            'SupervisedTrainer.transform or batch_transform to None.',
            stacklevel=1,
        )


def leaves_space(symmetries: Sequence[Symmetry], make_env: Callable[[], Any]) -> str:
    """Looks for images outside the observation space."""
    if not symmetries:
        return ''
    with seeded_globals(0):
        env = make_env()
        close_env(env)
    leaves = spaces.leaf_spaces(env.observation_space)
    if not all(map(spaces.space_bounds, leaves.values())):
        return ''
    space = copy.deepcopy(env.observation_space)
    space.seed(0)
    rows = pytree.stack([space.sample() for _ in range(16)])
    for symmetry in symmetries:
        for name, values in pytree.named_leaves(_images(symmetry, rows)).items():
            low, high = spaces.space_bounds(leaves[name]) or (-np.inf, np.inf)
            if (values < low).any() or (values > high).any():
                text = space_text(leaves[name])
                return f"A symmetry makes states outside {env_name(env)}'s observation space, {text}"
    return ''


def moves_starts(symmetry: Symmetry, starts: PyTree, visited: PyTree) -> str:
    """Looks for a feature in which the first observations go far from any start, to where play never is."""
    images, elsewhere = pytree.named_leaves(_images(symmetry, starts)), pytree.named_leaves(visited)
    for name, leaf in pytree.named_leaves(starts).items():
        if len(leaf) < 2 or leaf.dtype.kind != 'f':
            continue
        real, moved, seen = (each.reshape(len(each), -1) for each in (leaf, images[name], elsewhere[name]))
        low, high = real.min(0), real.max(0)
        gap = np.maximum(moved.min(0) - high, low - moved.max(0))
        margin = max(2, _CHANCE ** (-1 / (len(real) - 1)) - 2) * (high - low)
        usual_low, usual_high = np.quantile(seen, [0.01, 0.99], axis=0)
        is_foreign = (high > low) & (gap > margin) & ((moved < usual_low) | (moved > usual_high)).all(0)
        if is_foreign.any():
            index, what = np.argmax(is_foreign), feature_name(name or 'the observation', is_foreign)
            return (
                f'In {what}, episodes start near {real[:, index].mean():.3g} and play keeps from '
                f'{usual_low[index]:.3g} to {usual_high[index]:.3g}, but a symmetry takes the starts to '
                f'{moved[:, index].mean():.3g}'
            )
    return ''


def moves_openings(symmetry: Symmetry, openings: Sequence[Episode]) -> str:
    """Where a symmetry leaves the only start as it is, it must turn each opening into another one.

    `openings` are episodes, of which only the first step counts.
    """
    first = pytree.stack([pytree.take(each.transition_batch._replace(discount=None), 0) for each in openings])
    starts = {*_keys(first.observation), *_keys(_images(symmetry, first.observation))}
    if len(starts) > 1 or 'legal_actions' not in first.agent_info or np.ndim(first.action) != 1:
        return ''
    counts = collections.Counter(zip(first.action.tolist(), _keys(first.next_observation), strict=True))
    n_moves = len({action for action, _ in counts})
    if (
        not len(counts) == n_moves == first.agent_info['legal_actions'][0].sum()
        or min(counts.values()) < _REPEATS
    ):
        return ''
    real, images = {key for _, key in counts}, set(_keys(_images(symmetry, first.next_observation)))
    if 2 * len(images - real) < len(real):
        return ''
    return (
        f'A symmetry turns {len(images - real)} of the {len(real)} positions after the first move into ones '
        'that no first move reaches'
    )


def _images(symmetry: Symmetry, observations: PyTree) -> PyTree:
    return Symmetry(symmetry.input, None)(Batch(observations, None, None)).input


def _keys(observations: PyTree) -> list[bytes]:
    leaves = [leaf.reshape(len(leaf), -1) for leaf in pytree.leaves(observations)]
    return [row.tobytes() for row in np.hstack(leaves) + 0.0]  # Adding turns −0 into 0.
