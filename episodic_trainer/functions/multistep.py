"""The recursion G_t = a_t + b_t G_{t+1} behind every return, in float64 and in time linear in T."""

import functools

import numpy as np

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.functions import episode_fields


def scan(a: np.ndarray, b: np.ndarray, last: float = 0.0) -> np.ndarray:
    """Returns `[T]`: G_t = a_t + b_t G_{t+1}, where G_T is `last`."""
    total = float(last)
    totals = [total := x + y * total for x, y in zip(a[::-1].tolist(), b[::-1].tolist(), strict=True)]
    return np.array(totals[::-1], np.float64)


def discounted_sums(a: np.ndarray, discount: float) -> np.ndarray:
    """Returns what `scan` does when every b is `discount`, without a Python loop where it can."""
    if discount == 1:
        return np.add.accumulate(a[::-1], 0, np.float64)[::-1]
    powers = _powers(discount)[: len(a)]
    if len(powers) < len(a):
        return scan(a, np.full(len(a), discount))
    return np.add.accumulate((a * powers)[::-1])[::-1] / powers


@functools.lru_cache(32)
def _powers(discount: float) -> np.ndarray:
    """Returns discount ** t from t = 0, for as long as a reward times it stays far from underflow."""
    with np.errstate(under='ignore'):
        powers = discount ** np.arange(4096.0)
    return powers[powers > 1e-100]


def unroll(a: np.ndarray, b: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unrolls the recursion n steps from every t, or as far as T.

    A window is the end of one block of n steps followed by the start of the next, so two passes give
    them all. Nothing is divided or subtracted, which keeps zero and tiny discounts exact.

    Returns:
        `sums`, `factors` and `ends`, each `[T]`, such that G_t = sums_t + factors_t G_{ends_t}.
    """
    length = len(a)
    n = max(1, min(n, length))
    ends = np.minimum(np.arange(n, length + n), length)
    if n == 1:
        return a, b, ends
    padding = -length % n + n
    a = np.concatenate([a, np.zeros(padding)]).reshape(-1, n)
    b = np.concatenate([b, np.ones(padding)]).reshape(-1, n)

    within = b[:-1].copy()
    within[:, -1] = 0
    tail_sums = scan(a[:-1].ravel(), within.ravel())[:length]
    tail_factors = np.cumprod(b[:-1, ::-1], axis=1)[:, ::-1].ravel()[:length]

    head_sums, head_factors = np.zeros_like(a[1:]), np.ones_like(b[1:])
    head_factors[:, 1:] = np.cumprod(b[1:, :-1], axis=1)
    head_sums[:, 1:] = np.cumsum((a[1:] * head_factors)[:, :-1], axis=1)
    return (
        tail_sums + tail_factors * head_sums.ravel()[:length],
        tail_factors * head_factors.ravel()[:length],
        ends,
    )


def step_factors(episode: Episode, discount: float) -> np.ndarray:
    """Returns `[T]`: what carries a value from step t+1 back to step t.

    That is the discount times the step's own, negated where the mover changes, and 0 on termination.
    The last one has the right sign only if `knows_final_mover`.
    """
    done = episode_fields.done(episode)
    factors = np.where(done, 0.0, check_range('discount', discount, 0, 1))
    own = getattr(episode.transition_batch, 'discount', None)
    if own is not None:
        factors *= episode_fields.per_step(own, 'transition_batch.discount', len(done))
    players = episode_fields.agent_infos(episode).get('player')
    if players is not None:
        players = episode_fields.per_step(players, "agent_info['player']", len(done))
        # Games often name a player of its own for the terminal state, who never moves.
        final = None if done[-1:].any() else episode_fields.final_info(episode, 'player')
        players = np.append(players, players[-1:] if final is None else final_number(episode, 'player'))
        if len(distinct := set(players.tolist())) > 2:
            raise UsageError(
                f"agent_info['player'] names the players {sorted(distinct)}, but returns from the "
                "mover's side need a zero-sum game of two players. Write a target function for this game, "
                'or record the players under another key if they share one reward.'
            )
        factors[(players[1:] != players[:-1]) & ~done] *= -1
    return factors


def has_constant_factor(episode: Episode) -> bool:
    """Says whether all the `step_factors` before the last are plainly the discount itself."""
    steps = episode.transition_batch
    done = getattr(steps, 'done', None)
    return (
        getattr(steps, 'discount', None) is None
        and episode_fields.agent_infos(episode).get('player') is None
        and type(done) is np.ndarray
        and done.shape == (len(steps.reward),)
        and not np.count_nonzero(done[:-1])
    )


def knows_final_mover(episode: Episode) -> bool:
    """Says whether it is known whose side a value of the final observation is from."""
    solo = episode_fields.agent_infos(episode).get('player') is None
    return solo or episode_fields.final_info(episode, 'player') is not None


def final_number(episode: Episode, key: str) -> float:
    """Returns `final_agent_info[key]`, which was recorded and must be one number."""
    value = np.asarray(episode_fields.final_info(episode, key))
    if value.size != 1:
        raise UsageError(f'final_agent_info[{key!r}] must be one number, but it has shape {value.shape}.')
    return value.item()
