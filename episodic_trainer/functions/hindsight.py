"""Learning from failures, by pretending that the goal was what they reached; and targets for such paths."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.data import pytree
from episodic_trainer.data.config import configurable
from episodic_trainer.data.episodes import Episode
from episodic_trainer.data.errors import UsageError, check_range
from episodic_trainer.data.pytree import PyTree
from episodic_trainer.functions import reading

Part: TypeAlias = str | int | Sequence[int]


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
    """Adds a solved copy of a failed episode, for the trainer's `prepare=`.

    The copy's goal is what the last observation achieved, and it ends on the first step that achieves that.
    Its `info['relabelled']` is true. Of `agent_info` it keeps only 'legal_actions', as the rest was about
    another goal. There is no copy if the episode was solved, or ended with what it had at the start.

    Args:
        episode: It must say whether it is solved.
        achieved: The part of an observation that says what is achieved: a key of a dict, or indices on an
            array's last axis. In Sokoban it is 1, the boxes.
        goal: The part that says what is wanted. In Sokoban it is 2.
        keep_failed: Whether a failed episode is itself returned too.
        step_reward: The copy's reward on every step but the last.
        goal_reward: Its reward on the last.
        dead_ends: Adds an unsolved episode of the dead ends that `BestFirstAgent` recorded: up to this many
            for each step, under the true goal and again under the new one. Its steps are unrelated states,
            fit only for `target_solved`, so mask the other heads with `mask_solved`.
    """
    solved, observations = reading.solved(episode), episode.observations()
    reached, wanted = (_part(observations, part) for part in (achieved, goal))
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
            _with_part(pytree.take(observations, slice(length + 1)), goal, reached[-1]),
            pytree.take(steps.action, slice(length)),
            np.append(np.full(length - 1, float(step_reward)), goal_reward),
            agent_info=kept,
            discount=None if steps.discount is None else steps.discount[:length],
            solved=True,
            action_space_size=episode.action_space_size,
            info=_shared_info(episode) | {'relabelled': True},
        )
        episodes.append(relabelled)
        if lost:
            unsolved = np.flatnonzero(~_matches(_part(lost[0], achieved), reached[-1]))
            lost.append(_with_part(pytree.take(lost[0], unsolved), goal, reached[-1]))
    if lost and (count := len(_part(states := pytree.concatenate(lost), goal))):
        episodes.append(_unsolved(states, count, episode))
    return episodes


def _index(part: Part | None) -> Any:
    return part if isinstance(part, str) else ... if part is None else (..., part)


def _part(observations: PyTree, part: Part | None) -> np.ndarray:
    try:
        return np.asarray(observations[_index(part)])
    except (KeyError, IndexError, TypeError):
        shapes = {path: leaf.shape[1:] for path, leaf in pytree.named_leaves(observations).items()}
        raise UsageError(
            f'There is no part {part!r} in observations of shape {shapes.get("", shapes)}. A part, such as '
            "hindsight's achieved and goal, is a key of a dict, or indices on an array's last axis."
        ) from None


def _with_part(observations: PyTree, part: Part, value: np.ndarray) -> PyTree:
    changed = pytree.tree_map(np.array, observations)
    index = _index(part)
    changed[index] = np.broadcast_to(value, changed[index].shape).astype(changed[index].dtype)
    return changed


def _matches(rows: np.ndarray, row: np.ndarray) -> np.ndarray:
    return (rows == row).all(tuple(range(1, rows.ndim)))


def _dead_ends(episode: Episode, share: float) -> PyTree:
    present = reading.agent_info(episode, 'has_dead_end', 'play with BestFirstAgent, or leave dead_ends at 0')
    chosen = np.flatnonzero(present)[: math.ceil(share * len(episode))]
    return pytree.take(reading.agent_info(episode, 'dead_end'), chosen)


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
        agent_info={'legal_actions': np.ones((count, reading.action_count(like, None)), bool)},
        solved=False,
        action_space_size=like.action_space_size,
        info=_shared_info(like),
    )


@configurable
def target_steps_to_go(episode: Episode) -> np.ndarray:
    """Returns `[T, 1]`: T, T − 1, ..., 1. It is a distance only in a solved episode, so use `mask_solved`."""
    return np.arange(reading.n_steps(episode), 0, -1, dtype=np.float32)[:, None]


@configurable
def target_occupancy(episode: Episode, discount: float = 0.95, part: Part | None = None) -> np.ndarray:
    """Returns how soon each element of a 0-or-1 observation is next on: `discount ** steps`, or 0 for never.

    On a board this draws the routes that the pieces will take, which teaches a network far more than the
    next move alone. Steps count from the next observation.

    Args:
        episode: The episode.
        discount: How a route fades.
        part: A key of a dict observation, or indices on an array's last axis. By default it is the whole.
    """
    discount = check_range('discount', discount, 0, 1)
    following = episode.transition_batch.next_observation
    rows = np.array(_part(following, part), np.float32)
    if rows.min() < 0 or rows.max() > 1:
        raise UsageError(
            f'target_occupancy needs observations from 0 to 1, but they range from {rows.min():g} to '
            f'{rows.max():g}. Choose a part that does.'
        )
    rows = rows if rows.ndim > 1 else rows[:, None]
    for step in range(len(rows) - 2, -1, -1):
        np.maximum(rows[step], discount * rows[step + 1], out=rows[step])
    return rows
