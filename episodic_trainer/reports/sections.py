"""Which metrics go in which section of a page, and in what order."""

import collections
import re
from collections.abc import Iterable, Sequence

from episodic_trainer.core.errors import counted
from episodic_trainer.reports.markup import Content, Html, tag
from episodic_trainer.reports.totals import BUCKET
from episodic_trainer.reports.words import split_metric

_GROUPS = ('eval', 'collect', 'train', 'valid')
_FIRST = ('return', 'Elo rating', 'solved rate')
_MINOR = re.compile(
    r'(eval|collect)/(return_(std|min|max)|length_mean|n_episodes|episodes|steps|reward_(min|max)|terminated_rate)'
    r'|(replay|time)/.*',
    re.DOTALL,
)
_SIGNS = re.compile(
    r'collect/(action_entropy|search_(kl|changes))|(train|valid)/(.*/)?(entropy|explained_variance|gradient_norm)',
    re.DOTALL,
)
_MAX_OPEN = 12


def section_of(metric: str) -> str:
    """Returns 'results', 'losses', 'signs', 'buckets' or 'more'. Metrics that a user added are results."""
    if BUCKET.fullmatch(metric):
        return 'buckets'
    if _MINOR.fullmatch(metric):
        return 'more'
    if _SIGNS.fullmatch(metric):
        return 'signs'
    return 'losses' if metric.startswith(('train/', 'valid/')) else 'results'


def by_section(metrics: Iterable[str], lead: str | None) -> dict[str, list[str]]:
    """Sorts metrics into sections. `lead` is the first result, unless it is a loss."""
    sections = collections.defaultdict(list)
    for metric in sorted(metrics, key=lambda metric: (metric != lead, _order(metric))):
        section = section_of(metric)
        sections['results' if metric == lead and section != 'losses' else section].append(metric)
    return sections


def _order(metric: str) -> tuple:
    """Puts returns first, and each total loss before those of its heads."""
    group, quantity = metric.partition('/')[0], split_metric(metric)[1]
    return (
        _FIRST.index(quantity) if quantity in _FIRST else len(_FIRST),
        group not in _GROUPS,
        quantity.rpartition('/')[2] != 'loss',
        quantity.split('/')[:-1],
        quantity,
        _GROUPS.index(group) if group in _GROUPS else 0,
    )


def titled(title: str, *content: Content, about: Content = None) -> Html:
    """Returns a section with a heading, and an id that is made of its `title`."""
    note = tag('p.about', about) if about else None
    return tag('section', tag('h2', title), note, content, id=title.lower().replace(' ', '-'))


def section(title: str, cards: Sequence[Html], *, about: Content = None) -> Html | None:
    """Returns cards under a heading, or `None` without any. Those past the first dozen are folded away."""
    rest = cards[_MAX_OPEN:]
    more = folded(counted(len(rest), 'more chart'), rest)
    return titled(title, tag('div.cards', cards[:_MAX_OPEN]), more, about=about) if cards else None


def folded(title: str, items: Sequence[Html], selector: str = 'div.cards') -> Html | None:
    """Returns items that a click on `title` shows, or `None` without any."""
    return tag('details', tag('summary', title), tag(selector, items)) if items else None


def tiles(pairs: Iterable[tuple[str, str]]) -> Html:
    """Returns figures, each over what it is."""
    return tag('dl.tiles', [tag('div', tag('dt', name), tag('dd', value)) for name, value in pairs])
