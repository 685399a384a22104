"""The loop that starts trials, watches them, and writes down what came of each."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable

from episodic_trainer.core.errors import UsageError, counted
from episodic_trainer.rankings.results import Trial, label, read_trial, summarize_setting
from episodic_trainer.rankings.sweep_folder import (
    LOG,
    Entry,
    Manifest,
    SweepFolder,
    TrialOutcome,
    read_outcome,
    write_outcome,
)
from episodic_trainer.runs.interruption import Interruption
from episodic_trainer.runs.run_folder import RunFolder
from episodic_trainer.sweeps.launchers import LOST, Job, Launcher
from episodic_trainer.sweeps.optuna_search import MedianRule, Search
from episodic_trainer.sweeps.plan import Plan, point_of
from episodic_trainer.sweeps.processes import Command, failure_cause

_POLL_SECONDS = 0.2
_MAX_LOSSES = 3
_ENDED_FROM_OUTSIDE = (LOST, 130, -9, -15)


@dataclasses.dataclass
class _Running:
    entry: Entry
    seed: int
    job: Job
    judged: int  # The latest epoch that early stopping has seen.
    is_stopped: bool = False


@dataclasses.dataclass
class Scheduler:
    """Runs the manifest's trials that have not ended, and those of the settings that `search` adds to it.

    Trials go seed by seed, so that a sweep cut short has tried every setting. With a `rule`, a setting's
    first seed alone is judged, and its other seeds wait for the verdict: judging each of five seeds would
    stop most good settings too.

    Attributes:
        n_settings: Up to how many the search proposes.
        say: Is given a line of progress.
    """

    folder: SweepFolder
    manifest: Manifest
    plan: Plan
    launcher: Launcher
    say: Callable[[str], None]
    search: Search | None = None
    n_settings: int = 0
    rule: MedianRule | None = None

    def __post_init__(self) -> None:
        self._waiting: list[tuple[Entry, int]] = []
        self._running: list[_Running] = []
        self._ended: dict[tuple[str, int], Trial] = {}
        self._losses: collections.Counter[tuple[str, int]] = collections.Counter()

    @property
    def _n_trials(self) -> int:
        return max(len(self.manifest.entries), self.n_settings) * len(self.manifest.seeds)

    def run(self) -> None:
        """After a `KeyboardInterrupt`, it lets the trials save before it passes that on."""
        for entry in self.manifest.entries:
            self.plan.write_config(self.folder, entry)
        for seed in self.manifest.seeds:
            for entry in self.manifest.entries:
                self._enter(entry, seed)
        self.say(f'{counted(self._n_trials, "trial")}, {len(self._ended)} done.')
        if len(self._ended) < self._n_trials:
            logs = self.folder.path / 'trials/*/*/train.log'
            self.say(f'Running up to {self.launcher.slots()} at once. Their epochs are logged in {logs}.')
        with Interruption(lambda: False):  # It makes SIGTERM unwind the stack, as Ctrl-C does.
            self._run_trials()

    def _run_trials(self) -> None:
        try:
            while self._fill_slots():
                time.sleep(_POLL_SECONDS)
                self._watch()
        except KeyboardInterrupt:
            self._let_trials_save()
            raise
        finally:
            for each in self._running:
                each.job.kill()

    def _enter(self, entry: Entry, seed: int) -> None:
        path = self.folder.trial(entry, seed)
        outcome = read_outcome(path)
        is_finished = outcome.status == 'finished' and outcome.length == self.manifest.length
        if is_finished or (outcome.status == 'stopped' and self.rule is not None):
            self._note_end(entry, seed)
            return
        if outcome.status != 'waiting':
            write_outcome(path, TrialOutcome())
        self._waiting.append((entry, seed))

    def _fill_slots(self) -> bool:
        """Starts what may start, and returns whether anything is running."""
        slots = self.launcher.slots()
        while len(self._running) < slots and (trial := self._next_trial()):
            self._waiting.remove(trial)
            self._start(*trial)
        return bool(self._running)

    def _next_trial(self) -> tuple[Entry, int] | None:
        first = self.manifest.seeds[0]
        for entry, seed in self._waiting:
            if self.rule is None or seed == first or (entry.id, first) in self._ended:
                return entry, seed
        if self.search is None or len(self.manifest.entries) >= self.n_settings:
            return None
        tried = [(point_of(entry), self._score(entry)) for entry in self.manifest.entries]
        if (point := self.search.propose(tried)) is None:
            self.say(f'The grid has no more than these {len(tried)} settings.')
            self.n_settings = len(tried)
            return None
        entry = self.plan.entry(point)
        self.plan.write_config(self.folder, entry)
        self.manifest.entries.append(entry)
        self.folder.write_manifest(self.manifest)
        for seed in self.manifest.seeds:
            self._enter(entry, seed)
        return self._next_trial()

    def _score(self, entry: Entry) -> float | None:
        """Returns what the search should make of the setting: see `Search.propose`."""
        trials = [trial for seed in self.manifest.seeds if (trial := self._ended.get((entry.id, seed)))]
        if any(trial.status != 'finished' for trial in trials):
            return math.nan
        return summarize_setting(entry, trials).mean if len(trials) == len(self.manifest.seeds) else None

    def _start(self, entry: Entry, seed: int) -> None:
        path = self.folder.trial(entry, seed).absolute()
        first = self._ended.get((entry.id, self.manifest.seeds[0]))
        if first is not None and first.status == 'stopped':
            write_outcome(path, TrialOutcome('stopped'))
            self._note_end(entry, seed)
            return
        write_outcome(path, TrialOutcome('running'))
        config = self.folder.setting_config(entry).absolute()
        arguments = ['episodic_trainer', 'train', str(config), f'--output_dir={path}', f'--seed={seed}']
        judged = max(self._curve(entry, seed), default=0)
        try:
            job = self.launcher.start(Command(arguments, path / LOG, path=self.plan.path))
        except OSError as error:
            self._end(entry, seed, TrialOutcome('failed', error=f'It could not start: {error}'))
        else:
            self._running.append(_Running(entry, seed, job, judged))

    def _curve(self, entry: Entry, seed: int) -> dict[int, float]:
        return self.manifest.scoring.curve(RunFolder(self.folder.trial(entry, seed)).read_metrics())

    def _watch(self, is_stopping: bool = False) -> None:
        for trial in list(self._running):
            entry, seed = trial.entry, trial.seed
            try:
                status = trial.job.poll()
            except OSError as error:
                self._running.remove(trial)
                self._end(entry, seed, TrialOutcome('failed', error=f'It could not start: {error}'))
                continue
            if not is_stopping:
                self._judge(trial)
            if status is None:
                continue
            self._running.remove(trial)
            if trial.is_stopped:
                continue
            if status == 0:
                self._end(entry, seed, TrialOutcome('finished', self.manifest.length))
            elif is_stopping:
                write_outcome(self.folder.trial(entry, seed), TrialOutcome())
            else:
                self._retry_or_fail(entry, seed, status)

    def _judge(self, trial: _Running) -> None:
        if self.rule is None or trial.is_stopped or trial.seed != self.manifest.seeds[0]:
            return
        last = self.plan.n_epochs(point_of(trial.entry))
        curve = {
            epoch: value for epoch, value in self._curve(trial.entry, trial.seed).items() if epoch != last
        }
        epoch = self.rule.stopping_epoch(curve, trial.judged)
        trial.judged = max([trial.judged, *curve])
        if epoch is not None:
            trial.is_stopped = True
            self._end(trial.entry, trial.seed, TrialOutcome('stopped', epoch=epoch))
            trial.job.interrupt()

    def _retry_or_fail(self, entry: Entry, seed: int, status: int) -> None:
        path = self.folder.trial(entry, seed)
        cause = 'Its Ray node or worker was lost.' if status == LOST else failure_cause(path / LOG, status)
        self._losses[entry.id, seed] += 1
        if status in _ENDED_FROM_OUTSIDE and self._losses[entry.id, seed] <= _MAX_LOSSES:
            self.say(f'{label(entry.bindings)}, seed {seed}: {cause} It will resume.')
            write_outcome(path, TrialOutcome())
            self._waiting.insert(0, (entry, seed))
        else:
            self._end(entry, seed, TrialOutcome('failed', error=cause))

    def _end(self, entry: Entry, seed: int, outcome: TrialOutcome) -> None:
        write_outcome(self.folder.trial(entry, seed), outcome)
        trial = self._note_end(entry, seed)
        if trial.status == 'finished':
            news = f'{trial.score:.4g}'
        else:
            news = f'failed. {trial.error}' if trial.error else f'stopped early at epoch {outcome.epoch}'
        self.say(f'[{len(self._ended)}/{self._n_trials}] {label(entry.bindings)}, seed {seed}: {news}')
        is_logged = outcome.status != 'finished' or self._curve(entry, seed)
        if not is_logged and all(each.score is None for each in self._ended.values()):
            raise UsageError(f'{trial.error} Correct Sweep.metric and start again; no trial is lost.')

    def _note_end(self, entry: Entry, seed: int) -> Trial:
        trial = self._ended[entry.id, seed] = read_trial(self.folder, self.manifest, entry, seed)
        if self.rule is not None and trial.status == 'finished' and seed == self.manifest.seeds[0]:
            self.rule.add_finished(self._curve(entry, seed))
        return trial

    def _let_trials_save(self) -> None:
        self.say('Stopping once the running trials have saved. Interrupt again to stop at once.')
        for each in self._running:
            if not each.is_stopped:
                each.job.interrupt()
        while self._running:
            time.sleep(_POLL_SECONDS)
            self._watch(is_stopping=True)
