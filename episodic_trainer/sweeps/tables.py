"""What a sweep leaves for people: the ranked table, `results.csv` and `best.gin`."""

import collections
import contextlib
import csv
import io
import math
import os
import pathlib
from typing import Any

from episodic_trainer.rankings.results import Setting, SweepResults, Trial, short_names
from episodic_trainer.rankings.sweep_folder import LOG, write_text
from episodic_trainer.support.archive import replacing
from episodic_trainer.support.text import printable
from episodic_trainer.sweeps.plan import SEED, Plan, point_of

CSV, BEST = 'results.csv', 'best.gin'
_MAX_ROWS, _MAX_CAUSES = 50, 10


def format_table(results: SweepResults) -> str:
    """Returns the ranking, followed by what to know before believing it."""
    names, shown = short_names(_keys(results)), results.settings[:_MAX_ROWS]
    number = _number_format(shown)
    rows = [['rank', *names.values(), 'mean', '95% interval', 'seeds', '']]
    for rank, each in enumerate(shown, 1):
        interval = '-' if each.low is None else f'{each.low:{number}} to {each.high:{number}}'
        scores = ['-' if each.mean is None else f'{each.mean:{number}}', interval]
        values = [each.bindings.get(key, '') for key in names]
        seeds = f'{each.n_completed}/{len(each.trials)}'
        rows.append([str(rank), *values, *scores, seeds, _unfinished(each)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = '>' + '<' * len(names) + '>>><'
    lines = ['  '.join(map('{:{}{}}'.format, row, sides, widths)).rstrip() for row in rows]
    if hidden := len(results.settings) - len(shown):
        lines.append(f'... and {hidden} more in {CSV}')
    notes = [*_doubts(results), *_failures(results)]
    return '\n'.join(map(printable, [f'Ranked by {results.scoring}', *lines, *[''] * bool(notes), *notes]))


def _keys(results: SweepResults) -> list[str]:
    return list(dict.fromkeys(key for each in results.settings for key in each.bindings))


def _number_format(settings: list[Setting]) -> str:
    """Returns one format for the whole table, with four digits of a typical mean."""
    sizes = sorted(abs(each.mean) for each in settings if each.mean)
    decimals = 3 - math.floor(math.log10(sizes[len(sizes) // 2])) if sizes else 1
    return f'.{decimals}f' if 0 <= decimals <= 7 and max(sizes, default=0) < 1e7 else '.4g'


def _unfinished(setting: Setting) -> str:
    counts = collections.Counter(each.status for each in setting.trials if each.status != 'finished')
    return ', '.join(f'{count} {status}' for status, count in counts.items())


def _doubts(results: SweepResults) -> list[str]:
    return [f'Rank 1 is not a sure winner. {results.doubt}'] if results.doubt else []


def _failures(results: SweepResults) -> list[str]:
    lines = []
    for rank, setting in enumerate(results.settings, 1):
        if failed := _failed(setting):
            seeds = f'seed{"s" * (len(failed) > 1)} {", ".join(str(each.seed) for each in failed)}'
            lines += [f'Rank {rank} failed on {seeds}: {failed[0].error}', f'  See {failed[0].folder / LOG}']
    return lines[: 2 * _MAX_CAUSES] + [f'{CSV} has the other failures.'] * (len(lines) > 2 * _MAX_CAUSES)


def _failed(setting: Setting) -> list[Trial]:
    return [each for each in setting.trials if each.status == 'failed']


def write_csv(results: SweepResults) -> None:
    """Writes a row a setting, best first."""
    keys = _keys(results)
    seeds = [f'seed_{each.seed}' for setting in results.settings[:1] for each in setting.trials]
    summary = ['mean', 'low', 'high', 'n_completed', 'n_seeds']
    rows: list[list[Any]] = [['rank', *keys, *summary, *seeds, 'unfinished', 'error', 'folder']]
    for rank, each in enumerate(results.settings, 1):
        values = [_number_or_text(each.bindings.get(key, '')) for key in keys]
        scores = [trial.score if trial.status == 'finished' else None for trial in each.trials]
        errors = ' '.join(dict.fromkeys(str(trial.error) for trial in _failed(each)))
        numbers = [each.mean, each.low, each.high, each.n_completed, len(each.trials), *scores]
        rows.append([rank, *values, *numbers, _unfinished(each), errors, f'trials/{each.id}'])
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([map(_inert, row) for row in rows])
    with replacing(results.path / CSV) as file:  # Excel takes a file for UTF-8 only if it has the mark.
        file.write(text.getvalue().encode('ascii' if text.getvalue().isascii() else 'utf-8-sig'))


def _number_or_text(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _inert(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(('=', '+', '-', '@')) else text


def write_best(results: SweepResults, plan: Plan) -> None:
    """Writes the winner's whole config, with links beside it to the modules that it imports."""
    path, best = results.path / BEST, results.best
    if best is None:
        return
    config = plan.config(point_of(best))
    seed = next(each.seed for each in best.trials if each.status == 'finished')
    heading = [
        f'The best of {len(results.settings)} settings: {best.label}',
        f'{results.scoring}: {best.mean:.6g}, from {best.n_completed} of {len(best.trials)} seeds',
        *_doubts(results),
    ]
    write_text(path, ''.join(f'# {printable(line)}\n' for line in heading) + f'\n{config | {SEED: seed}}')
    for module in map(pathlib.Path, plan.modules):
        link = results.path / module.name
        with contextlib.suppress(OSError):  # A file of that name stays, and some file systems have no links.
            if link.is_symlink() and not link.exists():
                link.unlink()
            os.symlink(module, link)
