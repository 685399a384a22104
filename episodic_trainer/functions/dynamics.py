"""The target that a world model learns most easily."""

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.functions import episode_fields
from episodic_trainer.functions.targets import target_next_observation


@configurable
def target_observation_change(episode: Episode) -> PyTree:
    """Returns the next observation less the present one, as float32; `[T]` becomes `[T, 1]`.

    Where the final observation was not recorded the last row is NaN, as in `target_next_observation`.
    """
    present = episode_fields.map_arrays(
        lambda rows: episode_fields.columns(rows, 'observation'),
        episode_fields.field(episode, 'observation'),
        'observation',
    )
    return pytree.tree_map(np.subtract, target_next_observation(episode), present)
