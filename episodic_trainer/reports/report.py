"""From a folder to its facts, and to its page."""

import pathlib
from typing import Any

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.rankings.results import is_sweep, read_sweep
from episodic_trainer.rankings.sweep_folder import write_text
from episodic_trainer.reports.page import page
from episodic_trainer.reports.run_facts import run_facts
from episodic_trainer.reports.sweep_facts import sweep_facts
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.support.archive import Path

VERSION = 2  # Version 1 had no 'predictions'.


def report_facts(path: Path) -> dict[str, Any]:
    """Returns what the report of the run or the sweep in the folder `path` says, as a JSON-ready dict."""
    folder = RunFolder(pathlib.Path(path).expanduser())
    try:
        if is_sweep(folder.path):
            facts = sweep_facts(read_sweep(folder.path))
        elif _is_run(folder):
            facts = run_facts(folder)
        else:
            raise DataError(f'{path} is not the folder of a run or a sweep. {_advice(folder.path)}')
    except OSError as error:
        raise DataError(f'{error.filename or path} cannot be read: {error.strerror}.') from error
    return {'version': VERSION, 'name': folder.path.resolve().name} | facts


def write_report(path: Path, output: Path | None = None) -> pathlib.Path:
    """Writes one self-contained HTML page about a run or a sweep, finished or not, and returns its path.

    Args:
        path: The folder of the run or the sweep.
        output: The HTML file to write, or a folder to write `report.html` in. By default it is `path`.
    """
    return write_page(report_facts(path), path if output is None else output)


def write_page(facts: dict[str, Any], output: Path) -> pathlib.Path:
    """Writes the page of `facts` to the file `output`, or into that folder, and returns its path."""
    file = pathlib.Path(output).expanduser()
    if file.is_dir() or str(output).endswith('/'):
        file /= 'report.html'
    if file.exists() and file.suffix.lower() not in ('.html', '.htm'):
        raise UsageError(f'{file} exists and is not an HTML page. Choose a name that ends in .html.')
    write_text(file, page(facts))
    return file


def _is_run(folder: RunFolder) -> bool:
    return folder.metrics.is_file() or folder.config.is_file()


def _advice(path: pathlib.Path) -> str:
    near = sorted(path.iterdir()) if path.is_dir() else [path.parent]
    found = next((each for each in near if is_sweep(each) or _is_run(RunFolder(each))), None)
    if path.exists() and found:
        return f'Did you mean {found}?'
    return 'Give the --output_dir of train or sweep.' if path.exists() else 'It does not exist.'
