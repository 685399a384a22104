"""Whether a run's search helps its network."""

import statistics
from typing import Any

from episodic_trainer.findings.facts import Facts
from episodic_trainer.findings.finding import figure
from episodic_trainer.rankings.scores import mean_interval
from episodic_trainer.runs.vitals.record import SearchTrial

_VERDICTS = {
    'helps': 'The search helps the network',
    'hurts': 'The search does worse than the network alone',
    'unclear': 'The search makes no clear difference',
    'unknown': 'Whether the search helps has not been measured',
}
_MEASURE = 'diagnose RUN --play 200 plays the latest network with and without it.'


def search_help(facts: Facts) -> dict[str, Any] | None:
    """Returns what docs/diagnose.md lists under 'search'; `None` for a run that is not known to have one."""
    changes, trial = facts.values('collect/search_changes'), facts.trial
    if not (trial or len(changes) or (facts.observed and facts.observed.has_search)):
        return None
    result = _judged(trial) if trial else {'verdict': 'unknown', 'evidence': _from_log(facts)}
    sentences = [result['evidence']]
    if len(changes):
        moved = facts.values('collect/search_kl')
        by = f', at a KL divergence of {figure(moved[-1])} from its policy' if len(moved) else ''
        sentences.append(
            f"In the latest epoch it preferred another move than the network's in {changes[-1]:.0%} of "
            f'steps{by}.'
        )
    if not trial and 'Experiment.env' in facts.bindings:
        sentences.append(_MEASURE)
    return {'title': _VERDICTS[result['verdict']], **result, 'evidence': ' '.join(filter(None, sentences))}


def _judged(trial: SearchTrial) -> dict[str, Any]:
    """The gain is in return, or in a game the score above an even one."""
    n_episodes, score = len(trial.with_search), statistics.fmean(trial.with_search)
    baseline = trial.alone or [0.5] * n_episodes
    interval: Any = mean_interval(
        [ours - other for ours, other in zip(trial.with_search, baseline, strict=True)]
    )
    gain, low, high = interval
    alone = statistics.fmean(baseline)
    if trial.alone:
        evidence = (
            f'On the same {n_episodes:,} seeds, the network of epoch {trial.epoch:,} returned '
            f'{figure(alone)} alone and {figure(score)} with {trial.search}: a gain of {figure(gain)} (95% '
            f'interval {figure(low)} to {figure(high)}).'
        )
    else:
        evidence = (
            f'In {n_episodes:,} games against the network of epoch {trial.epoch:,} alone, {trial.search} '
            f'scored {score:.0%} (95% interval {max(0, alone + low):.0%} to {min(1, alone + high):.0%}), '
            'where 50% is even.'
        )
    return {
        'verdict': 'helps' if low > 0 else 'hurts' if high < 0 else 'unclear',
        'evidence': evidence,
        'epoch': trial.epoch,
        'n_episodes': n_episodes,
        'is_game': not trial.alone,
        'alone': alone if trial.alone else 1 - score,
        'with_search': score,
        'gain': gain,
        'low': low,
        'high': high,
    }


def _from_log(facts: Facts) -> str:
    """Sets an evaluation beside the next epoch's episodes, which the same network played."""
    collected = {
        line['epoch'] - 1: line['collect/return_mean'] for line in facts.having('collect/return_mean')
    }
    lines = [line for line in facts.having('eval/return_mean') if line['epoch'] in collected]
    if facts.is_game or not lines:
        return ''
    epoch, evaluated = lines[-1]['epoch'], lines[-1]['eval/return_mean']
    return (
        f'The network of epoch {epoch:,} returned {figure(evaluated)} in its evaluation, and '
        f'{figure(collected[epoch])} while it searched and explored.'
    )
