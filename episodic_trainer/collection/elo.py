"""Elo ratings from the results of games, by the Bradley-Terry model. It is array maths alone."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from episodic_trainer.core.errors import UsageError

_ELO_PER_LOGIT = 400 / math.log(10)
_LONGEST_STEP = 1.0  # In logits. Newton's method overshoots where the likelihood is flat.


def fit_elo(points: np.ndarray, anchors: Mapping[int, float]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the likeliest `[N]` ratings, and their `[N, N]` covariance.

    Player i is expected to score `1 / (1 + 10 ** ((R[j] - R[i]) / 400))` against j. As a prior, each player
    has at most one more game, a draw that is shared among its opponents, so a clean sweep stays finite.

    Args:
        points: `[N, N]`, what i has scored against j in independent games: 1 for a win and 0.5 for a draw.
        anchors: The ratings that are given, by index. Games must link every other player to one of these.
    """
    has_met = points + points.T > 0
    linked = np.isin(np.arange(len(points)), list(anchors))
    free = np.flatnonzero(~linked)
    for _ in free:
        linked = linked | has_met[linked].any(0)
    if not linked.all():
        raise UsageError(f'No games link the players {np.flatnonzero(~linked).tolist()} to an anchor.')
    n_opponents = np.maximum(has_met.sum(1), 1)
    points = points + 0.5 * has_met / np.maximum.outer(n_opponents, n_opponents)
    games, block = points + points.T, np.ix_(free, free)

    logits = np.full(len(points), np.mean(list(anchors.values())) / _ELO_PER_LOGIT)
    logits[list(anchors)] = np.array(list(anchors.values())) / _ELO_PER_LOGIT
    covariance = np.zeros_like(games)
    for _ in range(200):
        expected = 0.5 + 0.5 * np.tanh((logits[:, None] - logits) / 2)
        weights = games * expected * (1 - expected)
        covariance[block] = np.linalg.inv((np.diag(weights.sum(1)) - weights)[block])
        step = covariance @ (points - games * expected).sum(1)
        longest = np.abs(step).max()
        logits += step / max(1, longest / _LONGEST_STEP)
        if longest < 1e-10:
            break
    return _ELO_PER_LOGIT * logits, _ELO_PER_LOGIT**2 * covariance


def margin(covariance: np.ndarray, one: int, other: int) -> float:
    """Returns half the width of the 95% interval for the difference between two ratings."""
    variance = covariance[one, one] + covariance[other, other] - 2 * covariance[one, other]
    return 1.96 * math.sqrt(max(variance, 0))


def independent_games(scores: np.ndarray, rounds: Sequence[Hashable]) -> float:
    """Returns how many independent games some rounds are worth, which is at most their number of games.

    A round that repeats another move for move adds nothing. The games of a round share an opening, so they
    count for less if their results go together.

    Args:
        scores: `[R, G]`, one side's score from 0 to 1 in each game of each round.
        rounds: `[R]`, equal for rounds that went the same way.
    """
    mean, size = scores.mean(), scores.shape[1]
    if_independent = mean * (1 - mean) / size
    inflation = max(1.0, scores.mean(1).var() / if_independent) if if_independent else 1.0
    return float(size * len(set(rounds)) / inflation)
