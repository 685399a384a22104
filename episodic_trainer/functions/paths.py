"""Targets that describe the rest of a path, for guiding a search."""

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.functions import episode_fields
from episodic_trainer.functions.observation_parts import Part, get_part


@configurable
def target_steps_to_go(episode: Episode) -> np.ndarray:
    """Returns `[T, 1]` for an episode of T steps: T, T − 1, ..., 1.

    That is a distance to the goal only in a solved episode, so use it with `mask_solved`.
    """
    return np.arange(episode_fields.n_steps(episode), 0, -1, dtype=np.float32)[:, None]


@configurable
def target_occupancy(episode: Episode, discount: float = 0.95, part: Part | None = None) -> np.ndarray:
    """Returns how soon each element of a 0-or-1 observation is next on: `discount ** steps`, or 0 for never.

    On a board this draws the routes that the pieces will take, which teaches a network far more than the
    next move alone. Steps count from the next observation.

    Args:
        episode: An episode whose observations, or the chosen part of them, are from 0 to 1.
        discount: How quickly a route fades: the factor for each step, from 0 to 1.
        part: The part of the observation to use: a key of a dict, or indices on an array's last axis. `None`
            uses all of it.
    """
    discount = check_range('discount', discount, 0, 1)
    following = episode.transition_batch.next_observation
    rows = np.array(get_part(following, part), np.float32)
    if rows.min() < 0 or rows.max() > 1:
        raise UsageError(
            f'target_occupancy needs observations from 0 to 1, but they range from {rows.min():g} to '
            f'{rows.max():g}. Choose a part that does.'
        )
    rows = rows if rows.ndim > 1 else rows[:, None]
    for step in range(len(rows) - 2, -1, -1):
        np.maximum(rows[step], discount * rows[step + 1], out=rows[step])
    return rows
