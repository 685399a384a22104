"""The parts of a page that are a run's own."""

import collections
from collections.abc import Iterator
from typing import Any

from episodic_trainer.reports import charts, sections, totals
from episodic_trainer.reports.actions import actions_section
from episodic_trainer.reports.charts import Series
from episodic_trainer.reports.curves import Curve
from episodic_trainer.reports.markup import Content, Html, tag
from episodic_trainer.reports.words import RATING, duration, metric_name, number, shortened, split_metric
from episodic_trainer.runs.folder.change_log import Change

_COLOURS = {'collection': 1, 'validation': 1}
_NOTES = {
    split_metric(RATING)[1]: 'Rated against earlier networks of the run. The first is rated 0.',
    'explained_variance': "1 is a perfect fit, and 0 is no better than the targets' mean.",
    'policy/entropy': 'In nats. At 0 the policy is sure of every move.',
    'action_entropy': 'The entropy of the actions played, in nats.',
    'search_kl': "How far the search's policy is from the network's, in nats.",
    'search_changes': 'The share of steps in which the search prefers another move.',
}


def run_tiles(facts: dict[str, Any]) -> Html:
    """Returns the figures under the summary."""
    latest, result = facts['latest'], facts['result']
    names = [result['metric']] if result else []
    names += [name for name in ('eval/solved_rate', 'valid/loss', 'train/loss') if name in latest]
    counts = {'episodes stored': 'replay/episodes', 'rows in the buffer': 'replay/rows'}
    figures = [(shortened(metric_name(name), 40), number(latest[name])) for name in dict.fromkeys(names)][:2]
    figures += [('epochs', f'{facts["epochs"]:,}'), ('time', duration(sum(facts['seconds'].values())))]
    figures += [(label, number(latest[name])) for label, name in counts.items() if name in latest]
    return sections.tiles(figures)


def run_sections(facts: dict[str, Any]) -> tuple[Content, list[Html]]:
    """Returns the sections of curves and buckets, and the charts of lesser metrics."""
    curves = facts['curves']
    metrics = sections.by_section(curves, (facts['result'] or {}).get('metric'))
    parts = [
        _diagnosis(facts['diagnosis']),
        sections.section('Results', _charts(curves, metrics['results'])),
        actions_section(facts['predictions']),
        _changes(facts['changes']),
        sections.section('Losses', _charts(curves, metrics['losses'])),
        sections.section('Vital signs', _charts(curves, metrics['signs'])),
        sections.section('Buckets', list(_bucket_cards(facts, metrics['buckets']))),
    ]
    return parts, _charts(curves, metrics['more'])


def _diagnosis(diagnosis: dict[str, Any]) -> Html:
    """Shows each finding with its remedy, and whether the search helps."""
    cards = [
        tag(
            'div.card.failure',
            tag('h3', each['title']),
            tag('p', each['evidence']),
            tag('p', tag('b', 'Remedy: '), each['remedy']),
        )
        for each in diagnosis['findings']
    ]
    if search := diagnosis['search']:
        cards.append(tag('div.card', tag('h3', search['title']), tag('p', search['evidence'])))
    about = f'{diagnosis["summary"]} {diagnosis["not_known"]}'.rstrip()
    return sections.titled('Diagnosis', tag('div.cards', cards) if cards else None, about=about)


def _changes(changes: list[Change]) -> Html | None:
    """Lists what resumes have changed, which may explain a turn in the curves."""
    items = [
        tag(
            'li',
            tag('b', f'From epoch {change["epoch"]:,}'),
            tag('div', f'{change["what"]}: ', tag('span', change['before']), ' → ', change['after']),
        )
        for change in changes
    ]
    return sections.titled('Changes at resumes', tag('ul.changes', items)) if items else None


def _charts(curves: dict[str, Curve], metrics: list[str]) -> list[Html]:
    """Draws a chart for each quantity, so that training and validation share one."""
    quantities: dict[str, list[Series]] = collections.defaultdict(list)
    for metric in metrics:
        group, quantity = split_metric(metric)
        series = quantities[quantity]
        taken = {each.colour for each in series}
        colour = next(each for each in range(_COLOURS.get(group, 0), 9) if each not in taken)
        series.append(Series(group or 'latest', colour, _with_spread(curves, metric)))
    return [
        charts.line_chart(quantity, series, charts.legend(series), _meaning(quantity) + _band_note(series))
        for quantity, series in quantities.items()
    ]


def _meaning(quantity: str) -> list[str]:
    return [note for ending, note in _NOTES.items() if f'/{quantity}'.endswith(f'/{ending}')]


def _with_spread(curves: dict[str, Curve], metric: str) -> Curve:
    """Gives the evaluation's return a band from its worst episode to its best."""
    curve, lows, highs = curves[metric], curves.get('eval/return_min'), curves.get('eval/return_max')
    if metric == 'eval/return_mean' and lows and highs and lows['epoch'] == highs['epoch'] == curve['epoch']:
        band = {'low': lows.get('low', lows['value']), 'high': highs.get('high', highs['value'])}
        return curve | band | {'of_episodes': True}
    return curve


def _band_note(series: list[Series]) -> list[str]:
    if any(each.curve.get('of_episodes') for each in series):
        return ["Evaluation's band runs from its worst episode to its best."]
    return ['Bands span the values behind each point.'] if any('low' in each.curve for each in series) else []


def _bucket_cards(facts: dict[str, Any], metrics: list[str]) -> Iterator[Html]:
    histories: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for match in filter(None, map(totals.BUCKET.fullmatch, metrics)):
        histories[match['network'] or ''][match['key']] = facts['curves'][match[0]]
    for name, count in facts['latest'].items():
        if not (name.startswith('replay/') and name.endswith('/buckets')) or totals.BUCKET.fullmatch(name):
            continue
        network = name.removeprefix('replay/').removesuffix('buckets').removesuffix('/')
        prefix = f'{network}: ' if network else ''
        if network not in facts['buckets']:
            series = [Series('latest', 0, facts['curves'][name])]
            note = f'The sizes of {number(count)} buckets are too many to log.'
            yield charts.line_chart(f'{prefix}buckets', series, charts.legend(series), [note])
            continue
        sizes = totals.added([facts['buckets'][network]])
        series = [Series(k, min(i, charts.N_COLOURS), histories[network][k]) for i, k in enumerate(sizes)]
        rows = [(each.label, sizes[each.label], number(sizes[each.label]), each.colour) for each in series]
        levels = '/'.join(facts['hierarchies'][network]) or 'bucket'
        yield charts.line_chart(f'{prefix}rows by {levels}', series, charts.bars(rows))
