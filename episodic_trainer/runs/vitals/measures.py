"""The maths of a run's vital signs, on arrays."""

import math

import numpy as np

_LEAST_PROBABILITY = 1e-12


def entropy(probabilities: np.ndarray) -> np.ndarray:
    """Returns the entropy of distributions on the last axis, in nats."""
    return 0.0 - np.sum(probabilities * _log(probabilities), -1)


def normal_entropy(deviations: np.ndarray) -> np.ndarray:
    """Returns the entropy of each element of a diagonal normal distribution, in nats."""
    return _log(deviations) + 0.5 * math.log(2 * math.pi * math.e)


def divergence(policy: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Returns KL(policy ‖ prior) for distributions on the last axis, in nats."""
    return np.maximum(0, np.sum(policy * (_log(policy) - _log(prior)), -1))


def disagreement(scores: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Returns the chance that the best of `[N, A]` scores is not `prior`'s best, whose ties are random."""
    favourites = prior == prior.max(-1, keepdims=True)
    return 1 - np.sum(favourites & (scores == scores.max(-1, keepdims=True)), -1) / favourites.sum(-1)


def among(probabilities: np.ndarray, legal: np.ndarray | bool) -> np.ndarray:
    """Returns distributions on the last axis, given that the outcome is `legal`."""
    kept = np.where(legal, np.maximum(probabilities, _LEAST_PROBABILITY), 0.0)
    return kept / np.maximum(kept.sum(-1, keepdims=True), _LEAST_PROBABILITY)


def softmax(logits: np.ndarray) -> np.ndarray:
    return among(np.exp(logits - logits.max(-1, keepdims=True)), True)


def are_distributions(rows: np.ndarray) -> bool:
    return rows.shape[-1] > 1 and bool((rows >= 0).all() and np.allclose(rows.sum(-1), 1, atol=1e-3))


def explained_variance(
    targets: np.ndarray, predictions: np.ndarray, counted: np.ndarray, legal: np.ndarray | None = None
) -> float | None:
    """Returns R²: 1 − the predictions' squared error ÷ that of each element's mean. `None` if that is 0.

    All arrays are `[N, ...]`. With `legal`, the mean is a distribution, and is confined to the legal moves.
    """
    targets = np.where(counted, targets, 0).astype(float)
    mean = targets.sum(0) / np.maximum(counted.sum(0), 1)
    guesses = mean if legal is None else among(mean, legal)
    error, variance = (np.sum(np.square(each - targets), where=counted) for each in (predictions, guesses))
    return float(1 - error / variance) if variance > 1e-12 * np.square(targets).sum() else None


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, _LEAST_PROBABILITY))
