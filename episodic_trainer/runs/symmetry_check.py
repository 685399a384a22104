"""Noticing a config's symmetry that does not belong to its environment."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.config.active import Arguments
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.hooks import walk
from episodic_trainer.envs import spaces
from episodic_trainer.envs.variables import env_name, space_text
from episodic_trainer.functions.inputs import input_observation
from episodic_trainer.functions.symmetries import RandomSymmetry, Symmetry, add_symmetries, listed_symmetries
from episodic_trainer.support.seeds import seeded_globals


def check_symmetries(trainer: Arguments, make_env: Callable[[], Any]) -> None:
    """Warns if a trainer's symmetries take observations out of the environment's observation space."""
    symmetries = list(_symmetries(trainer.transform, trainer.batch_transform))
    if not symmetries or not _is(trainer.input, input_observation) or trainer.prepare is not None:
        return
    with seeded_globals(0):
        env = make_env()
        getattr(env, 'close', lambda: None)()
    leaves = spaces.leaf_spaces(env.observation_space)
    if not all(map(spaces.space_bounds, leaves.values())):
        return
    space = copy.deepcopy(env.observation_space)
    space.seed(0)
    rows = pytree.stack([space.sample() for _ in range(16)])
    for symmetry in symmetries:
        images = Symmetry(symmetry.input, None)(Batch(rows, None, None)).input
        for name, values in pytree.named_leaves(images).items():
            low, high = spaces.space_bounds(leaves[name]) or (-np.inf, np.inf)
            if (values < low).any() or (values > high).any():
                warnings.warn(
                    f"A symmetry makes states outside {env_name(env)}'s observation space, "
                    f'{space_text(leaves[name])}, and they would be trained on. If it was meant for another '
                    'environment, bind SupervisedTrainer.transform or batch_transform to None.',
                    stacklevel=1,
                )
                return


def _is(hook: Any, function: Callable[..., Any]) -> bool:
    return inspect.unwrap(hook) is inspect.unwrap(function)


def _symmetries(*hooks: Any) -> Iterator[Symmetry]:
    for hook in walk(*hooks):
        if isinstance(hook, Symmetry):
            yield hook
        elif isinstance(hook, RandomSymmetry):
            yield from hook.symmetries
        elif isinstance(hook, functools.partial) and _is(hook.func, add_symmetries):
            yield from listed_symmetries(hook.keywords.get('symmetries', ()))
        elif hook is inspect.unwrap(add_symmetries) and Arguments(add_symmetries).sets_any('symmetries'):
            yield from listed_symmetries(Arguments(add_symmetries).symmetries)
