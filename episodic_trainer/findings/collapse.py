"""Noticing that a run has lost most of what it had learned."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.findings.facts import Facts, is_number
from episodic_trainer.findings.finding import Finding, figure
from episodic_trainer.findings.symptoms import LOWER_RATE

_STAGE = 'curriculum/stage'
_WINDOW = 3
_ELO_ERROR = 60.0  # That of a rating from a few dozen games.


def collapse(facts: Facts) -> Iterator[Finding]:
    """The latest scores lie far below an earlier peak, by more than noise can explain.

    "Far" is half of the gain for three scores in a row, or nearly all of it for the last one.
    """
    metric = _metric(facts)
    lines = _of_last_stage(facts, metric) if metric else []
    if metric is None or len(lines) < 3:
        return
    sign = -1 if facts.directions.of(metric) == 'min' else 1
    scores = sign * np.array([line[metric] for line in lines], float)
    variances = _variances(lines, metric, scores)
    z = 2 + math.sqrt(2 * math.log(len(scores)))  # The best of many noisy scores is itself too high.

    def exceeds(high: slice, low: slice) -> bool:
        # A score of all successes or all failures has no spread, and so borrows the other's.
        variance = max(variances[high].mean(), variances[low].mean())
        error = math.sqrt(variance * (1 / len(scores[high]) + 1 / len(scores[low])))
        return scores[high].mean() - scores[low].mean() > z * error

    for n_last, least_share in ((_WINDOW, 0.5), (1, 0.85)):
        last = slice(-n_last, None)
        for width in (width for width in (_WINDOW, 1) if width + n_last <= len(scores)):
            start = int(np.convolve(scores[:-n_last], np.ones(width), 'valid').argmax())
            peak, best = slice(start, start + width), start + int(scores[start : start + width].argmax())
            gain = _gain(scores, peak, lines[best], metric, may_start_there=n_last > 1)
            if (
                gain
                and scores[peak].mean() - scores[last].max() >= least_share * gain
                and exceeds(peak, last)
            ):
                yield _finding(metric, lines[best], lines[-1])
                return


def _metric(facts: Facts) -> str | None:
    """Returns the metric that tells how well the run plays. A game's return does only against an opponent."""
    has_opponent = facts.bindings.get('Experiment.opponent') is not None
    if facts.is_game and not has_opponent:
        return 'rating/elo' if 'rating/elo' in facts.names else None
    own = [name for name in facts.names if name.startswith('eval/') and facts.directions.is_sure(name)]
    candidates = ['eval/return_mean', *own, *['collect/return_mean'] * (not facts.is_game)]
    return next((name for name in candidates if name in facts.names), None)


def _of_last_stage(facts: Facts, metric: str) -> list[dict[str, Any]]:
    """Returns the lines with `metric` since a curriculum last changed the task."""
    lines = facts.having(metric)
    return [line for line in lines if line.get(_STAGE) == lines[-1].get(_STAGE)]


def _variances(lines: list[dict[str, Any]], metric: str, scores: np.ndarray) -> np.ndarray:
    """Returns the square of each score's standard error."""
    group = metric.partition('/')[0]
    names = f'{group}/return_std', 'eval/n_episodes' if group == 'eval' else 'collect/episodes'
    between = float(np.median(np.abs(np.diff(scores)))) ** 2  # What neighbours tell of the noise.
    if not metric.endswith('/return_mean') or not all(
        is_number(x.get(name)) for x in lines for name in names
    ):
        return np.full(len(scores), max(between, _ELO_ERROR**2 * (metric == 'rating/elo')))
    deviations, counts = (np.array([line[name] for line in lines], float) for name in names)
    within = deviations**2 / np.maximum(counts - 1, 1)
    return np.maximum(within, between if counts.min() < 4 else np.median(within))


def _gain(scores: np.ndarray, peak: slice, line: dict[str, Any], metric: str, may_start_there: bool) -> float:
    """Returns how much had been learned at a peak, or 0 if it is no achievement."""
    group, top = metric.partition('/')[0], scores[peak].mean()
    solved = line.get(f'{group}/solved_rate')
    if solved == 0 and line.get(f'{group}/return_std') == 0 and top <= 0:  # It only avoided penalties.
        return 0.0
    # The very worst may be an untrained network's disaster, beside which all else looks good.
    before = np.sort(scores[: peak.start])
    gain = top - before[int(len(before) > 2 and top - before[1] > abs(top))] if len(before) else 0.0
    if gain > 0.1 * abs(top) or (gain > 0 and np.ptp(scores) < 2 * gain):
        return float(gain)
    # It began at its peak, as from another run's weights. Only a success, or a positive score, can be lost.
    is_success = is_number(solved) and solved >= 0.5
    return float(abs(top)) if may_start_there and (top > 0 or is_success) else 0.0


def _finding(metric: str, best: dict[str, Any], last: dict[str, Any]) -> Finding:
    name = {'eval/return_mean': 'The evaluation return', 'collect/return_mean': 'The collected return'}
    evidence = (
        f'{name.get(metric, metric)} reached {figure(best[metric])} at epoch {best["epoch"]:,}, and was '
        f'{figure(last[metric])} at epoch {last["epoch"]:,}. That is more than noise.'
    )
    before, after = (line.get('train/policy/entropy') for line in (best, last))
    if is_number(before) and is_number(after) and after < before / 2:
        evidence += f" Meanwhile the policy's entropy fell from {figure(before)} to {figure(after)}."
    return Finding(
        'The run collapsed',
        evidence,
        f'The best network is kept: use it with --best. {LOWER_RATE}, average the weights with Adam.use_ema '
        '= True, or raise SupervisedTrainer.replay_buffer_capacity, so that failures are not forgotten.',
    )
