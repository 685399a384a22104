"""Elo ratings from the results of games, by the Bradley-Terry model. It is array maths alone."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from episodic_trainer.core.errors import UsageError

_ELO_PER_LOGIT = 400 / math.log(10)
_MAX_STEPS = 200
_LONGEST_STEP = 150  # Newton's method overshoots where the likelihood is flat.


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
    ratings = np.full(len(points), np.mean(list(anchors.values())))
    ratings[list(anchors)] = list(anchors.values())
    covariance, block = np.zeros_like(points), np.ix_(free, free)
    for _ in range(_MAX_STEPS):
        slope, information = _derivatives(ratings, points)
        covariance[block] = np.linalg.inv(information[block])
        if _take_step(ratings, covariance @ slope):
            break
    return ratings, covariance


def update_elo(
    ratings: np.ndarray, covariance: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Is `fit_elo` for more games among players whose ratings and covariance so far are the prior."""
    updated = ratings.copy()
    for _ in range(_MAX_STEPS):
        slope, information = _derivatives(updated, points)
        # In this form the prior needs no inverse, which it lacks if a rating is certain.
        narrowed = np.linalg.solve(np.eye(len(points)) + covariance @ information, covariance)
        target = ratings + narrowed @ (slope + information @ (updated - ratings))
        if _take_step(updated, target - updated):
            break
    return updated, narrowed


def _derivatives(ratings: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the gradient of the log-likelihood, and its negated Hessian."""
    games = points + points.T
    expected = 0.5 + 0.5 * np.tanh((ratings[:, None] - ratings) / _ELO_PER_LOGIT / 2)
    weights = games * expected * (1 - expected) / _ELO_PER_LOGIT**2
    return (points - games * expected).sum(1) / _ELO_PER_LOGIT, np.diag(weights.sum(1)) - weights


def _take_step(ratings: np.ndarray, step: np.ndarray) -> bool:
    """Moves the ratings in place, and says whether they have settled."""
    longest = np.abs(step).max()
    ratings += step / max(1, longest / _LONGEST_STEP)
    return bool(longest < 1e-7)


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
