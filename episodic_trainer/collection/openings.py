"""Random openings, which start episodes in many different states."""

from typing import Any

import numpy as np

from episodic_trainer.agents.choices import allowed_actions
from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs.legal_moves import LegalMoves
from episodic_trainer.support.imports import gym


def open_at_random(env: Any, stepped: Any, seed: int, most_moves: int) -> tuple[Any, dict[str, Any]]:
    """Resets an environment and plays from 0 to `most_moves` random moves, all decided by `seed`.

    If a move ends the episode, it starts again and stops short of that move.

    Args:
        env: The environment.
        stepped: What to call `reset` and `step` on: `env`, or something that passes them on.
        seed: Of the reset and the moves.
        most_moves: 0 makes it a plain reset.
    """
    observation, info = stepped.reset(seed=seed)
    if not most_moves:
        return observation, info
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise UsageError(f'random_opening needs Discrete actions, but they are {env.action_space}.')
    rng, moves = np.random.default_rng([seed, 1]), LegalMoves(env.action_space, env)
    draws, played = rng.random(rng.integers(most_moves + 1)).tolist(), 0
    while played < len(draws):
        allowed = allowed_actions(moves.present(observation, info), len(moves.everything))
        action = moves.start + allowed[int(draws[played] * len(allowed))]
        observation, _, terminated, truncated, info = stepped.step(action)
        played += 1
        if terminated or truncated:
            observation, info = stepped.reset(seed=seed)
            draws, played = draws[: played - 1], 0
    return observation, info
