"""What a latent model learns from: what each action led to."""

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.players import from_seat
from episodic_trainer.functions import episode_fields

NOBODY = 0
"""The next mover after a termination."""


@configurable
def unroll_extras(episode: Episode) -> dict[str, np.ndarray]:
    """Returns the trainer's `extras` for `unrolled_loss`.

    They are the one-hot 'action' `[T, A]`, the 'reward' `[T, 1]`, and the 'next_mover' `[T]`: 0 if the
    episode terminates, 1 if the same player moves again, 2 if the next one does, and so on. With
    `agent_info['player_rewards']` the reward is `[T, P]`: the mover's, the next player's and so on.

    Args:
        episode: An episode of T steps, with A `Discrete` actions.
    """
    if not (episode_fields.terminated(episode) or episode_fields.knows_final_mover(episode)):
        raise UsageError("This game was cut off, and its final_agent_info names no 'player'. Record that.")
    if episode_fields.has_player_rewards(episode):
        rewards = episode_fields.player_rewards(episode)
        seats = episode_fields.seats(episode, rewards.shape[1])
        rewards, turns = from_seat(rewards, seats[:-1]), np.diff(seats) % rewards.shape[1]
    else:
        rewards, turns = episode_fields.rewards(episode)[:, None], episode_fields.discounts(episode, 1.0) < 0
    actions = episode_fields.action_indices(episode, episode_fields.field(episode, 'action'))
    return {
        'action': episode_fields.one_hot(actions, episode_fields.action_count(episode, None)),
        'reward': rewards.astype(np.float32),
        'next_mover': np.where(episode_fields.done(episode), NOBODY, 1 + turns).astype(np.int32),
    }
