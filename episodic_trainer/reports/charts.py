"""Line and bar charts.

Only lines and bands are SVG, stretched over the plot. Labels are HTML placed by percentages, so they keep
their size at any width.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence

from episodic_trainer.core.errors import counted
from episodic_trainer.reports.axes import Scale, epoch_axis, value_axis
from episodic_trainer.reports.curves import Curve
from episodic_trainer.reports.markup import Html, tag
from episodic_trainer.reports.words import number, shortened

N_COLOURS = 6
"""`page.css` has the classes c0 to c5. Any further series is grey."""

_HEIGHTS = ('value', 'low', 'high')
_MAX_DOTS = 25


@dataclasses.dataclass(frozen=True)
class Series:
    """A curve with its label and the number of its colour. With `marks`, a CSS class, it has no line."""

    label: str
    colour: int
    curve: Curve
    marks: str = ''


def swatch(colour: int) -> Html:
    """Returns the mark that stands for a colour in a legend."""
    return tag(f'i.swatch.c{colour}')


def card(title: str, *content: Html | None, notes: Iterable[str] = ()) -> Html:
    """Returns a titled box."""
    note = ' '.join(notes)
    heading = tag('h3', shortened(title, 72), title=title)
    return tag('figure.card', heading, content, tag('figcaption', note) if note else None)


def line_chart(
    title: str,
    series: Sequence[Series],
    key: Html | None,
    notes: Iterable[str] = (),
    *,
    unit: str = 'epoch',
    y: Scale | None = None,
) -> Html:
    """Returns a card with curves over epochs or another `unit`, under a `key` to their colours."""
    notes = list(notes)
    if (window := max((s.curve['window'] for s in series if s.colour < N_COLOURS), default=1)) > 1:
        notes.append(f'A point is the mean of up to {window:,} values.')
    if missing := sum(each.curve['missing'] for each in series):
        verb = 'was' if missing == 1 else 'were'
        notes.append(f'Left out: {counted(missing, "value")} that {verb} not finite.')
    series = [each for each in series if each.curve['epoch']]
    if not series:
        return card(title, notes=notes)
    x = epoch_axis(epoch for each in series for epoch in each.curve['epoch'])
    values = (v for each in series for name in _HEIGHTS for v in each.curve.get(name, ()))
    y = y or value_axis(values, may_be_log=title.endswith(('loss', 'gradient_norm')))
    back_to_front = series[::-1]
    drawing = tag(
        'svg',
        tag('path.grid', d=''.join(f'M0 {100 - y.percent(tick):.2f}H100' for tick in y.ticks)),
        [_band(each, x, y) for each in back_to_front],
        [_line(each, x, y) for each in back_to_front],
        viewBox='0 0 100 100',
        preserveAspectRatio='none',
        role='img',
        aria_label=f'{title} by {unit}',
    )
    plot = tag(
        'div.plot',
        drawing,
        [tag('span.y', text, style=f'bottom:{y.percent(tick):.2f}%') for tick, text in y.ticks.items()],
        tick_labels(x),
        tag('span.unit', unit),
        tag('span.unit.log', 'log scale') if y.is_log else None,
        style=f'--digits:{max(map(len, y.ticks.values()))}',
        data_chart=_hover_data(series, x, y, unit),
        tabindex='0',
    )
    return card(title, key, plot, notes=notes)


def tick_labels(axis: Scale) -> list[Html]:
    """Returns the labels of a horizontal axis."""
    return [tag('span.x', text, style=f'left:{axis.percent(tick):.2f}%') for tick, text in axis.ticks.items()]


def bars(rows: Sequence[tuple[str, float, str, int]]) -> Html:
    """Returns the parts of a whole, from rows of (label, amount, the amount as text, colour)."""
    total = sum(amount for _, amount, _, _ in rows) or 1
    cells = [
        (
            tag('span.name', label, title=label),
            tag('span.track', tag(f'i.c{colour}', style=f'width:{100 * amount / total:.2f}%')),
            tag('span.amount', text),
            tag('span.share', '<1%' if 0 < amount / total < 0.005 else f'{amount / total:.0%}'),
        )
        for label, amount, text, colour in rows
    ]
    return tag('div.bars', cells)


def legend(series: Sequence[Series]) -> Html:
    """Returns the label and the last value of each curve."""
    entries = []
    for each in series:
        if values := each.curve['value']:
            label = tag('span', each.label, title=each.label)
            entries.append(tag('li', swatch(each.colour), label, tag('b', number(values[-1]))))
    return tag('ul.legend', entries)


def _points(curve: Curve, name: str, x: Scale, y: Scale) -> list[str]:
    pairs = zip(curve['epoch'], curve[name], strict=True)
    return [f'{x.percent(epoch):.2f} {100 - y.percent(value):.1f}' for epoch, value in pairs]


def _band(series: Series, x: Scale, y: Scale) -> Html | None:
    curve = series.curve
    if series.colour >= N_COLOURS or curve.get('low') == curve.get('high'):
        return None
    outline = _points(curve, 'low', x, y) + _points(curve, 'high', x, y)[::-1]
    kind = 'band' if len(outline) > 2 else 'whisker'
    return tag(f'path.{kind}.c{series.colour}', d=f'M{"L".join(outline)}Z', data_key=str(series.colour))


def _line(series: Series, x: Scale, y: Scale) -> Html:
    """Draws a curve, dotted wherever some of its seeds are absent."""
    points = _points(series.curve, 'value', x, y)
    if series.marks:
        return tag(f'path.{series.marks}.c{series.colour}', d=''.join(f'M{point}h0' for point in points))
    seeds = series.curve.get('seeds', [1] * len(points))
    most, paths, start = max(seeds), [], 0
    for is_whole, run in itertools.groupby(min(pair) == most for pair in itertools.pairwise(seeds)):
        end = start + len(list(run))
        selector = 'path.line' if is_whole else 'path.line.fewer'
        paths.append(tag(selector, d='M' + 'L'.join(points[start : end + 1])))
        start = end
    if len(points) <= (_MAX_DOTS if series.colour < N_COLOURS else 1):
        paths.append(tag('path.dots', d=''.join(f'M{point}h0' for point in points)))
    style = f'c{series.colour}' if series.colour < N_COLOURS else 'rest'
    return tag(f'g.{style}', paths, data_key=str(series.colour))


def _hover_data(series: Sequence[Series], x: Scale, y: Scale, unit: str) -> str:
    """Returns what `page.js` needs to show the values under the pointer."""
    shown = []
    for each in series:
        if each.colour < N_COLOURS:
            counts = {name: each.curve[name] for name in ('epoch', 'seeds') if name in each.curve}
            heights = {name: list(map(_rounded, each.curve[name])) for name in _HEIGHTS if name in each.curve}
            shown.append({'label': shortened(each.label, 48), 'colour': each.colour} | counts | heights)
    data = {
        'x': [x.low, x.high],
        'y': [y.low, y.high],
        'log': y.is_log,
        'unit': unit.title(),
        'series': shown,
    }
    return json.dumps(data, separators=(',', ':'))


def _rounded(value: float) -> float:
    return round(value) if 1e5 <= abs(value) < 1e12 else float(f'{value:.6g}')
