"""From a run's folder to all that can be said of why it does not learn."""

import pathlib
from collections.abc import Iterable
from typing import Any

from episodic_trainer.core.errors import DataError, UsageError, check_count, counted
from episodic_trainer.findings import mistakes, symptoms
from episodic_trainer.findings.collapse import collapse
from episodic_trainer.findings.facts import Facts
from episodic_trainer.findings.search_help import search_help
from episodic_trainer.rankings.results import is_sweep
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.saved_run import play_search_trial
from episodic_trainer.support.archive import Path

VERSION = 1

CHECKS = (
    mistakes.unequal_discounts,
    mistakes.head_range,
    mistakes.policy_not_distribution,
    mistakes.impossible_symmetry,
    symptoms.no_reward,
    symptoms.exploding_gradients,
    symptoms.constant_outputs,
    symptoms.no_better_than_mean,
    collapse,
)
"""Each yields `Finding`s, whose kind is its name. Causes come before their effects."""

_ONLY_METRICS = (
    'This run has no vitals.json, so its discounts, heads and symmetries are not known. Resume it for an '
    'epoch to have them checked.'
)


def diagnose(
    run_dir: Path, *, play: int | None = None, seed: int = 0, bindings: Iterable[str] = ()
) -> dict[str, Any]:
    """Returns why a run does not learn, as a JSON-ready dict. A healthy run's 'findings' are empty.

    Args:
        run_dir: The folder of a run, finished or not. Without `play`, no code from it runs.
        play: If set, it first plays this many episodes (at least 2) with the latest network, both with its
            search and without, and saves the result in the folder. That loads the run's config, as the
            command `evaluate` does.
        seed: The seed of those episodes.
        bindings: Lines of gin that override the run's config for those episodes.
    """
    folder = RunFolder(pathlib.Path(run_dir).expanduser())
    try:
        if is_sweep(folder.path):
            raise DataError(f'{run_dir} is a sweep. Give the folder of one of its trials.')
        if not (folder.metrics.is_file() or folder.config.is_file()):
            advice = 'Give the --output_dir of train.' if folder.path.exists() else 'It does not exist.'
            raise DataError(f'{run_dir} is not the folder of a run. {advice}')
        if play is not None:
            play_search_trial(
                folder.path, check_count('play', play, 2), check_count('seed', seed, 0), bindings
            )
        elif list(bindings):
            raise UsageError('Bindings only apply to episodes that are played. Add --play N, or drop them.')
        return {'version': VERSION, **diagnosis(Facts.read(folder))}
    except OSError as error:
        raise DataError(f'{error.filename or run_dir} cannot be read: {error.strerror}.') from error


def diagnosis(facts: Facts) -> dict[str, Any]:
    """Returns what `diagnose` does, but for the version."""
    findings = [{'kind': check.__name__, **each._asdict()} for check in CHECKS for each in check(facts)]
    epochs = facts.lines[-1]['epoch'] if facts.lines else 0
    count = counted(len(findings), 'finding') if findings else 'No findings'
    return {
        'summary': f'{count} after {counted(epochs, "epoch")}.' if epochs else 'No epoch has finished yet.',
        'findings': findings,
        'search': search_help(facts),
        'not_known': _ONLY_METRICS if epochs and facts.observed is None else '',
    }
