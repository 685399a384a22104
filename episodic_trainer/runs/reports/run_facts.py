"""What a report says about one run."""

import tokenize
from typing import Any

import numpy as np

from episodic_trainer.formats.text import read_text
from episodic_trainer.runs.configs import config_values
from episodic_trainer.runs.folder import RunFolder
from episodic_trainer.runs.reports import totals
from episodic_trainer.runs.reports.curves import Column, columns, is_number, run_curve
from episodic_trainer.runs.reports.words import counted, metric_name, number, shortened

_RESULTS = ('eval/return_mean', 'eval/solved_rate', 'collect/return_mean')


def run_facts(folder: RunFolder) -> dict[str, Any]:
    """Returns the facts that docs/reports.md lists for a run."""
    lines = folder.read_metrics()
    last = max(lines, key=lambda line: line['epoch'], default={'epoch': 0})
    metrics = columns(lines)
    config = read_text(folder.config) if folder.config.is_file() else ''
    bound = _bindings(config)
    goal = bound['Run.goal'] if isinstance(bound.get('Run.goal'), dict) else {}
    goal = {str(name): value for name, value in goal.items() if is_number(value)}
    is_reached = all(is_number(last.get(name)) and last[name] >= value for name, value in goal.items())
    facts = {
        'epochs': last['epoch'],
        'planned_epochs': int(bound['Run.n_epochs']) if is_number(bound.get('Run.n_epochs')) else None,
        'goal': goal,
        'reached_goal': is_reached if goal else None,
        'result': _result(metrics, goal),
        'latest': {name: each.values[-1].item() for name, each in metrics.items() if len(each.values)},
        'seconds': totals.added([totals.seconds(metrics)]),
        'buckets': totals.buckets(last),
        'hierarchies': {network: _hierarchy(bound, network) for network in totals.buckets(last)},
        'config': config,
        'curves': {name: run_curve(each) for name, each in metrics.items()},
    }
    return {'kind': 'run', 'summary': _summary(facts), 'remark': _remark(facts['result'])} | facts


def _bindings(config: str) -> dict[str, Any]:
    """Returns the config's values, with macros filled in. A damaged config is still shown, as text."""
    try:
        values = config_values(config)
    except (SyntaxError, ValueError, TypeError, tokenize.TokenError):
        return {}
    return {k: values.get(v[1:]) if isinstance(v, str) and v[:1] == '%' else v for k, v in values.items()}


def _hierarchy(bound: dict[str, Any], network: str) -> list[str]:
    key = 'SupervisedTrainer.replay_buffer_sampling_hierarchy'
    levels = bound.get(f'{network}/{key}', bound.get(key, ()))
    return [str(level) for level in (levels if isinstance(levels, list | tuple) else [levels])]


def _result(metrics: dict[str, Column], goal: dict[str, float]) -> dict[str, Any] | None:
    """Describes the metric that tells best how the run did."""
    names = [name for name, column in metrics.items() if len(column.values)]
    losses = sorted((name for name in names if name.endswith('/loss')), key=lambda name: name.count('/'))
    preferred = [
        *goal,
        *_RESULTS[:2],
        *(name for name in names if name.startswith('eval/')),
        *_RESULTS[2:],
        *(name for group in ('valid/', 'train/') for name in losses if name.startswith(group)),
    ]
    name = next((name for name in preferred if name in names), None)
    if name is None:
        return None
    column = metrics[name]
    # Nothing says which way a user's own metric is better.
    pick = np.argmax if name in goal or name in _RESULTS else np.argmin if name in losses else None
    indices = {'first': 0, 'last': -1} | ({'best': int(pick(column.values))} if pick else {})
    points = {
        key: {'epoch': int(column.epochs[i]), 'value': column.values[i].item()} for key, i in indices.items()
    }
    return {'metric': name} | points


def _summary(facts: dict[str, Any]) -> str:
    epochs, planned, result = facts['epochs'], facts['planned_epochs'], facts['result']
    if not epochs:
        return 'No epoch has finished yet.'
    is_short = planned and epochs < planned and not facts['reached_goal']
    done = f'{epochs:,} of {counted(planned, "epoch")}' if is_short else counted(epochs, 'epoch')
    if result is None:
        return f'After {done}, there is no return or loss to show.'
    metric, last, goal = result['metric'], result['last'], facts['goal']
    value = number(last['value'])
    state = f'is {value}' if last['epoch'] == epochs else f'was last {value}, at epoch {last["epoch"]:,}'
    if list(goal) == [metric]:
        state += (
            f', {"which meets" if facts["reached_goal"] else "short of"} the goal of {number(goal[metric])}'
        )
    elif goal:
        state += f', and the goal is {"met" if facts["reached_goal"] else "not met"}'
    return f'After {done}, the {shortened(metric_name(metric), 80)} {state}.'


def _remark(result: dict[str, Any] | None) -> str:
    if result is None or 'best' not in result or result['best']['value'] == result['last']['value']:
        return ''
    return f'Its best was {number(result["best"]["value"])}, at epoch {result["best"]["epoch"]:,}.'
