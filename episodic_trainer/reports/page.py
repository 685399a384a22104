"""The page around the parts of a run or a sweep."""

import base64
import hashlib
import importlib.resources
import re
from typing import Any

from episodic_trainer.reports import charts, sections
from episodic_trainer.reports.markup import Html, tag
from episodic_trainer.reports.run_page import run_sections, run_tiles
from episodic_trainer.reports.sweep_page import sweep_sections, sweep_tiles
from episodic_trainer.reports.words import duration

_KINDS = {'run': (run_tiles, run_sections), 'sweep': (sweep_tiles, sweep_sections)}
_BINDING = re.compile(r'([\w./]+ *=)(.*)')
_GIN_HEADING = re.compile(r'^# (Parameters for .*|Macros):\n# =+\n', re.MULTILINE)


def page(facts: dict[str, Any]) -> str:
    """Returns the HTML. Its policy forbids every request, and every script but its own."""
    tiles, make_sections = _KINDS[facts['kind']]
    parts, lesser_charts = make_sections(facts)
    files = importlib.resources.files('episodic_trainer.reports')
    style, script = (files.joinpath(name).read_text(encoding='utf-8') for name in ('page.css', 'page.js'))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"
    head = tag(
        'head',
        Html(
            f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            '<link rel="icon" href="data:,">'
        ),
        tag('title', f'{facts["name"]} · {facts["kind"]} report'),
        tag('style', Html(style)),
    )
    best = facts.get('best') or ''
    header = tag(
        'header',
        tag('h1', tag('small', facts['kind']), ' ', facts['name']),
        tag('p.summary', tag('b', best) if best else None, facts['summary'].removeprefix(best)),
        tag('p.remark', facts['remark']) if facts['remark'] else None,
        tiles(facts),
    )
    others = sections.folded(f'Other metrics ({len(lesser_charts):,})', lesser_charts)
    footing = [_time(facts['seconds']), tag('section', others) if others else None, _config(facts['config'])]
    body = tag('body', tag('main', header, parts, footing), tag('script', Html(script)))
    return f'<!doctype html>\n{tag("html", head, body, lang="en")}\n'


def _time(seconds: dict[str, float]) -> Html | None:
    rows = [(name, amount, duration(amount), charts.N_COLOURS) for name, amount in seconds.items()]
    cards = (
        [charts.card(f'{duration(sum(seconds.values()))} in the epochs', charts.bars(rows))] if rows else []
    )
    return sections.section('Where the time went', cards)


def _config(text: str) -> Html | None:
    """Shows the bindings, without the headings in which gin repeats their names."""
    lines = [
        (tag('span', match[1]), match[2], '\n') if (match := _BINDING.fullmatch(line)) else (line, '\n')
        for line in _GIN_HEADING.sub('', text).expandtabs(4).strip().split('\n')
    ]
    return sections.titled('Config', tag('pre.config', lines)) if text.strip() else None
