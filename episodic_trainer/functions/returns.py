"""Returns and advantages of an episode: the maths of `array_returns`, on the episode's own fields."""

from collections.abc import Callable

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.functions import episode_fields, multistep


@configurable
def target_return(episode: Episode, discount: float = 1.0) -> np.ndarray:
    """Returns `[T, 1]`: the discounted sum of the recorded rewards from each step on. It never bootstraps.

    Each step's own discount applies too. With `agent_info['player']`, a return is from the mover's side.
    """
    return _column(_monte_carlo(episode, discount))


@configurable
def target_n_step_return(episode: Episode, n: int = 1, discount: float = 1.0) -> np.ndarray:
    """Returns `[T, 1]`: the next n discounted rewards (fewer at the end), plus the value after them.

    Values are `agent_info['value']`. A truncated episode ends with `final_agent_info['value']`; without
    that, its last step's return is that step's own value.
    """
    n = check_count('n', n)
    if n >= episode_fields.n_steps(episode) and episode_fields.terminated(episode):
        return _column(_monte_carlo(episode, discount))
    rewards, discounts, values = _bootstrapped_terms(episode, discount)
    sums, discounts, ends = multistep.unroll(rewards, discounts, n)
    return _column(sums + discounts * values[ends])


@configurable
def target_lambda_return(episode: Episode, discount: float = 1.0, lambda_: float = 0.95) -> np.ndarray:
    """Returns `[T, 1]`: the mean of every `target_n_step_return`, with weights (1 − λ) λ^(n − 1)."""
    return _column(_lambda_returns(episode, discount, lambda_)[0])


@configurable
def target_advantage(episode: Episode, discount: float = 1.0, lambda_: float = 0.95) -> np.ndarray:
    """Returns `[T, 1]`: the generalised advantage estimate, or λ-return less `agent_info['value']`."""
    returns, values = _lambda_returns(episode, discount, lambda_)
    return _column(returns - values)


@configurable
def target_action_return(
    episode: Episode,
    return_fn: Callable[[Episode], np.ndarray] = target_return,
    n_actions: int | None = None,
) -> np.ndarray:
    """Returns `[T, A]`: each step's return repeated for every action, to pair with `mask_action_taken`.

    Args:
        episode: The episode.
        return_fn: Gives the `[T, 1]` or `[T]` returns.
        n_actions: A; by default `episode.action_space_size`.
    """
    returns = episode_fields.per_step(
        return_fn(episode), 'The result of return_fn', episode_fields.n_steps(episode)
    )
    return np.repeat(_column(returns), episode_fields.action_count(episode, n_actions), axis=1)


@configurable
def weight_advantage(
    episode: Episode,
    discount: float = 1.0,
    lambda_: float = 0.95,
    temperature: float = 1.0,
    max_weight: float = 20.0,
) -> np.ndarray:
    """Returns `[T]` row weights: min(exp(advantage / temperature), max_weight)."""
    for name, value in (('temperature', temperature), ('max_weight', max_weight)):
        if not check_range(name, value):
            raise UsageError(f'{name} must be above 0, but it is {value!r}.')
    returns, values = _lambda_returns(episode, discount, lambda_)
    with np.errstate(over='ignore'):
        weights = np.exp((returns - values) / temperature)
    return np.minimum(weights, min(max_weight, float(np.finfo(np.float32).max))).astype(np.float32)


def _column(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)[:, None]


def _monte_carlo(episode: Episode, discount: float) -> np.ndarray:
    rewards = episode_fields.field(episode, 'reward')
    rewards = episode_fields.per_step(rewards, 'reward', len(rewards))
    if episode_fields.has_constant_discount(episode):
        return multistep.discounted_sums(rewards, check_range('discount', discount, 0, 1))
    return multistep.scan(rewards, episode_fields.discounts(episode, discount))


def _lambda_returns(episode: Episode, discount: float, lambda_: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `[T]` λ-returns and the `[T]` recorded values."""
    lambda_ = check_range('lambda_', lambda_, 0, 1)
    rewards, discounts, values = _bootstrapped_terms(episode, discount)
    return multistep.lambda_scan(rewards, discounts, values[1:], lambda_), values[:-1]


def _bootstrapped_terms(episode: Episode, discount: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns `[T]` rewards, `[T]` discounts and `[T + 1]` values, with the episode's ending worked in."""
    rewards, discounts = episode_fields.rewards(episode), episode_fields.discounts(episode, discount)
    recorded = episode_fields.agent_info(episode, 'value', 'use target_return, which needs no values')
    values = np.zeros(len(rewards) + 1)
    values[:-1] = episode_fields.per_step(recorded, "agent_info['value']", len(rewards))
    if not episode_fields.terminated(episode):
        has_final_value = episode_fields.final_info(episode, 'value') is not None
        if has_final_value and episode_fields.knows_final_mover(episode):
            values[-1] = episode_fields.final_number(episode, 'value')
        else:
            rewards[-1:], discounts[-1:] = values[-2:-1], 0
    return rewards, discounts, values
