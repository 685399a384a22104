"""The loop that starts trials, watches them, and writes down what came of each."""

import dataclasses
import itertools
import math
import pathlib
import time
from collections.abc import Callable

from episodic_trainer.core.errors import UsageError, counted
from episodic_trainer.rankings.results import Trial, label, read_trial, summarize_setting
from episodic_trainer.rankings.sweep_folder import LOG, Entry, Manifest, SweepFolder, TrialOutcome, write_text
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.interruption import Interruption
from episodic_trainer.sweeps.launchers import LOST, Job, Launcher
from episodic_trainer.sweeps.optuna_search import MedianRule, Search
from episodic_trainer.sweeps.plan import MINUTES, Plan, point_of
from episodic_trainer.sweeps.processes import Command, failure_cause

_POLL_SECONDS = 0.2
_MAX_LOSSES = 3
_ENDED_FROM_OUTSIDE = (LOST, 130, -9, -15)


@dataclasses.dataclass(eq=False)
class _Task:
    """A trial, as the scheduler follows it."""

    entry: Entry
    seed: int
    path: pathlib.Path
    judged: int = 0  # The latest epoch that early stopping has seen.
    n_losses: int = 0

    def __str__(self) -> str:
        return f'{label(self.entry.bindings)}, seed {self.seed}'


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
        self._first_seed = self.manifest.seeds[0]
        self._waiting: list[_Task] = []
        self._running: dict[_Task, Job] = {}
        self._ended: dict[tuple[str, int], Trial] = {}

    @property
    def _n_trials(self) -> int:
        return max(len(self.manifest.entries), self.n_settings) * len(self.manifest.seeds)

    def run(self) -> None:
        """After a `KeyboardInterrupt`, it lets the trials save before it passes that on."""
        self._enter(self.manifest.entries)
        self.say(f'{counted(self._n_trials, "trial")}, {len(self._ended)} done.')
        if len(self._ended) < self._n_trials:
            logs = self.folder.path / 'trials/*/*/train.log'
            self.say(f'Running up to {self.launcher.slots()} at once. Their epochs are logged in {logs}.')
        with Interruption(lambda: False):  # It makes SIGTERM unwind the stack, as Ctrl-C does.
            try:
                while self._fill_slots():
                    self._watch()
            except KeyboardInterrupt:
                self._let_trials_save()
                raise
            finally:
                for job in self._running.values():
                    job.kill()

    def _enter(self, entries: list[Entry]) -> None:
        for entry in entries:
            write_text(self.folder.setting_config(entry), str(self.plan.config(point_of(entry))))
        for seed, entry in itertools.product(self.manifest.seeds, entries):
            task = _Task(entry, seed, self.folder.trial(entry, seed).absolute())
            outcome = TrialOutcome.read(task.path)
            is_finished = outcome.status == 'finished' and outcome.length == self.manifest.length
            if is_finished or (outcome.status == 'stopped' and self.rule is not None):
                self._note_end(task)
                continue
            if outcome.status != 'waiting':
                TrialOutcome().write(task.path)
            self._waiting.append(task)

    def _fill_slots(self) -> bool:
        """Starts what may start, and returns whether anything is running."""
        slots = self.launcher.slots()
        while len(self._running) < slots and (task := self._next_task()):
            self._waiting.remove(task)
            self._start(task)
        return bool(self._running)

    def _next_task(self) -> _Task | None:
        for task in self._waiting:
            has_verdict = (task.entry.id, self._first_seed) in self._ended
            if self.rule is None or task.seed == self._first_seed or has_verdict:
                return task
        if self.search is None or len(self.manifest.entries) >= self.n_settings:
            return None
        tried = [(point_of(entry), self._score(entry)) for entry in self.manifest.entries]
        if (point := self.search.propose(tried)) is None:
            self.say(f'The grid has no more than these {len(tried)} settings.')
            self.n_settings = len(tried)
            return None
        entry = self.plan.entry(point)
        self._enter([entry])
        self.manifest.entries.append(entry)
        self.folder.write_manifest(self.manifest)
        return self._next_task()

    def _score(self, entry: Entry) -> float | None:
        """Returns what the search should make of the setting: see `Search.propose`."""
        trials = [trial for seed in self.manifest.seeds if (trial := self._ended.get((entry.id, seed)))]
        if any(trial.status != 'finished' for trial in trials):
            return math.nan
        return summarize_setting(entry, trials).mean if len(trials) == len(self.manifest.seeds) else None

    def _start(self, task: _Task) -> None:
        first = self._ended.get((task.entry.id, self._first_seed))
        if first is not None and first.status == 'stopped':
            TrialOutcome('stopped').write(task.path)
            self._note_end(task)
            return
        TrialOutcome('running').write(task.path)
        config = str(self.folder.setting_config(task.entry).absolute())
        arguments = ['episodic_trainer', 'train', config, f'--output_dir={task.path}', f'--seed={task.seed}']
        arguments += self._time_left(task)
        task.judged = max(self._curve(task), default=0)
        try:
            self._running[task] = self.launcher.start(Command(arguments, task.path / LOG, self.plan.path))
        except OSError as error:
            self._end(task, TrialOutcome('failed', error=f'It could not start: {error}'))

    def _time_left(self, task: _Task) -> list[str]:
        """Returns the flag that keeps a resumed trial from having more time than the others, if any."""
        minutes = self.plan.minutes(point_of(task.entry))
        spent = sum(each.get('time/epoch', 0) for each in RunFolder(task.path).read_metrics()) / 60
        if not (spent and isinstance(minutes, int | float)):
            return []
        return [f'--gin_param={MINUTES}={max(minutes - spent, 0):.4f}']

    def _curve(self, task: _Task) -> dict[int, float]:
        return self.manifest.scoring.curve(RunFolder(task.path).read_metrics())

    def _has_ended(self, task: _Task) -> bool:
        """Early stopping ends a trial while its process still runs."""
        return (task.entry.id, task.seed) in self._ended

    def _watch(self, is_stopping: bool = False) -> None:
        time.sleep(_POLL_SECONDS)
        for task, job in list(self._running.items()):
            try:
                status = job.poll()
            except OSError as error:
                del self._running[task]
                self._end(task, TrialOutcome('failed', error=f'It could not start: {error}'))
                continue
            if not is_stopping:
                self._judge(task)
            if status is None:
                continue
            del self._running[task]
            if self._has_ended(task):
                continue
            if status == 0:
                self._end(task, TrialOutcome('finished', self.manifest.length))
            elif is_stopping:
                TrialOutcome().write(task.path)
            else:
                self._retry_or_fail(task, status)

    def _judge(self, task: _Task) -> None:
        if self.rule is None or self._has_ended(task) or task.seed != self._first_seed:
            return
        last = self.plan.n_epochs(point_of(task.entry))
        curve = {epoch: value for epoch, value in self._curve(task).items() if epoch != last}
        epoch = self.rule.stopping_epoch(curve, task.judged)
        task.judged = max([task.judged, *curve])
        if epoch is not None:
            self._end(task, TrialOutcome('stopped', epoch=epoch))
            self._running[task].interrupt()

    def _retry_or_fail(self, task: _Task, status: int) -> None:
        log = task.path / LOG
        cause = 'Its Ray node or worker was lost.' if status == LOST else failure_cause(log, status)
        task.n_losses += 1
        if status in _ENDED_FROM_OUTSIDE and task.n_losses <= _MAX_LOSSES:
            self.say(f'{task}: {cause} It will resume.')
            TrialOutcome().write(task.path)
            self._waiting.insert(0, task)
        else:
            self._end(task, TrialOutcome('failed', error=cause))

    def _end(self, task: _Task, outcome: TrialOutcome) -> None:
        outcome.write(task.path)
        trial = self._note_end(task)
        if trial.status == 'finished':
            news = f'{trial.score:.4g}'
        else:
            news = f'failed. {trial.error}' if trial.error else f'stopped early at epoch {outcome.epoch}'
        self.say(f'[{len(self._ended)}/{self._n_trials}] {task}: {news}')
        is_logged = outcome.status != 'finished' or self._curve(task)
        if not is_logged and all(each.score is None for each in self._ended.values()):
            raise UsageError(f'{trial.error} Correct Sweep.metric and start again; no trial is lost.')

    def _note_end(self, task: _Task) -> Trial:
        trial = self._ended[task.entry.id, task.seed] = read_trial(task.path, task.seed, self.manifest)
        if self.rule is not None and trial.status == 'finished' and task.seed == self._first_seed:
            self.rule.add_finished(self._curve(task))
        return trial

    def _let_trials_save(self) -> None:
        self.say('Stopping once the running trials have saved. Interrupt again to stop at once.')
        for task, job in self._running.items():
            if not self._has_ended(task):
                job.interrupt()
        while self._running:
            self._watch(is_stopping=True)
