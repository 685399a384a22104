"""The parts of a page that are a sweep's own."""

import collections
import statistics
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.errors import counted
from episodic_trainer.findings.facts import is_number
from episodic_trainer.rankings.results import short_names
from episodic_trainer.reports import charts, sections
from episodic_trainer.reports.axes import Scale, value_axis
from episodic_trainer.reports.charts import Series
from episodic_trainer.reports.markup import Content, Html, tag
from episodic_trainer.reports.words import duration, metric_name, number, shortened

_STATUSES = {'failed': 'failed', 'stopped': 'stopped early', 'running': 'running', 'waiting': 'waiting'}
_CHARTED = ('results', 'losses', 'signs', 'more')
_MAX_LISTED = 5

SettingFacts = dict[str, Any]


def sweep_tiles(facts: dict[str, Any]) -> Html:
    """Returns the figures under the summary."""
    trials = facts['trials']
    figures: list[tuple[str, str]] = [
        ('settings', f'{len(facts["settings"]):,}'),
        ('trials finished', f'{trials.get("finished", 0):,} of {sum(trials.values()):,}'),
    ]
    for status, label in _STATUSES.items():
        if count := trials.get(status):
            link = tag('a', f'{count:,}', href='#failed-trials')
            figures.append((label, link if status == 'failed' else f'{count:,}'))
    return sections.tiles([*figures, ('time in all trials', duration(sum(facts['seconds'].values())))])


def sweep_sections(facts: dict[str, Any]) -> tuple[Content, list[Html]]:
    """Returns the ranking, the failures and the sections of curves, and the charts of lesser metrics."""
    settings = facts['settings']
    names = dict.fromkeys(name for setting in settings for name in setting['curves'])
    metrics = sections.by_section(names, facts['metric'])
    cards = {name: [_chart(settings, each) for each in metrics[name]] for name in _CHARTED}
    coloured = [setting for setting in settings[: charts.N_COLOURS] if setting['curves']]
    about = 'Lines are means over seeds, and bands one standard error either way. '
    about += 'A dotted line lacks some seeds, and failed trials are left out.'
    if len(settings) > charts.N_COLOURS:
        about += f' The best {charts.N_COLOURS} settings are in colour.'
    key = [tag('li', _rank(each), _bindings(each), data_setting=str(each['rank'] - 1)) for each in coloured]
    curves = tag(
        'div.curves',
        tag('ul.key', key) if key else None,
        sections.section('Results', cards['results'], about=about),
        sections.section('Losses', cards['losses']),
        sections.section('Vital signs', cards['signs']),
        sections.section(
            'Buckets', list(_bucket_cards(coloured)), about='Rows at the last epoch, as a mean over seeds.'
        ),
    )
    return [_ranking(facts), curves, _failures(settings)], cards['more']


def _chart(settings: list[SettingFacts], metric: str) -> Html:
    series = []
    for index, setting in enumerate(settings):
        if metric in setting['curves']:
            values = ', '.join(setting['bindings'].values()) or 'base'
            series.append(Series(f'{setting["rank"]}. {values}', index, setting['curves'][metric]))
    return charts.line_chart(metric_name(metric), series, None)


def _rank(setting: SettingFacts) -> Html:
    return tag('span.rank', charts.swatch(min(setting['rank'] - 1, charts.N_COLOURS)), str(setting['rank']))


def _bindings(setting: SettingFacts) -> Html:
    pairs = []
    for key, name in short_names(setting['bindings']).items():
        value = setting['bindings'][key]
        pair = tag('small', shortened(name, 60)), ' ', tag('b', shortened(value, 80))
        pairs.append(tag('span', pair, title=f'{key} = {value}'))
    return tag('span.bindings', pairs or 'the base config')


def _ranking(facts: dict[str, Any]) -> Html:
    settings = facts['settings']
    # Two or three seeds give intervals so wide that they would squeeze the scores together.
    scores = [t['score'] for each in settings for t in each['trials'] if is_number(t['score'])]
    reach = (max(scores) - min(scores)) / 2 if scores else 0
    ends = [each[end] for each in settings for end in ('low', 'high') if is_number(each[end]) and scores]
    axis = value_axis(scores + [end for end in ends if min(scores) - reach <= end <= max(scores) + reach])
    head = [
        tag('th.rank', '#'),
        tag('th.bindings', 'setting'),
        tag('th.mean', 'mean'),
        tag('th.interval', '95% interval'),
        tag('th.spread', tag('div', charts.tick_labels(axis) if scores else None)),
        tag('th.seeds', 'seeds'),
        tag('th.time', 'per trial'),
    ]
    about = 'Rings are seeds, and bars the 95% t interval of their mean.'
    if 'stopped' in facts['trials']:
        about += ' Squares were stopped early, and do not count.'
    if any(0 < each['n_completed'] < len(each['trials']) for each in settings):
        about += ' Settings with seeds missing come after the others.'
    if len(settings) > 10:
        about += f' The table scrolls through all {len(settings):,}.'
    table = tag('table', tag('thead', tag('tr', head)), tag('tbody', [_row(each, axis) for each in settings]))
    return sections.titled('Ranking', tag('div.ranking', table, tabindex='0'), about=about)


def _row(setting: SettingFacts, axis: Scale) -> Html:
    trials = setting['trials']
    statuses = collections.Counter(trial['status'] for trial in trials)
    others = [tag(f'small.{s}', f'{statuses[s]} {label}') for s, label in _STATUSES.items() if s in statuses]
    seconds = [trial['seconds'] for trial in trials if trial['status'] == 'finished']
    interval = '' if setting['low'] is None else f'{number(setting["low"])} to {number(setting["high"])}'
    return tag(
        'tr',
        tag('td.rank', _rank(setting)),
        tag('td.bindings', _bindings(setting)),
        tag('td.mean', number(setting['mean'])),
        tag('td.interval', interval),
        tag('td.spread', _spread(setting, axis) if any(t['score'] is not None for t in trials) else None),
        tag('td.seeds', f'{setting["n_completed"]} of {len(trials)}', others),
        tag('td.time', duration(statistics.fmean(seconds)) if seconds else '–'),
        data_setting=str(setting['rank'] - 1),
    )


def _spread(setting: SettingFacts, axis: Scale) -> Html:
    """Draws a setting's interval, seeds and mean. An interval fades out where it leaves the axis."""

    def left(value: float) -> float:
        return min(max(axis.percent(value), 0), 100)

    marks = [tag('i.tick', style=f'left:{left(tick):.2f}%') for tick in axis.ticks]
    if setting['low'] is not None:
        low, high = setting['low'], setting['high']
        cut = '.cut-low' * (axis.percent(low) < -0.1) + '.cut-high' * (axis.percent(high) > 100.1)
        marks.append(tag(f'i.range{cut}', style=f'left:{left(low):.2f}%;right:{100 - left(high):.2f}%'))
    if setting['mean'] is not None:
        marks.append(tag('i.centre', style=f'left:{left(setting["mean"]):.2f}%'))
    scored = [trial for trial in setting['trials'] if trial['score'] is not None]
    for index, trial in enumerate(scored):
        top = 20 + 60 * (index + 0.5) / len(scored)  # So that equal scores do not hide each other.
        ending = f'{trial["status"]} after {counted(trial["epochs"], "epoch")}'
        title = f'seed {trial["seed"]}: {number(trial["score"])}, {ending}'
        style = f'left:{left(trial["score"]):.2f}%;top:{top:.0f}%'
        marks.append(tag(f'i.seed.{trial["status"]}', style=style, title=title))
    return tag(f'div.c{min(setting["rank"] - 1, charts.N_COLOURS)}', marks)


def _failures(settings: list[SettingFacts]) -> Html | None:
    """Lists each cause once, with its trials."""
    causes = collections.defaultdict(list)
    for setting in settings:
        for trial in setting['trials']:
            if trial['status'] == 'failed':
                where = tag('span.where', f'seed {trial["seed"]} · ', tag('code', trial['folder']))
                item = tag('li', _rank(setting), _bindings(setting), where)
                causes[trial['error'] or 'No cause was recorded.'].append(item)
    cards = [
        tag(
            'figure.card.failure',
            tag('h3', counted(len(trials), 'trial')),
            tag('pre', shortened(cause, 6000), tabindex='0'),
            tag('ul', trials[:_MAX_LISTED]),
            sections.folded(f'{len(trials) - _MAX_LISTED:,} more', trials[_MAX_LISTED:], 'ul'),
        )
        for cause, trials in sorted(causes.items(), key=lambda item: -len(item[1]))
    ]
    return sections.section('Failed trials', cards)


def _bucket_cards(settings: list[SettingFacts]) -> Iterator[Html]:
    for setting in settings:
        for network, sizes in setting['buckets'].items():
            rows = [(key, size, f'{size:,.0f}', setting['rank'] - 1) for key, size in sorted(sizes.items())]
            title = f'{setting["rank"]}. {setting["label"]}' + (f': {network}' if network else '')
            yield charts.card(title, charts.bars(rows))
