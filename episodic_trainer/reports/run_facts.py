"""What a report says about one run."""

import dataclasses
from typing import Any

from episodic_trainer.core.errors import counted
from episodic_trainer.findings.diagnosis import diagnosis
from episodic_trainer.findings.facts import Facts, is_number
from episodic_trainer.reports import totals
from episodic_trainer.reports.curves import MetricValues, columns, run_curve
from episodic_trainer.reports.words import metric_name, number, shortened
from episodic_trainer.runs.directions import Directions, headline_metric
from episodic_trainer.runs.folder.change_log import read_changes
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.vitals.record import Predictions


def run_facts(folder: RunFolder) -> dict[str, Any]:
    """Returns the facts that docs/reports.md lists for a run."""
    known = Facts.read(folder)
    lines, bound, directions = known.lines, known.bindings, known.directions
    last = max(lines, key=lambda line: line['epoch'], default={'epoch': 0})
    metrics = columns(lines)
    goal = bound['Run.goal'] if isinstance(bound.get('Run.goal'), dict) else {}
    goal = {str(name): value for name, value in goal.items() if is_number(value)}
    best_metric = str(bound.get('Run.best_metric') or '')
    is_reached = directions.meets(goal, {name: value for name, value in last.items() if is_number(value)})
    predictions = Predictions.read(folder.path)
    facts: dict[str, Any] = {
        'epochs': last['epoch'],
        'planned_epochs': int(bound['Run.n_epochs']) if is_number(bound.get('Run.n_epochs')) else None,
        'goal': goal,
        'reached_goal': is_reached if goal else None,
        'result': _result(metrics, [best_metric, *goal], directions),
        'latest': {name: each.values[-1].item() for name, each in metrics.items() if len(each.values)},
        'seconds': totals.added([totals.seconds(metrics)]),
        'buckets': totals.buckets(last),
        'hierarchies': {network: _hierarchy(bound, network) for network in totals.buckets(last)},
        'changes': [each for each in read_changes(folder.path) if each['epoch'] <= last['epoch']],
        'diagnosis': diagnosis(known),
        'predictions': predictions and dataclasses.asdict(predictions),
        'config': known.config,
        'curves': {name: run_curve(each) for name, each in metrics.items()},
    }
    return {'kind': 'run', 'summary': _summary(facts), 'remark': _remark(facts['result'])} | facts


def _hierarchy(bound: dict[str, Any], network: str) -> list[str]:
    key = 'SupervisedTrainer.replay_buffer_sampling_hierarchy'
    levels = bound.get(f'{network}/{key}', bound.get(key, ()))
    return [str(level) for level in (levels if isinstance(levels, list | tuple) else [levels])]


def _result(
    metrics: dict[str, MetricValues], chosen: list[str], directions: Directions
) -> dict[str, Any] | None:
    """Describes the metric that tells best how the run did: the one that its config names, if any."""
    metrics = {name: column for name, column in metrics.items() if len(column.values)}
    name = headline_metric(metrics, chosen)
    if name is None:
        return None
    points = [
        {'epoch': int(epoch), 'value': value}
        for epoch, value in zip(metrics[name].epochs, metrics[name].values.tolist(), strict=True)
    ]
    result = {'metric': name, 'first': points[0], 'last': points[-1]}
    if name in chosen or directions.is_sure(name):
        pick = min if directions.of(name) == 'min' else max
        result['best'] = pick(reversed(points), key=lambda point: point['value'])  # Of equals, the latest.
    return result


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
    if list(goal) in ([metric], [f'-{metric}']):
        verb = 'which meets' if facts['reached_goal'] else 'short of'
        state += f', {verb} the goal of {number(*goal.values())}'
    elif goal:
        state += f', and the goal is {"met" if facts["reached_goal"] else "not met"}'
    return f'After {done}, the {shortened(metric_name(metric), 80)} {state}.'


def _remark(result: dict[str, Any] | None) -> str:
    if result is None or 'best' not in result or result['best']['value'] == result['last']['value']:
        return ''
    return f'Its best was {number(result["best"]["value"])}, at epoch {result["best"]["epoch"]:,}.'
