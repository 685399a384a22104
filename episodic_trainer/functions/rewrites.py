"""Functions from an episode to a changed copy, for the trainer's `prepare=`.

Those that change rewards change every player's in `agent_info['player_rewards']` alike.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_choice, check_range
from episodic_trainer.core.head_kinds import CandidateKind, ValueKind
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.protocols import Predicts
from episodic_trainer.core.signatures import as_numbers
from episodic_trainer.functions import episode_fields, multistep


@configurable
def replace_rewards(episode: Episode, value: float) -> Episode:
    """Returns a copy of the episode in which all rewards are the same, as SQIL needs.

    Args:
        episode: The original. In a game with `agent_info['player_rewards']`, every player's rewards change.
        value: The reward for every step.
    """
    value = check_range('value', value, -np.inf)
    changed = _with_player_rewards(episode, lambda table: np.full_like(table, value))
    return _with_rewards(changed, np.full(episode_fields.n_steps(episode), value))


@configurable
def floor_rewards(episode: Episode, minimum: float) -> Episode:
    """Returns a copy of the episode in which low rewards are raised to a minimum.

    Args:
        episode: The original. In a game with `agent_info['player_rewards']`, every player's rewards change.
        minimum: The lowest reward that the copy has.
    """
    minimum = check_range('minimum', minimum, -np.inf)
    return _map_rewards(episode, lambda rewards: np.maximum(rewards, minimum))


@configurable
def snap_actions(episode: Episode, predictor: Predicts, head: str | None = None) -> Episode:
    """Replaces each continuous action by the index of the nearest of K candidates, as AQuaDem does.

    Args:
        episode: The original, of T steps. If its actions are integers already, it is returned as it is.
        predictor: A network or predictor that gives `[T, K, *action shape]` candidates for the observations.
        head: The path of the head that holds the candidates. `None` finds the only head, or else the only
            `ActionCandidates` head.

    Returns:
        An episode with `[T]` integer actions, whose `action_space_size` is K.
    """
    actions = as_numbers(episode_fields.field(episode, 'action'), 'action')
    if actions.dtype.kind != 'f':
        return episode
    outputs = pytree.named_leaves(predictor.predict(episode_fields.field(episode, 'observation')))
    signature = getattr(predictor, 'signature', None)
    kinds = {each.path: each.kind for each in signature.heads} if signature else {}
    declared = [path for path, kind in kinds.items() if isinstance(kind, CandidateKind)] or list(outputs)
    if head is None and len(declared) == 1:
        head = declared[0]
    head = check_choice('head', head, outputs)
    if not isinstance(kinds.get(head), CandidateKind | ValueKind | None):
        raise UsageError(
            f'snap_actions needs candidates, but the head is of {type(kinds[head]).__name__}. Train it with '
            'ActionCandidates.'
        )
    candidates = np.asarray(outputs[head], np.float64)
    length, shape = len(actions), actions.shape[1:]
    shapes = ((), (1,)) if shape in ((), (1,)) else (shape,)
    if candidates.ndim < 2 or len(candidates) != length or candidates.shape[2:] not in shapes:
        raise UsageError(
            f'The predictor gave candidates of shape {candidates.shape}, but actions of shape '
            f"{actions.shape} need ({', '.join(map(str, (length, 'K', *shape)))}). Change that head's shape."
        )
    count = candidates.shape[1]
    distances = np.square(candidates.reshape(length, count, -1) - actions.reshape(length, 1, -1)).sum(axis=2)
    if not np.isfinite(distances).all():
        raise UsageError('The actions or their candidates hold NaN or infinity, so none is the nearest.')
    changes: dict[str, Any] = {'action_space_size': count}
    if episode_fields.final_info(episode, 'action') is not None:
        # It is still continuous, and would be read as an index.
        changes['final_agent_info'] = {**(episode.final_agent_info or {}), 'action': None}
    steps = _replace(episode.transition_batch, action=distances.argmin(axis=1))
    return _replace(episode, transition_batch=steps, **changes)


@configurable
class RewardNormalizer:
    """A `prepare` hook that divides rewards by the running standard deviation of their discounted sums.

    The sums are R_t = discount × R_{t−1} + r_t. Each episode enters the statistics before it is scaled. The
    mean is not subtracted, since that would change which policy is best. While all the sums are equal, their
    magnitude is used in place of their deviation.

    Args:
        discount: The discount in those sums. Use that of the returns that the network learns.
        clip: The largest magnitude of a scaled reward; `None` for no limit.
    """

    def __init__(self, *, discount: float = 0.99, clip: float | None = 10.0) -> None:
        self._discount = check_range('discount', discount, 0, 1)
        self._clip = np.inf if clip is None else check_range('clip', clip)
        if not self._clip:
            raise UsageError('clip=0 would make every reward 0. Use clip=None for no limit.')
        self._moments = RunningMoments()

    @property
    def scale(self) -> float:
        """What rewards are divided by at present."""
        deviation, size = float(np.sqrt(self._moments.variance)), abs(float(self._moments.mean))
        return deviation if deviation > 1e-6 * size else size or 1.0

    def __call__(self, episode: Episode) -> Episode:
        """Adds the `episode` to the statistics, and returns a copy with scaled rewards."""
        rewards = episode_fields.reward_rows(episode)
        if not np.isfinite(rewards).all():
            raise UsageError('The episode has a reward that is NaN or infinite, so it cannot be normalised.')
        self._moments.update(multistep.scan(rewards[..., ::-1], np.full(rewards.shape[-1], self._discount)))
        return _map_rewards(episode, lambda each: np.clip(each / self.scale, -self._clip, self._clip))

    def get_state(self) -> dict[str, Any]:
        return self._moments.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._moments.set_state(state)


def _map_rewards(episode: Episode, function: Callable[[np.ndarray], np.ndarray]) -> Episode:
    return _with_rewards(_with_player_rewards(episode, function), function(episode_fields.rewards(episode)))


def _with_player_rewards(episode: Episode, function: Callable[[np.ndarray], np.ndarray]) -> Episode:
    if not episode_fields.has_player_rewards(episode):
        return episode
    table = function(episode_fields.player_rewards(episode))
    agent_info = {**episode_fields.agent_infos(episode), PLAYER_REWARDS: table}
    return _replace(episode, transition_batch=_replace(episode.transition_batch, agent_info=agent_info))


def _with_rewards(episode: Episode, rewards: np.ndarray) -> Episode:
    derived = isinstance(getattr(type(episode), 'return_', None), property)
    changes = {'return_': float(rewards.sum())} if hasattr(episode, 'return_') and not derived else {}
    return _replace(episode, transition_batch=_replace(episode.transition_batch, reward=rewards), **changes)


def _replace(record: Any, **changes: Any) -> Any:
    """Returns a changed copy of a named tuple, a dataclass or a plain object."""
    if hasattr(record, '_replace'):
        if unknown := [name for name in changes if name not in record._fields]:
            raise UsageError(f'{type(record).__name__} needs the fields {unknown}. Add them, or use Episode.')
        return record._replace(**changes)
    result = copy.copy(record)
    assign = object.__setattr__ if dataclasses.is_dataclass(record) else setattr  # It may be frozen.
    for name, value in changes.items():
        assign(result, name, value)
    return result


@configurable
def drop_failures(episode: Episode) -> list[Episode]:
    """A `prepare` hook that drops failures: it returns `[episode]` for a success, and otherwise `[]`.

    A success terminates, and is either solved or has a positive last reward.
    """
    is_success = episode.solved or episode_fields.rewards(episode)[-1] > 0
    return [episode] if episode.terminated and is_success else []


@configurable
def end_runaways(episode: Episode, worst_reward: float, penalty: float) -> Episode:
    """Returns the episode, terminated at its first very low reward if it has one.

    The costs of an unstable system can grow without bound, and would swamp the states that matter.

    Args:
        episode: The original, which is left unchanged.
        worst_reward: The first reward below this ends the episode.
        penalty: A number of at least 0. The reward of that last step becomes `-penalty`.
    """
    rewards = episode_fields.rewards(episode)
    [beyond] = np.nonzero(rewards < check_range('worst_reward', worst_reward, -np.inf))
    if not len(beyond):
        return episode
    length = int(beyond[0]) + 1
    steps = pytree.take(episode.transition_batch, slice(length))._replace(
        reward=np.append(rewards[: length - 1], -check_range('penalty', penalty)),
        done=np.arange(length) == length - 1,
    )
    return dataclasses.replace(episode, transition_batch=steps, return_=None, final_agent_info=None)
