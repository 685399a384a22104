"""What a report says about a sweep."""

import collections
from typing import Any

from episodic_trainer.core.errors import counted
from episodic_trainer.rankings.results import Setting, SweepResults
from episodic_trainer.reports import totals
from episodic_trainer.reports.charts import N_COLOURS
from episodic_trainer.reports.curves import MAX_POINTS, columns, seeds_curve
from episodic_trainer.reports.words import number, shortened
from episodic_trainer.runs.folder.run_folder import RunFolder

_COPIED = ('label', 'bindings', 'mean', 'low', 'high', 'n_completed')
_SKETCH_POINTS = 60


def sweep_facts(results: SweepResults) -> dict[str, Any]:
    """Returns the facts that docs/reports.md lists for a sweep."""
    settings = [_setting_facts(results, each, rank) for rank, each in enumerate(results.settings, 1)]
    statuses = collections.Counter(trial.status for each in results.settings for trial in each.trials)
    summary, remark = _verdict(results, statuses)
    return {
        'kind': 'sweep',
        'summary': summary,
        'remark': f'{remark} The score is {shortened(results.scoring, 160)}.'.lstrip(),
        'best': _name(results.best) if results.best else None,
        'metric': results.metric,
        'maximize': results.maximize,
        'scoring': results.scoring,
        'trials': dict(statuses.most_common()),
        'seconds': totals.added(each['seconds'] for each in settings),
        'config': results.config,
        'settings': settings,
    }


def _setting_facts(results: SweepResults, setting: Setting, rank: int) -> dict[str, Any]:
    """A setting that has no colour of its own gets only a sketch of the sweep's metric."""
    is_sketch = rank > N_COLOURS
    trials, seconds, last_lines = [], [], []
    by_metric = collections.defaultdict(list)
    for trial in setting.trials:
        lines = RunFolder(trial.folder).read_metrics()
        metrics = columns(lines, lambda name: not is_sketch or name == results.metric or name[:5] == 'time/')
        seconds.append(totals.seconds(metrics))
        folder = trial.folder.relative_to(results.path).as_posix()
        epochs = lines[-1]['epoch'] if lines else 0
        spent = sum(seconds[-1].values())
        trials.append(vars(trial) | {'folder': folder, 'epochs': epochs, 'seconds': spent})
        if trial.status != 'failed':  # It is not in the ranking either, and may have diverged.
            last_lines += lines[-1:]
            for name in metrics.keys() & {results.metric} if is_sketch else metrics:
                by_metric[name].append(metrics[name])
    n_points = _SKETCH_POINTS if is_sketch else MAX_POINTS
    return {
        'rank': rank,
        **{name: getattr(setting, name) for name in _COPIED},
        'trials': trials,
        'seconds': totals.added(seconds),
        'buckets': totals.mean_buckets(last_lines),
        'curves': {name: seeds_curve(seeds, n_points) for name, seeds in by_metric.items()},
    }


def _name(setting: Setting) -> str:
    return shortened(setting.label, 160) if setting.bindings else 'The base config'


def _verdict(results: SweepResults, statuses: collections.Counter) -> tuple[str, str]:
    """Returns a sentence about the first setting, and one about how sure that is."""
    best, is_open = results.best, bool(statuses['waiting'] or statuses['running'])
    if best is None:
        failed = f'{statuses["failed"]:,} of {statuses.total():,} failed.' if statuses['failed'] else ''
        return f'No trial has finished{" yet" * is_open}.', failed
    rivals = [each for each in results.settings[1:] if each.mean is not None]
    doubt = results.doubt
    if len(results.settings) == 1:
        verb = 'reached'
    elif is_open:
        verb = 'leads so far, with'
    else:
        verb = 'came first, with' if doubt else 'won, with'
    score = f'a mean score of {number(best.mean)}'
    interval = '' if best.low is None else f' (95% interval {number(best.low)} to {number(best.high)})'
    summary = f'{_name(best)} {verb} {score} over {counted(best.n_completed, "seed")}{interval}.'
    if doubt or not rivals:
        return summary, doubt
    return summary, f'No other interval overlaps it, and the next mean is {number(rivals[0].mean)}.'
