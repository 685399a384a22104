"""Returns and advantages of plain arrays, for a `batch_transform` or a loop of your own."""

import numpy as np
from numpy.typing import ArrayLike

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.signatures import as_numbers
from episodic_trainer.functions import multistep

_RANGES = {'discounts': (-1, 1), 'lambda_': (0, 1), 'ratios': (0, np.inf)}


@configurable
def discounted_returns(rewards: ArrayLike, discounts: ArrayLike, final_value: ArrayLike = 0.0) -> np.ndarray:
    """Returns `[..., T]` Monte Carlo returns: G_t = r_t + γ_t G_{t+1}, where G_T is `final_value`.

    They need no value function, but vary the most (Sutton and Barto, 2018, chapter 5).

    Args:
        rewards: The rewards r of steps 0 to T − 1, on the last axis. Any axes before it are batch axes.
        discounts: The discounts γ of the same steps, or one number for all, from −1 to 1. Use 0 on
            termination, and a negative one where the turn passes to an opponent.
        final_value: The value of state T, which follows the last step: `[...]`, or one number for all.
    """
    rewards, discounts = _steps(rewards, discounts=discounts)
    return multistep.scan(rewards, discounts, _checked('final_value', final_value, rewards.shape[:-1]))


@configurable
def n_step_returns(rewards: ArrayLike, discounts: ArrayLike, next_values: ArrayLike, n: int) -> np.ndarray:
    """Returns `[..., T]` n-step returns: G_t = r_t + γ_t (r_{t+1} + ... + γ_{t+n−1} v_{t+n}).

    A larger n relies less on the values, and varies more (Sutton and Barto, 2018, chapter 7).

    Args:
        rewards: The rewards r of steps 0 to T − 1, on the last axis. Any axes before it are batch axes.
        discounts: The discounts γ of the same steps, or one number for all, from −1 to 1. Use 0 on
            termination, and a negative one where the turn passes to an opponent.
        next_values: The values v of states 1 to T, which those steps lead to.
        n: The most rewards in a return. Those near the end have fewer, and bootstrap from v_T.
    """
    rewards, discounts, next_values = _steps(rewards, discounts=discounts, next_values=next_values)
    sums, discounts, ends = multistep.unroll(rewards, discounts, check_count('n', n))
    return sums + discounts * next_values[..., ends - 1]


@configurable
def lambda_returns(
    rewards: ArrayLike, discounts: ArrayLike, next_values: ArrayLike, lambda_: ArrayLike = 0.95
) -> np.ndarray:
    """Returns `[..., T]` λ-returns: G_t = r_t + γ_t ((1 − λ_t) v_{t+1} + λ_t G_{t+1}), where G_T is v_T.

    They are the value targets of TD(λ), which blend all n-step returns (Sutton and Barto, 2018, chapter 12).

    Args:
        rewards: The rewards r of steps 0 to T − 1, on the last axis. Any axes before it are batch axes.
        discounts: The discounts γ of the same steps, or one number for all, from −1 to 1. Use 0 on
            termination, and a negative one where the turn passes to an opponent.
        next_values: The values v of states 1 to T, which those steps lead to.
        lambda_: λ of each step, or one number for all: 0 gives one-step returns, and 1 Monte Carlo returns.
    """
    arrays = _steps(rewards, discounts=discounts, next_values=next_values, lambda_=lambda_)
    return multistep.lambda_scan(*arrays)


@configurable
def generalized_advantages(
    rewards: ArrayLike,
    discounts: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    lambda_: ArrayLike = 0.95,
) -> np.ndarray:
    """Returns `[..., T]` advantages: A_t = r_t + γ_t v_{t+1} − v_t + γ_t λ_t A_{t+1}, where A_T is 0.

    They weight the policy gradient of on-policy steps (GAE: Schulman et al., 2016, arXiv:1506.02438).

    Args:
        rewards: The rewards r of steps 0 to T − 1, on the last axis. Any axes before it are batch axes.
        discounts: The discounts γ of the same steps, or one number for all, from −1 to 1. Use 0 on
            termination, and a negative one where the turn passes to an opponent.
        values: The values v of states 0 to T − 1, which those steps start from.
        next_values: The values v of states 1 to T, which those steps lead to.
        lambda_: λ of each step, or one number for all: 0 gives one-step errors, and 1 Monte Carlo returns
            minus v.
    """
    rewards, discounts, values, next_values, lambda_ = _steps(
        rewards, discounts=discounts, values=values, next_values=next_values, lambda_=lambda_
    )
    errors = rewards + discounts * next_values - values
    return multistep.scan(errors, discounts * lambda_)


@configurable
def vtrace(
    rewards: ArrayLike,
    discounts: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    ratios: ArrayLike,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns V-trace's value targets v + D and policy advantages A, both `[..., T]`.

    With δ_t = r_t + γ_t v_{t+1} − v_t and D_T = 0, D_t = ρ_t δ_t + γ_t c_t D_{t+1} and A_t = ρ_t (δ_t +
    γ_t D_{t+1}). They suit steps that another policy played (Espeholt et al., 2018, arXiv:1802.01561).

    Args:
        rewards: The rewards r of steps 0 to T − 1, on the last axis. Any axes before it are batch axes.
        discounts: The discounts γ of the same steps, or one number for all, from −1 to 1. Use 0 on
            termination, and a negative one where the turn passes to an opponent.
        values: The values v of states 0 to T − 1, which those steps start from.
        next_values: The values v of states 1 to T, which those steps lead to.
        ratios: For each step, the action's probability under the learner, divided by its probability when it
            was played. Use 0 for padding.
        max_rho: ρ is the ratio clipped to this, and weights the step's own error.
        max_c: c is the ratio clipped to this, and weights the errors of later steps.
    """
    rewards, discounts, values, next_values, ratios = _steps(
        rewards, discounts=discounts, values=values, next_values=next_values, ratios=ratios
    )
    rhos = np.minimum(ratios, check_range('max_rho', max_rho))
    cs = np.minimum(ratios, check_range('max_c', max_c))
    errors = rewards + discounts * next_values - values
    corrections = multistep.scan(rhos * errors, discounts * cs)
    errors[..., :-1] += discounts[..., :-1] * corrections[..., 1:]
    return values + corrections, rhos * errors


def _steps(rewards: ArrayLike, **others: ArrayLike) -> list[np.ndarray]:
    """Returns `rewards` and then the others, as float64 arrays of one shape."""
    rewards = as_numbers(rewards, 'rewards').astype(np.float64)
    if rewards.ndim == 0 or rewards.shape[-1] == 1 < rewards.size:
        raise UsageError(
            f'rewards must have time on its last axis, but its shape is {rewards.shape}. Turn columns into '
            'steps with [..., 0]. For a batch of single steps, use rewards + discounts * next_values.'
        )
    return [rewards, *(_checked(name, value, rewards.shape) for name, value in others.items())]


def _checked(name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = as_numbers(value, name).astype(np.float64)
    if array.shape != shape and (array.ndim or name in ('values', 'next_values')):
        raise UsageError(f'{name} must have shape {shape} to match rewards, but it has shape {array.shape}.')
    low, high = _RANGES.get(name, (-np.inf, np.inf))
    outside = array[(array < low) | (array > high)]
    if outside.size:
        raise UsageError(f'{name} must be from {low} to {high}, but it holds {outside[0]:g}.')
    return np.broadcast_to(array, shape)
