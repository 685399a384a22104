"""Prints what a dataset holds, and anything suspicious in it."""

import argparse
import json
import shutil
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from episodic_trainer.cli.flags import given_flags
from episodic_trainer.formats.inventory import inventory_lines
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.formats.summary import reader_findings, summarize_dataset
from episodic_trainer.support.imports import tqdm
from episodic_trainer.support.text import printable

_BAR_WIDTH = 40
_MAX_ACTION_ROWS = 20


def main(args: argparse.Namespace) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always', UserWarning)
        dataset = open_dataset(args.path, **given_flags(args, 'inputs'))
    with tqdm.tqdm(total=dataset.n_episodes, unit=' episodes', leave=False, disable=None) as progress:
        summary = summarize_dataset(dataset, on_episode=lambda _: progress.update())
    summary['suspicious'] += reader_findings(caught)
    if args.json:
        print(json.dumps(summary, indent=2, allow_nan=False))
        return
    encoding = sys.stdout.encoding or 'ascii'
    block = '█' if '█'.encode(encoding, 'ignore') else '#'
    for line in _report(summary, block):
        print(printable(line.rstrip()).encode(encoding, 'backslashreplace').decode(encoding))


def _report(summary: dict[str, Any], block: str) -> Iterator[str]:
    counts = {kind: summary[f'n_{kind}'] for kind in ('terminated', 'truncated', 'solved')}
    ends = [f'{count:,} {kind}' for kind, count in counts.items() if count is not None]
    facts = {
        'Path': summary['path'],
        'Format': summary['format'],
        'Environment': summary['env_id'],
        'Episodes': f'{summary["n_episodes"]:,} ({", ".join(ends)})',
        'Steps': f'{summary["n_steps"]:,}',
    }
    yield from _columns([(name, str(value)) for name, value in facts.items() if value], indent='')
    yield from ('', *inventory_lines(summary), '', 'Signature')
    rows = []
    for path, leaf in summary['signature'].items():
        span = '' if leaf['min'] is None else _span(leaf['min'], leaf['max'])
        rows.append((path, f'{leaf["dtype"]}{leaf["shape"]}', span))
    yield from _columns(rows)
    if 0 < len(summary['action_counts'] or ()) <= _MAX_ACTION_ROWS:
        yield from ('', 'Actions')
        yield from _bars(list(summary['action_counts'].items()), block)
    for name in ('return', 'length'):
        values = summary[name]
        shown = [key for key in ('mean', 'std', 'min', 'median', 'max') if values[key] is not None]
        statistics = ', '.join(f'{key} {_short(values[key])}' for key in shown) or 'never finite'
        bins = [(_span(row['low'], row['high']), row['count']) for row in values['histogram']]
        yield from ('', f'{name.title()}: {statistics}')
        yield from _bars(bins, block)
    yield from ('', 'Suspicious' if summary['suspicious'] else 'Nothing suspicious.')
    width = min(shutil.get_terminal_size((110, 0)).columns, 110)
    for finding in summary['suspicious']:
        text = printable(finding['message'] + _which(finding, summary['n_episodes']))
        lines = textwrap.wrap(text, max(width, 40) - 4, break_long_words=False, break_on_hyphens=False)
        yield from (f'    {line}' if index else f'  - {line}' for index, line in enumerate(lines))


def _which(finding: dict[str, Any], total: int) -> str:
    count, examples = finding['count'], ', '.join(map(str, finding['episodes']))
    if not count:
        return ''
    if count == total > 1:
        return ' (all episodes)'
    more = ', ...' if count > len(finding['episodes']) else ''
    return f' (episode {examples})' if count == 1 else f' ({count:,} episodes: {examples}{more})'


def _bars(rows: list[tuple[str, int]], block: str) -> Iterator[str]:
    largest = max((count for _, count in rows), default=0)
    label_width = max((len(label) for label, _ in rows), default=0)
    for label, count in rows:
        bar = block * -(-count * _BAR_WIDTH // largest)  # Rounded up, so that one among many still shows.
        yield f'  {label:>{label_width}}  {count:>{len(f"{largest:,}")},}  {bar}'


def _columns(rows: Sequence[tuple[str, ...]], indent: str = '  ') -> Iterator[str]:
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield indent + '  '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))


def _span(low: float, high: float) -> str:
    return _short(low) if low == high else f'{_short(low)} to {_short(high)}'


def _short(number: float) -> str:
    return f'{number:.0f}' if 1000 <= abs(number) < 1e12 else f'{number:.4g}'
