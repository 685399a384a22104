"""Learning from failures, by pretending that the goal was what they reached."""

import math
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.functions import episode_fields
from episodic_trainer.functions.observation_parts import Part, get_part, with_part


@configurable
def hindsight(
    episode: Episode,
    achieved: Part = 'achieved_goal',
    goal: Part = 'desired_goal',
    *,
    keep_failed: bool = True,
    step_reward: float = 0.0,
    goal_reward: float = 1.0,
    dead_ends: float = 0.0,
) -> list[Episode]:
    """Returns a list of the episode and, if it failed, a solved copy. Use it as the trainer's `prepare=`.

    The copy's goal is what the last observation achieved, and it ends on the first step that achieves that.
    Its `info['relabelled']` is true. Of `agent_info` it keeps only 'legal_actions', as the rest was about
    another goal. There is no copy if the episode was solved, or ended with what it had at the start.

    Args:
        episode: An episode whose `solved` is set.
        achieved: The part of an observation that says what is achieved: a key of a dict, or indices on an
            array's last axis. In Sokoban it is 1, the boxes.
        goal: The part of an observation that says what is wanted, given in the same way. In Sokoban it is 2.
        keep_failed: Whether a failed episode is itself returned too.
        step_reward: The copy's reward on every step but the last.
        goal_reward: The copy's reward on its last step.
        dead_ends: From 0 to 1. Above 0, the list also gets an unsolved episode made of the dead ends that
            `BestFirstAgent` recorded: up to this many for each step, under the true goal and again under the
            new one. Its steps are unrelated states that suit only `target_solved`, so mask the other heads
            with `mask_solved`.
    """
    if episode_fields.has_player_rewards(episode):
        raise UsageError(
            "hindsight cannot relabel a game with 'player_rewards': it cannot tell whose the goal is, or "
            'what the others would earn. Write a prepare function for this game.'
        )
    solved, observations = episode_fields.solved(episode), episode.observations()
    reached, wanted = (get_part(observations, part) for part in (achieved, goal))
    if reached.shape != wanted.shape:
        raise UsageError(
            f'What is achieved must be shaped like the goal, but {achieved!r} has shape {reached.shape[1:]} '
            f'and {goal!r} has {wanted.shape[1:]}.'
        )
    episodes = [episode] if solved or keep_failed else []
    lost = [_dead_ends(episode, dead_ends)] if check_range('dead_ends', dead_ends, 0, 1) else []
    if not solved and (length := int(_matches(reached, reached[-1]).argmax())):
        steps = episode.transition_batch
        kept = {key: value[:length] for key, value in steps.agent_info.items() if key == 'legal_actions'}
        relabelled = Episode.from_arrays(
            with_part(pytree.take(observations, slice(length + 1)), goal, reached[-1]),
            pytree.take(steps.action, slice(length)),
            np.append(np.full(length - 1, float(step_reward)), goal_reward),
            agent_info=kept,
            discount=None if steps.discount is None else steps.discount[:length],
            solved=True,
            action_space_size=episode.action_space_size,
            action_start=episode.action_start,
            info=_shared_info(episode) | {'relabelled': True},
        )
        episodes.append(relabelled)
        if lost:
            unsolved = np.flatnonzero(~_matches(get_part(lost[0], achieved), reached[-1]))
            lost.append(with_part(pytree.take(lost[0], unsolved), goal, reached[-1]))
    if lost and (count := len(get_part(states := pytree.concatenate(lost), goal))):
        episodes.append(_unsolved(states, count, episode))
    return episodes


def _matches(rows: np.ndarray, row: np.ndarray) -> np.ndarray:
    return (rows == row).all(tuple(range(1, rows.ndim)))


def _dead_ends(episode: Episode, share: float) -> PyTree:
    present = episode_fields.agent_info(
        episode, 'has_dead_end', 'play with BestFirstAgent, or leave dead_ends at 0'
    )
    chosen = np.flatnonzero(present)[: math.ceil(share * len(episode))]
    return pytree.take(episode_fields.agent_info(episode, 'dead_end'), chosen)


def _shared_info(episode: Episode) -> dict[str, Any]:
    """Leaves out the seed of the reset, which would replay the original and not what is made of it."""
    return {key: value for key, value in episode.info.items() if key != 'seed'}


def _unsolved(observations: PyTree, count: int, like: Episode) -> Episode:
    actions = np.zeros(count, like.transition_batch.action.dtype)
    return Episode.from_arrays(
        observations,
        actions,
        np.zeros(count),
        terminated=False,
        agent_info={'legal_actions': np.ones((count, episode_fields.action_count(like, None)), bool)},
        solved=False,
        action_space_size=like.action_space_size,
        info=_shared_info(like),
    )
