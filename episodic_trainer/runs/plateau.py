"""Telling from noisy scores of any scale that they no longer improve."""

from collections.abc import Sequence

import numpy as np

PATIENCE = 12
"""The fewest evaluations without an improvement that make a plateau."""

LONG_PATIENCE = 5 * PATIENCE
"""The fewest, if the score is still where it began."""

_LEAST_WINDOW = 3
_LEAST_GAIN = 0.005  # Of the range of the scores. Without it, a score without noise could creep on forever.


def is_plateau(scores: Sequence[float], errors: Sequence[float]) -> bool:
    """Says whether the later half of the scores, and at least `PATIENCE`, is no better than the rest.

    Each part counts with the best moving average that begins in it. A lead must exceed the noise.

    Args:
        scores: One for each evaluation. Higher is better.
        errors: Their standard errors, or 0 where those are unknown.
    """
    n_later = max(PATIENCE, len(scores) // 2)
    window = max(_LEAST_WINDOW, n_later // 4)
    if len(scores) <= n_later:
        return False
    later = np.array(scores[-n_later:])
    # For normal noise the median step is about its deviation, and a jump or a collapse hardly moves it.
    noise = max(np.median(np.abs(np.diff(later))), np.median(errors[-n_later:]))
    if np.median(later) - scores[0] <= 2 * noise and len(scores) < LONG_PATIENCE:
        return False
    averages = np.lib.stride_tricks.sliding_window_view(scores, window).mean(axis=1)
    n_earlier = len(scores) - n_later
    gain = averages[n_earlier:].max() - averages[:n_earlier].max()
    return bool(gain <= max(noise * np.sqrt(2 / window), _LEAST_GAIN * np.ptp(averages)))
