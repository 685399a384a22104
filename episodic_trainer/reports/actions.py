"""The section of a run's page that shows predicted against demonstrated actions."""

from typing import Any

from episodic_trainer.core.errors import counted
from episodic_trainer.reports import charts, sections
from episodic_trainer.reports.axes import Scale
from episodic_trainer.reports.charts import Series
from episodic_trainer.reports.markup import Html, tag
from episodic_trainer.reports.words import number, shortened

_MAX_LABELS = 10
_EPISODES = {
    'held_out': 'episodes that were held out of training',
    'trained': 'episodes that it was trained on, for want of held-out ones, so this flatters it',
}


def actions_section(predictions: dict[str, Any] | None) -> Html | None:
    """Returns a chart for each dimension. The episodes after the first are folded away."""
    if not predictions or not predictions['episodes']:
        return None
    parts: list[Html] = []
    for episode in predictions['episodes']:
        cards = [_chart(each, predictions['words']) for each in episode['actions']]
        n_shown, n_steps = len(episode['actions'][0]['predicted']), episode['n_steps']
        steps = (
            counted(n_steps, 'step') if n_shown == n_steps else f'the first {n_shown} of {n_steps:,} steps'
        )
        title = tag('summary', f'Episode {episode["index"]:,}: {steps}')
        parts.append(tag('details', title, tag('div.cards', cards), open=None if parts else ''))
    which = _EPISODES.get(predictions['group'], 'episodes of its data, which it may have been trained on')
    about = f'What the network of epoch {predictions["epoch"]:,} does on the observations of {which}.'
    if len(cards) < predictions['n_dimensions']:
        about += f' These are the first {len(cards)} of {predictions["n_dimensions"]:,} dimensions.'
    return sections.titled('Actions', parts, about=about)


def _chart(actions: dict[str, Any], words: list[str]) -> Html:
    predicted, demonstrated = actions['predicted'], actions['demonstrated']
    curve = {'epoch': list(range(len(predicted))), 'window': 1, 'missing': 0}
    marks = ('dots', 'dots.wide') if actions['is_discrete'] else ('', '')
    series = [
        Series('predicted', 1, curve | {'value': predicted}, marks[0]),
        Series('demonstrated', 0, curve | {'value': demonstrated}, marks[1]),
    ]
    errors = [abs(ours - theirs) for ours, theirs in zip(predicted, demonstrated, strict=True)]
    note, y = f'The mean absolute error is {number(sum(errors) / len(errors))}.', None
    if actions['is_discrete']:
        note = f'They agree in {errors.count(0):,} of {counted(len(errors), "step")}.'
        y = _choice_axis(sorted({*predicted, *demonstrated}), words)
    key = tag('ul.legend', [tag('li', charts.swatch(each.colour), each.label) for each in series[::-1]])
    return charts.line_chart(actions['name'], series, key, [note], unit='step', y=y)


def _choice_axis(choices: list[float], words: list[str]) -> Scale | None:
    """Returns an axis that names each choice, if there is room for that."""
    if choices[-1] - choices[0] >= _MAX_LABELS:
        return None
    labels = {x: shortened(words[int(x)], 12) if 0 <= x < len(words) else number(x) for x in choices}
    return Scale(choices[0] - 0.5, choices[-1] + 0.5, labels)
