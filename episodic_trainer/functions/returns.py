"""Returns and advantages of an episode: the maths of `array_returns`, on the episode's own fields.

With `agent_info['player_rewards']` the sums are taken in a row for each player, `[P, T]`, and each step's
results are then turned so that its mover's comes first.
"""

from collections.abc import Callable

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.players import from_seat
from episodic_trainer.core.pytree import named_leaves
from episodic_trainer.functions import episode_fields, multistep
from episodic_trainer.functions.loaded_kernels import loaded_kernels


@configurable
def target_return(episode: Episode, discount: float = 1.0) -> np.ndarray:
    """Returns `[T, 1]`: the discounted sum of the recorded rewards from each step on. It never bootstraps.

    With `agent_info['player']`, a return is from the side of the player to move. With
    `agent_info['player_rewards']` for P players, the result is `[T, P]`: the return of the player to move,
    then the next player's, and so on.

    Args:
        episode: An episode of T steps.
        discount: The discount for each step, from 0 to 1. It multiplies any in `transition_batch.discount`.
    """
    if (kernels := loaded_kernels()) and (steps := episode_fields.plain_rewards(episode)):
        rewards, done = steps
        powers = multistep.tabulated_powers(check_range('discount', discount, 0, 1))
        returns = np.empty((len(rewards), 1), np.float32)
        if len(rewards) <= len(powers) and kernels.discounted_column(rewards, done, powers, returns):
            return returns
    return _target(episode, _monte_carlo(episode, discount))


@configurable
def target_n_step_return(episode: Episode, n: int = 1, discount: float = 1.0) -> np.ndarray:
    """Returns `[T, 1]`: the next n discounted rewards (fewer at the end), plus the value after them.

    A truncated episode bootstraps from `final_agent_info['value']`. Without that, its last step's return is
    that step's own value. Games are treated as in `target_return`.

    Args:
        episode: An episode of T steps, whose `agent_info['value']` holds the values.
        n: The most rewards that are summed before bootstrapping.
        discount: The discount for each step, from 0 to 1. It multiplies any in `transition_batch.discount`.
    """
    n = check_count('n', n)
    if n >= episode_fields.n_steps(episode) and episode_fields.terminated(episode):
        return _target(episode, _monte_carlo(episode, discount))
    rewards, discounts, values = _bootstrapped_terms(episode, discount)
    sums, discounts, ends = multistep.unroll(rewards, discounts, n)
    return _target(episode, sums + discounts * values[..., ends])


@configurable
def target_lambda_return(episode: Episode, discount: float = 1.0, lambda_: float = 0.95) -> np.ndarray:
    """Returns `[T, 1]` λ-returns: the mean of every `target_n_step_return`, weighted by (1 − λ) λ^(n − 1).

    Args:
        episode: An episode of T steps, whose `agent_info['value']` holds the values.
        discount: The discount for each step, from 0 to 1. It multiplies any in `transition_batch.discount`.
        lambda_: λ, from 0 (the one-step return) to 1 (the return of the whole episode).
    """
    return _target(episode, _lambda_returns(episode, discount, lambda_)[0])


@configurable
def target_advantage(episode: Episode, discount: float = 1.0, lambda_: float = 0.95) -> np.ndarray:
    """Returns `[T, 1]` generalised advantage estimates: the λ-return minus the recorded value.

    In a game, it is the advantage of the player to move.

    Args:
        episode: An episode of T steps, whose `agent_info['value']` holds the values.
        discount: The discount for each step, from 0 to 1. It multiplies any in `transition_batch.discount`.
        lambda_: λ, from 0 (the one-step return) to 1 (the return of the whole episode).
    """
    return _column(_advantages(episode, discount, lambda_))


@configurable
def target_action_return(
    episode: Episode,
    return_fn: Callable[[Episode], np.ndarray] = target_return,
    n_actions: int | None = None,
) -> np.ndarray:
    """Returns `[T, A]`: each step's return repeated for every action, to pair with `mask_action_taken`.

    Args:
        episode: An episode of T steps with discrete actions.
        return_fn: A function from the episode to `[T, 1]` or `[T]` returns. If it gives one for each player,
            that of the player to move is used.
        n_actions: A, the number of actions. `None` stands for `episode.action_space_size`.
    """
    returns = return_fn(episode)
    for_each = episode_fields.has_player_rewards(episode)
    if for_each and np.shape(returns) == episode_fields.player_rewards(episode).shape:
        returns = np.asarray(returns)[:, 0]
    returns = episode_fields.per_step(returns, 'The result of return_fn', episode_fields.n_steps(episode))
    return np.repeat(_column(returns), episode_fields.action_count(episode, n_actions), axis=1)


@configurable
def target_return_and_action(
    episode: Episode, return_fn: Callable[[Episode], np.ndarray] = target_return
) -> np.ndarray:
    """Returns `[T, 1 + D]`, for an `ActionValues` head: each step's return, then its action's D elements.

    Args:
        episode: An episode of T steps. The leaves of a nested action are flattened and joined.
        return_fn: A function from the episode to `[T, 1]` or `[T]` returns.
    """
    length = episode_fields.n_steps(episode)
    returns = episode_fields.per_step(return_fn(episode), 'The result of return_fn', length)
    action = episode_fields.field(episode, 'action')
    parts = named_leaves(action).values() if isinstance(action, dict | tuple) else [action]
    columns = [episode_fields.columns(part, 'action').reshape(length, -1) for part in parts]
    return np.concatenate([_column(returns), *columns], 1)


@configurable
def weight_advantage(
    episode: Episode,
    discount: float = 1.0,
    lambda_: float = 0.95,
    temperature: float = 1.0,
    max_weight: float = 20.0,
) -> np.ndarray:
    """Returns `[T]` row weights: `min(exp(advantage / temperature), max_weight)`.

    The advantage is that of `target_advantage`.

    Args:
        episode: An episode of T steps, whose `agent_info['value']` holds the values.
        discount: The discount for each step, from 0 to 1. It multiplies any in `transition_batch.discount`.
        lambda_: λ, from 0 (the one-step return) to 1 (the return of the whole episode).
        temperature: Above 0, in the units of the rewards. A lower one favours the better actions more.
        max_weight: The largest row weight. An action whose advantage is 0 has the weight 1.
    """
    for name, value in (('temperature', temperature), ('max_weight', max_weight)):
        if not check_range(name, value):
            raise UsageError(f'{name} must be above 0, but it is {value!r}.')
    advantages = _advantages(episode, discount, lambda_)
    with np.errstate(over='ignore'):
        weights = np.exp(advantages / temperature)
    return np.minimum(weights, min(max_weight, float(np.finfo(np.float32).max))).astype(np.float32)


def _column(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)[:, None]


def _target(episode: Episode, sums: np.ndarray) -> np.ndarray:
    """Returns `[T]` sums as `[T, 1]` float32, and `[P, T]` as `[T, P]`."""
    return _column(sums) if sums.ndim == 1 else _from_movers(episode, sums).astype(np.float32)


def _from_movers(episode: Episode, sums: np.ndarray) -> np.ndarray:
    return from_seat(sums.T, episode_fields.seats(episode, len(sums))[:-1])


def _advantages(episode: Episode, discount: float, lambda_: float) -> np.ndarray:
    """Returns the movers' own, `[T]`."""
    advantages = np.subtract(*_lambda_returns(episode, discount, lambda_))
    return advantages if advantages.ndim == 1 else _from_movers(episode, advantages)[:, 0]


def _monte_carlo(episode: Episode, discount: float) -> np.ndarray:
    if episode_fields.has_player_rewards(episode):
        rows, discounts = (
            episode_fields.player_rewards(episode).T,
            episode_fields.discounts(episode, discount),
        )
        return np.array([multistep.scan(row, discounts) for row in rows])
    rewards = episode_fields.field(episode, 'reward')
    rewards = episode_fields.per_step(rewards, 'reward', len(rewards))
    if episode_fields.has_constant_discount(episode):
        return multistep.discounted_sums(rewards, check_range('discount', discount, 0, 1))
    return multistep.scan(rewards, episode_fields.discounts(episode, discount))


def _lambda_returns(episode: Episode, discount: float, lambda_: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `[..., T]` λ-returns and the `[..., T]` recorded values."""
    lambda_ = check_range('lambda_', lambda_, 0, 1)
    rewards, discounts, values = _bootstrapped_terms(episode, discount)
    return multistep.lambda_scan(rewards, discounts, values[..., 1:], lambda_), values[..., :-1]


def _bootstrapped_terms(episode: Episode, discount: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns `[..., T]` rewards, `[T]` discounts and `[..., T + 1]` values, with the ending worked in."""
    discounts, terminated = episode_fields.discounts(episode, discount), episode_fields.terminated(episode)
    recorded = episode_fields.agent_info(episode, 'value', 'use target_return, which needs no values')
    final = episode_fields.final_info(episode, 'value')
    continues = not terminated and final is not None and episode_fields.knows_final_mover(episode)
    if episode_fields.has_player_rewards(episode):
        rewards = episode_fields.player_rewards(episode)
        values: np.ndarray = np.zeros((len(rewards) + 1, rewards.shape[1]))
        values[:-1] = episode_fields.player_values(recorded, "agent_info['value']", rewards.shape)
        if continues:
            values[-1] = episode_fields.player_values(final, "final_agent_info['value']", rewards.shape[1:])
        rewards, values = rewards.T, from_seat(values, -episode_fields.seats(episode, rewards.shape[1])).T
    else:
        rewards = episode_fields.rewards(episode)
        values = np.zeros(len(rewards) + 1)
        values[:-1] = episode_fields.per_step(recorded, "agent_info['value']", len(rewards))
        if continues:
            values[-1] = episode_fields.final_number(episode, 'value')
    if not (terminated or continues):
        rewards[..., -1:], discounts[-1:] = values[..., -2:-1], 0
    return rewards, discounts, values
