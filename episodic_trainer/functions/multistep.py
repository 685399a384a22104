"""The recursion G_t = a_t + b_t G_{t+1} behind every return, in float64.

Time is the last axis. Nothing is checked here: `array_returns` checks arrays, and `returns` episodes.
"""

import functools

import numpy as np


def scan(a: np.ndarray, b: np.ndarray, last: float | np.ndarray = 0.0) -> np.ndarray:
    """Returns `[..., T]`: G_t = a_t + b_t G_{t+1}, where G_T is `last`."""
    if a.ndim == 1:  # Python's floats are far quicker than NumPy's scalars.
        total = float(last)
        totals = [total := x + y * total for x, y in zip(a[::-1].tolist(), b[::-1].tolist(), strict=True)]
        return np.array(totals[::-1], np.float64)
    returns = np.empty(a.shape)
    for t in reversed(range(a.shape[-1])):
        last = returns[..., t] = a[..., t] + b[..., t] * last
    return returns


def lambda_scan(
    rewards: np.ndarray, discounts: np.ndarray, next_values: np.ndarray, lambda_: float | np.ndarray
) -> np.ndarray:
    """Returns `[..., T]` λ-returns."""
    last = next_values[..., -1] if next_values.size else 0.0
    return scan(rewards + (1 - lambda_) * discounts * next_values, lambda_ * discounts, last)


def discounted_sums(a: np.ndarray, discount: float) -> np.ndarray:
    """Returns what `scan` does for `[T]` when every b is `discount`, without a Python loop where it can."""
    if discount == 1:
        return np.add.accumulate(a[::-1], 0, np.float64)[::-1]
    powers = tabulated_powers(discount)[: len(a)]
    if len(powers) < len(a):
        return scan(a, np.full(len(a), discount))
    return np.add.accumulate((a * powers)[::-1])[::-1] / powers


@functools.lru_cache(32)
def tabulated_powers(discount: float) -> np.ndarray:
    """Returns discount ** t from t = 0, for as long as a reward times it stays far from underflow."""
    with np.errstate(under='ignore'):
        powers = discount ** np.arange(4096.0)
    return powers[powers > 1e-100]


def unroll(a: np.ndarray, b: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unrolls the recursion n steps from every t, or as far as T.

    A window is two of half its length, so about log n passes give them all. Nothing is divided or
    subtracted, which keeps zero and tiny discounts exact.

    Returns:
        `[..., T]` `sums` and `factors`, and `[T]` `ends`, such that G_t = sums_t + factors_t G_{ends_t}.
    """
    length = a.shape[-1]
    n = max(1, min(n, length))
    ends = np.minimum(np.arange(n, length + n), length)
    if n == 1:
        return a, b, ends
    half = n // 2
    sums, factors, _ = unroll(a, b, half)
    sums, factors = sums.astype(np.float64), factors.astype(np.float64)
    sums[..., :-half] += factors[..., :-half] * sums[..., half:]
    factors[..., :-half] *= factors[..., half:]
    if n % 2:  # One more step, after the two halves.
        sums[..., : 1 - n] += factors[..., : 1 - n] * a[..., n - 1 :]
        factors[..., : 1 - n] *= b[..., n - 1 :]
    return sums, factors, ends


def unroll_until(
    a: np.ndarray, b: np.ndarray, n: int, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `unroll`, but a window ends before any later step that `[T]` `stops` marks. It takes n passes."""
    length = a.shape[-1]
    sums, factors, ends = a.astype(np.float64), b.astype(np.float64), np.arange(1, length + 1)
    is_open = np.append(np.logical_not(stops), False)
    for _ in range(min(n, length) - 1):
        rows = is_open[ends].nonzero()[0]
        steps = ends[rows]
        sums[..., rows] += factors[..., rows] * a[..., steps]
        factors[..., rows] *= b[..., steps]
        ends[rows] += 1
    return sums, factors, ends
