"""Episodes from a Gymnasium vector environment, whose automatic resets are not steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.collection.rollout import Track, check_decision
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.protocols import Decision
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.support.imports import gym


@configurable
def play_vector(
    env: Any, policy: Callable[[PyTree], Decision], n_steps: int, *, seed: int = 0
) -> list[Episode]:
    """Resets a vector environment, steps it `n_steps` times, and returns its episodes, oldest first.

    Those still going at the end are kept, as truncated. `solved` is left as `None`.

    Args:
        env: A `gymnasium.vector.VectorEnv` that resets by itself, at the same step or at the next.
        policy: `observations -> (actions, agent_info)`, with a row for each environment in every array.
        n_steps: The calls of `env.step`.
        seed: Of the reset.
    """
    mode = getattr(env, 'metadata', {}).get('autoreset_mode')
    resets_later = mode == gym.vector.AutoresetMode.NEXT_STEP
    if not resets_later and mode != gym.vector.AutoresetMode.SAME_STEP:
        raise UsageError(
            f"play_vector needs a vector environment whose metadata['autoreset_mode'] is NEXT_STEP or "
            f'SAME_STEP, but it is {mode}. For a single environment, use play.'
        )
    observations, _ = env.reset(seed=check_count('seed', seed, 0))
    tracks = [Track(_row(observations, index)) for index in range(env.num_envs)]
    running: list[Track | None] = list(tracks)
    for _ in range(check_count('n_steps', n_steps)):
        actions, agent_info = check_decision(policy(observations), 'policy', 'actions')
        actions = np.asarray(actions) if isinstance(actions, list) else actions
        observations, rewards, terminated, truncated, info = env.step(actions)
        for index, track in enumerate(running):
            seen, has_ended = _row(observations, index), terminated[index] or truncated[index]
            if track is not None:  # Otherwise this call only reset the environment.
                last = seen
                if has_ended and not resets_later:
                    last = pytree.tree_map(np.array, info['final_obs'][index])
                decision = _row(actions, index), _row(agent_info, index)
                track.add(decision, rewards[index], last, terminated[index])
                if not has_ended:
                    continue
            running[index] = None
            if track is None or not resets_later:
                running[index] = new = Track(seen)
                tracks.append(new)
    return [track.episode(env.single_action_space) for track in tracks if track.steps]


def _row(batch: PyTree, index: int) -> PyTree:
    """Copies it, because environments reuse their arrays."""
    return pytree.tree_map(lambda rows: np.array(rows[index]), batch)
