"""What a sweep has found so far. Reading it runs nothing from its configs."""

import dataclasses
import pathlib
from collections.abc import Iterable
from typing import Literal

from episodic_trainer.core.errors import counted, suggestion
from episodic_trainer.rankings.scores import mean_interval
from episodic_trainer.rankings.sweep_folder import Entry, Manifest, SweepFolder, TrialOutcome
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.support.archive import Path

Status = Literal['waiting', 'running', 'finished', 'stopped', 'failed']


@dataclasses.dataclass(frozen=True)
class Trial:
    """One setting with one seed.

    Attributes:
        folder: An ordinary run folder, which may not exist yet.
        status: An interrupted trial is 'waiting'. 'stopped' is by early stopping.
        score: Of a finished trial, or of a stopped one up to its stop.
        error: Why it failed.
    """

    seed: int
    folder: pathlib.Path
    status: Status
    score: float | None = None
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Setting:
    """One point of the grid.

    Attributes:
        bindings: What it varies, as gin text: `{'mlp.output_zero_init': 'True'}`.
        mean: Of the finished trials' scores. `low` and `high` are the ends of its 95% t interval.
        n_completed: How many trials finished.
        label: The bindings in short.
        id: The name of its folder under `trials/`.
    """

    bindings: dict[str, str]
    trials: list[Trial]
    mean: float | None
    low: float | None
    high: float | None
    n_completed: int
    label: str = ''
    id: str = ''

    @property
    def is_complete(self) -> bool:
        """Whether every seed finished."""
        return self.n_completed == len(self.trials)


@dataclasses.dataclass(frozen=True)
class SweepResults:
    """A sweep's settings, best first. Those with all seeds finished come before any without.

    Attributes:
        path: The sweep's folder.
        metric: The name of the metric that ranks the settings.
        maximize: Whether a higher score is better.
        config: The sweep and its base config, as gin text.
        settings: The settings, best first. Each has its `bindings`, its `trials`, the `mean` of their scores,
            and the ends `low` and `high` of that mean's 95% interval.
        scoring: In words, the metric and how it is taken from the epochs.
    """

    path: pathlib.Path
    metric: str
    maximize: bool
    config: str
    settings: list[Setting]
    scoring: str = ''

    @property
    def best(self) -> Setting | None:
        """The first setting, once any trial has finished."""
        return self.settings[0] if self.settings and self.settings[0].n_completed else None

    @property
    def doubt(self) -> str:
        """Why the first setting may not be the best, as a sentence; '' if there is no reason."""
        if (best := self.best) is None or best.mean is None or len(self.settings) == 1:
            return ''
        sign = 1 if self.maximize else -1
        rivals = [each for each in self.settings[1:] if each.mean is not None]
        leads = [sign * (best.mean - (each.mean or 0)) for each in rivals]
        margins = [_margin(best) + _margin(each) for each in rivals]
        if not best.is_complete:
            return 'No setting finished all its seeds, so the ranking is of the trials that did.'
        if not rivals:
            return 'No other setting has a finished trial.'
        if ahead := sum(lead < 0 for lead in leads):
            return f'It is behind {counted(ahead, "setting")} with seeds missing.'
        if tied := leads.count(0):
            return f'It is tied with {counted(tied, "other setting")}.'
        if best.low is None:
            return 'One seed cannot tell a better setting from luck.'
        if close := sum(lead <= margin for lead, margin in zip(leads, margins, strict=True)):
            return f'Its interval overlaps with {counted(close, "other setting")}, so the order may be luck.'
        return ''


def _margin(setting: Setting) -> float:
    return 0.0 if setting.low is None or setting.high is None else (setting.high - setting.low) / 2


def is_sweep(path: Path) -> bool:
    """Says whether `path` is a sweep's folder."""
    return SweepFolder(path).manifest.is_file()


def read_sweep(path: Path) -> SweepResults:
    """Returns the results in the sweep's folder at `path`: finished, interrupted or still running."""
    folder = SweepFolder(path)
    manifest, is_running = folder.read_manifest(), folder.is_running()
    scoring = manifest.scoring
    settings = []
    for entry in manifest.entries:
        paths = {seed: folder.trial(entry, seed) for seed in manifest.seeds}
        trials = [read_trial(path, seed, manifest, is_running) for seed, path in paths.items()]
        settings.append(summarize_setting(entry, trials))
    sign = -1 if scoring.maximize else 1
    settings.sort(key=lambda each: (not each.is_complete, each.mean is None, sign * (each.mean or 0)))
    return SweepResults(
        folder.path, scoring.metric, scoring.maximize, manifest.config, settings, str(scoring)
    )


def summarize_setting(entry: Entry, trials: list[Trial]) -> Setting:
    scores = [each.score for each in trials if each.status == 'finished' and each.score is not None]
    return Setting(
        entry.bindings, trials, *mean_interval(scores), len(scores), label(entry.bindings), entry.id
    )


def read_trial(path: pathlib.Path, seed: int, manifest: Manifest, is_running: bool = False) -> Trial:
    """Scores are taken from the metrics anew, so a restart may rank by another metric."""
    outcome, scoring = TrialOutcome.read(path), manifest.scoring
    if outcome.status == 'failed':
        return Trial(seed, path, 'failed', error=outcome.error)
    if outcome.status == 'stopped':
        epochs = [each for each in RunFolder(path).read_metrics() if each['epoch'] <= (outcome.epoch or 0)]
        return Trial(seed, path, 'stopped', scoring.of(epochs))
    if outcome.status != 'finished' or outcome.length != manifest.length:
        return Trial(seed, path, 'running' if is_running and outcome.status == 'running' else 'waiting')
    epochs = RunFolder(path).read_metrics()
    if (score := scoring.of(epochs)) is not None:
        return Trial(seed, path, 'finished', score)
    if scoring.curve(epochs):
        return Trial(seed, path, 'failed', error=f'{scoring.metric} is not a finite number.')
    hint = suggestion(scoring.metric, set().union(*epochs))
    return Trial(seed, path, 'failed', error=f"The run has no metric '{scoring.metric}'.{hint}")


def short_names(keys: Iterable[str]) -> dict[str, str]:
    """Returns the parameter's name alone for each binding, where that tells them apart."""
    names = {key: key.rpartition('.')[2] for key in keys}
    return {key: name if list(names.values()).count(name) == 1 else key for key, name in names.items()}


def label(bindings: dict[str, str]) -> str:
    """Returns the bindings in short."""
    return ', '.join(f'{name}={bindings[key]}' for key, name in short_names(bindings).items()) or 'base'
