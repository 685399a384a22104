"""What a report says about a sweep."""

import collections
from typing import Any

from episodic_trainer.runs.folder import RunFolder
from episodic_trainer.runs.reports import totals
from episodic_trainer.runs.reports.curves import MAX_POINTS, columns, seeds_curve
from episodic_trainer.runs.reports.words import counted, metric_name, number, shortened
from episodic_trainer.runs.sweeps.results import Setting, SweepResults

N_DETAILED = 6
"""The best settings have all their curves, and a colour each. The rest have a sketch of the sweep's metric."""

_SKETCH_POINTS = 60


def sweep_facts(results: SweepResults) -> dict[str, Any]:
    """Returns the facts that docs/reports.md lists for a sweep."""
    settings = [_setting_facts(results, each, rank) for rank, each in enumerate(results.settings, 1)]
    statuses = collections.Counter(trial.status for each in results.settings for trial in each.trials)
    return {
        'kind': 'sweep',
        'summary': _summary(results, statuses),
        'metric': results.metric,
        'maximize': results.maximize,
        'scoring': results.scoring,
        'trials': dict(statuses.most_common()),
        'seconds': totals.added(each['seconds'] for each in settings),
        'config': results.config,
        'settings': settings,
    }


def _setting_facts(results: SweepResults, setting: Setting, rank: int) -> dict[str, Any]:
    trials, seconds, last_lines = [], [], []
    by_metric = collections.defaultdict(list)
    for trial in setting.trials:
        lines = RunFolder(trial.folder).read_metrics()
        if rank > N_DETAILED:
            wanted = {name for line in lines for name in line if name.startswith('time/')}
            wanted |= {'epoch', results.metric}
            metrics = columns({name: line[name] for name in wanted if name in line} for line in lines)
        else:
            metrics = columns(lines)
        seconds.append(totals.seconds(metrics))
        trials.append(
            {
                'seed': trial.seed,
                'folder': trial.folder.relative_to(results.path).as_posix(),
                'status': trial.status,
                'score': trial.score,
                'error': trial.error,
                'epochs': lines[-1]['epoch'] if lines else 0,
                'seconds': sum(seconds[-1].values()),
            }
        )
        if trial.status != 'failed':  # It is not in the ranking either, and may have diverged.
            last_lines += lines[-1:]
            for name in metrics if rank <= N_DETAILED else metrics.keys() & {results.metric}:
                by_metric[name].append(metrics[name])
    n_points = MAX_POINTS if rank <= N_DETAILED else _SKETCH_POINTS
    return {
        'rank': rank,
        **{
            name: getattr(setting, name)
            for name in ('label', 'bindings', 'mean', 'low', 'high', 'n_completed')
        },
        'trials': trials,
        'seconds': totals.added(seconds),
        'buckets': totals.mean_buckets(last_lines),
        'curves': {name: seeds_curve(seeds, n_points) for name, seeds in by_metric.items()},
    }


def _summary(results: SweepResults, statuses: collections.Counter) -> str:
    """Names the first setting, and says no more than its seeds can tell."""
    best, n_open = results.best, statuses['waiting'] + statuses['running']
    if best is None:
        failed = f' {statuses["failed"]:,} of {statuses.total():,} failed.' if statuses['failed'] else ''
        return f'No trial has finished{" yet" * bool(n_open)}.{failed}'
    rivals = [each for each in results.settings[1:] if each.mean is not None]
    sign = 1 if results.maximize else -1
    ahead = [each for each in rivals if sign * (each.mean or 0) > sign * (best.mean or 0)]
    tied = [each for each in rivals if each.mean == best.mean]
    close = [each for each in rivals if not _are_apart(best, each)]
    if not rivals:
        verb, doubt = 'leads so far, with' if n_open and results.settings[1:] else 'reached', ''
    else:
        verb = 'leads so far, with' if n_open else 'came first, with' if close or ahead else 'won, with'
        if ahead:
            doubt = f'{counted(len(ahead), "setting")} with seeds missing did better.'
        elif tied:
            doubt = f'It is tied with {counted(len(tied), "other setting")}.'
        elif best.low is None:
            doubt = 'One seed cannot tell a better setting from luck.'
        elif close:
            doubt = f'These seeds do not tell it apart from {counted(len(close), "other setting")}.'
        else:
            doubt = f'No other interval overlaps it, and the next mean is {number(rivals[0].mean)}.'
    name = shortened(best.label, 160) if best.bindings else 'The base config'
    interval = '' if best.low is None else f' (95% interval {number(best.low)} to {number(best.high)})'
    score = f'a mean {metric_name(results.metric)} of {number(best.mean)}'
    return f'{name} {verb} {score} over {counted(best.n_completed, "seed")}{interval}. {doubt}'.rstrip()


def _are_apart(a: Setting, b: Setting) -> bool:
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return False
    return a.low > b.high or b.low > a.high
