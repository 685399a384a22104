"""`Sweep`: checks the settings, runs their trials, and ranks them."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import pathlib
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from episodic_trainer.config.active import active_config, is_bound, unwritable_bindings, written_values
from episodic_trainer.config.adjustments import owner
from episodic_trainer.config.bindings import short_key
from episodic_trainer.config.files import find_config, mentioned_names, written_bindings
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range, suggestion
from episodic_trainer.rankings.results import SweepResults, read_sweep
from episodic_trainer.rankings.sweep_folder import Entry, Manifest, SweepFolder
from episodic_trainer.reports import write_report
from episodic_trainer.runs.directions import BETWEEN_RUNS, Direction, Directions, in_words
from episodic_trainer.support.archive import Path
from episodic_trainer.support.text import printable
from episodic_trainer.sweeps import arguments, checks, tables
from episodic_trainer.sweeps.arguments import as_list
from episodic_trainer.sweeps.grid import Grid
from episodic_trainer.sweeps.launchers import open_launcher
from episodic_trainer.sweeps.optuna_search import SEARCHES, MedianRule, Search, import_optuna
from episodic_trainer.sweeps.plan import GOAL, Plan, point_of
from episodic_trainer.sweeps.scheduler import Scheduler


@configurable
class Sweep:
    """Trains every setting of a grid with every seed, and ranks the settings. On a used folder, it resumes.

    A trial's config is `base`, then whatever gin holds in this process, then `bindings`, then its setting.

    Args:
        base: The config that every trial starts from, by path or by name, or a list of configs.
        grid: The values to try for each binding or macro: `{'mlp.output_zero_init': [False, True]}`. A tuple
            of keys takes tuples of values, and varies them together. From Python, write a reference as
            '@Adam()'. A search also takes ranges: `{'low': 1e-4, 'high': 1e-2, 'log': True}`.
        output_dir: The sweep's folder. By default it is a folder under `runs/sweeps`.
        seeds: The seeds to run each setting with: a list, or how many, counting from `Experiment.seed`.
        metric: The metric that ranks the settings, by its name in the trials' `metrics.jsonl`. A '-' before
            it says that lower is better.
        maximize: Whether higher scores are better. `None` decides as a run does, following `Run.directions`,
            except that 'epoch' is minimized.
        score: Which of the metric's values scores a trial: the 'last', their 'mean', or the 'best'.
        window: If set, 'mean' and 'best' look only at this many of the last values.
        bindings: Further gin bindings for every trial.
        search: 'grid' tries every setting. 'random' and 'tpe' sample `n_settings` of them, with Optuna.
        n_settings: For 'random' and 'tpe', the total number of settings, including those from before a
            restart.
        early_stopping: Whether to drop a setting whose first seed falls behind the median of finished ones.
        n_startup: How many settings must end before TPE learns from them, and must finish before any is
            stopped early.
        grace_epochs: With `early_stopping`, no trial is stopped before this epoch.
        workers: How many trials run at once. By default one for each core, or as many as fit on the cluster.
        ray_address: If set, trials run on this Ray cluster; 'local' starts one.
        ray_resources: What a trial reserves on that cluster, such as `{'CPU': 2, 'GPU': 0.5}`. By default one
            CPU.
        check_seconds: The most seconds to spend on trying out the settings before the first trial starts. 0
            skips that check.
        progress: Whether to print a line for each trial, and the table of results.
    """

    _has_bound_grid: bool

    def __init__(
        self,
        base: Path | Sequence[Path] = (),
        grid: Mapping[Any, Any] | None = None,
        output_dir: Path | None = None,
        *,
        seeds: int | Sequence[int] = 3,
        metric: str = 'eval/return_mean',
        maximize: bool | None = None,
        score: str = 'last',
        window: int | None = None,
        bindings: Sequence[str] = (),
        search: str = 'grid',
        n_settings: int = 20,
        early_stopping: bool = False,
        n_startup: int = 5,
        grace_epochs: int = 2,
        workers: int | None = None,
        ray_address: str | None = None,
        ray_resources: Mapping[str, float] | None = None,
        check_seconds: float = 60,
        progress: bool = True,
    ) -> None:
        self._configs = [str(find_config(str(each)).resolve()) for each in as_list(base)]
        self._bindings = [str(each) for each in as_list(bindings)]
        self._names = mentioned_names(self._configs, self._bindings) | set(re.findall(r'\w+', repr(grid)))
        if left_out := unwritable_bindings(self._names):
            raise UsageError(
                f'Trials cannot be given {", ".join(left_out)}: a gin file cannot hold the value.'
            )
        self._ambient = active_config(self._names)
        if self._has_bound_grid:
            grid = arguments.expanded(written_values()['Sweep.grid'], self._ambient)
        self._grid = Grid.parse({} if grid is None else grid)
        self._name = pathlib.Path(self._configs[-1]).stem if self._configs else 'sweep'
        self._output_dir, self._seeds = output_dir, arguments.check_seeds(seeds)
        self._scoring = arguments.check_scoring(metric, maximize, score, window)
        self._has_stated_direction = maximize is not None or metric.startswith('-')
        self._search = check_choice('Sweep.search', search, SEARCHES)
        self._n_settings = 0 if search == 'grid' else check_count('Sweep.n_settings', n_settings)
        self._early_stopping = arguments.check_flag('early_stopping', early_stopping)
        self._n_startup = check_count('Sweep.n_startup', n_startup)
        self._grace_epochs = check_count('Sweep.grace_epochs', grace_epochs, 0)
        self._workers = None if workers is None else check_count('Sweep.workers', workers)
        self._ray_address, self._ray_resources = ray_address, arguments.check_resources(ray_resources)
        self._check_seconds = check_range('Sweep.check_seconds', check_seconds)
        self._progress = progress
        arguments.check_size(self._grid, self._n_settings, self._seeds)
        if search != 'grid' or early_stopping:
            import_optuna()

    @functools.wraps(__init__, assigned=())  # type: ignore[misc]  # For `inspect.signature`.
    def __new__(cls, *args: Any, **options: Any) -> 'Sweep':
        sweep = super().__new__(cls)
        # Gin builds the objects that a bound grid refers to, but trials need the references themselves.
        sweep._has_bound_grid = len(args) < 2 and 'grid' not in options and is_bound('Sweep.grid')
        return sweep

    @classmethod
    def from_config(
        cls, configs: Path | Sequence[Path], bindings: Iterable[str] = (), **options: Any
    ) -> 'Sweep':
        """Returns the sweep that gin files describe.

        Unlike `load_config`, this binds and builds nothing here, so the grid may use the base's modules and
        macros. The files' other bindings hold for every trial.

        Args:
            configs: A config that binds `Sweep.base` and `Sweep.grid`, by path or by name, or a list of
                configs.
            bindings: Lines of gin that override those files.
            **options: Arguments of `Sweep`, which override both.
        """
        files, bindings = [str(each) for each in as_list(configs)], list(bindings)
        bound = arguments.read_options(files, bindings, inspect.signature(cls).parameters)
        if not bound and 'grid' not in options:
            raise UsageError(
                f'{" and ".join(files) or "The config"} describes no sweep. Set Sweep.base and Sweep.grid, '
                'as sweeps/sparse_reward does, or use `train` for a single run.'
            )
        options = bound | options
        options['base'] = [*as_list(options.get('base', ())), *files]
        options['bindings'] = [*as_list(options.get('bindings', ())), *bindings]
        return cls(**options)

    def run(self) -> SweepResults:
        """Runs the remaining trials, writes `results.csv`, `best.gin` and the report, and returns the ranks.

        Raises:
            UsageError: Before any trial starts, for a mistake in a setting. At the end, if no trial finished.
        """
        folder, plan = self._find_folder()
        bindings = self._bindings_for(folder)
        self._check_plan(plan)
        seeds = self._seeds
        if isinstance(seeds, int):
            seeds = [check_count('Experiment.seed', plan.first_seed, 0) + each for each in range(seeds)]
        with folder.locked():
            entries = self._entries(plan, folder)
            if conflict := plan.conflict(folder, entries):
                advice = 'Undo the change, or choose a new folder with --output_dir.'
                raise UsageError(f'{folder.path} holds {conflict}.\n{advice}')
            self._say(f'{"Resuming the sweep" if folder.manifest.exists() else "Sweeping"} in {folder.path}')
            tried = self._rehearse(plan, folder, checks.known_scopes(plan, self._configs, bindings), seeds[0])
            if not self._has_stated_direction:
                maximize = self._find_direction(plan, folder, tried) == 'max'
                self._scoring = dataclasses.replace(self._scoring, maximize=maximize)
            manifest = Manifest(
                self._scoring, seeds, entries, plan.base_texts, self._description(plan, seeds), plan.length
            )
            self._run_trials(plan, folder, manifest)
            results = read_sweep(folder.path)
            tables.write_csv(results)
            tables.write_best(results, plan)
            self._say(f'\n{tables.format_table(results)}\n')
            page = write_report(folder.path)
        if results.best is None:
            trial = results.settings[0].trials[0]
            raise UsageError(f'No trial finished. The one in {trial.folder} failed: {trial.error}')
        self._say(f'Table:  {folder.path / tables.CSV}\nWinner: {folder.path / tables.BEST}\nReport: {page}')
        return results

    def _check_plan(self, plan: Plan) -> None:
        given = {key.removeprefix('episodic_trainer.') for key, _, _ in written_bindings((), self._bindings)}
        if both := sorted(given & set(plan.grid.keys)):
            raise UsageError(f'{both[0]} is given a value, but Sweep.grid varies it. Remove one of the two.')
        if self._scoring.score == 'mean' and GOAL in plan.length:
            warnings.warn(
                f'{GOAL} ends good trials sooner, so their means cover fewer epochs. Set {GOAL} = None.',
                stacklevel=3,
            )

    def _find_folder(self) -> tuple[SweepFolder, Plan]:
        """Without `output_dir`, takes the first of NAME, NAME-2... that is free or holds this sweep."""
        resolve = functools.cache(lambda *bindings: checks.resolve(self._configs, bindings, self._grid))
        for number in itertools.count(1):
            default = pathlib.Path('runs/sweeps', self._name + f'-{number}' * (number > 1))
            folder = SweepFolder(default if self._output_dir is None else self._output_dir)
            plan = resolve(*self._bindings_for(folder))
            if self._output_dir is not None:
                break
            if not (conflict := plan.conflict(folder, self._entries(plan, folder))):
                break
            self._say(f'{folder.path} holds {conflict}.')
        return folder, plan

    def _bindings_for(self, folder: SweepFolder) -> list[str]:
        """Returns the program's bindings that trials get, followed by the sweep's own."""
        ambient, saved = self._ambient, folder.saved()
        if saved is not None:  # Version 0.1 took all of the program's, and they are in its settings' ids.
            recorded = {owner(short_key(key)).removeprefix('%') for key in saved.base}
            if (wider := active_config(self._names | recorded)) != active_config(self._names):
                ambient = wider
        return [str(ambient)] * bool(ambient.values or ambient.imports) + self._bindings

    def _entries(self, plan: Plan, folder: SweepFolder) -> list[Entry]:
        """Returns every setting of a grid, or for a search those in the folder that still lie in its grid."""
        points = plan.grid.points()
        if self._search != 'grid':
            saved = folder.read_manifest().entries if folder.manifest.exists() else []
            points = filter(plan.grid.holds, map(point_of, saved))
        return list({entry.id: entry for entry in map(plan.entry, points)}.values())

    def _rehearse(self, plan: Plan, folder: SweepFolder, scopes: set[str], seed: int) -> dict[str, Direction]:
        """Checks new settings and a new metric. Returns the directions that the tried runs recorded."""
        saved, metric = folder.saved(), self._scoring.metric
        if saved and metric != saved.scoring.metric:
            logged = {name for run in folder.runs() for epoch in run.read_metrics() for name in epoch}
            if logged and metric not in logged:
                hint = suggestion(metric, logged)
                raise UsageError(f"Sweep.metric is '{metric}', which no trial logs.{hint}")
        if self._search == 'grid':
            known = {entry.id for entry in saved.entries} if saved else set()
            points = [point for point in plan.grid.points() if plan.entry(point).id not in known]
        elif saved and str(plan.grid) in saved.config:
            points = []
        else:
            points = list(itertools.islice(itertools.chain(plan.grid.diagonal(), plan.grid.points()), 32))
        if not (points and self._check_seconds):
            return {}
        self._say('Checking the settings.')
        rehearsal = checks.Rehearsal(plan, points, metric, scopes, saved.varied if saved else (), seed)
        rehearsal.run(self._check_seconds)
        return rehearsal.directions

    def _find_direction(self, plan: Plan, folder: SweepFolder, tried: dict[str, Direction]) -> Direction:
        """Returns the direction that the sweep has had, or else the one that its trials give the metric."""
        metric, runs, saved = self._scoring.metric, folder.runs(), folder.saved()
        values = {key: plan.base.expand(value) for key, value in plan.base.values.items()}
        recorded = Directions.read(runs[0].path).known if runs else tried
        directions = Directions.configured(values).over(recorded).over(BETWEEN_RUNS)
        if saved is None or saved.scoring.metric != metric:
            directions.warn_if_unsure(metric, ' For the ranking alone, set Sweep.maximize.')
            return directions.of(metric)
        if directions.is_sure(metric) and directions.of(metric) != saved.scoring.direction:
            warnings.warn(
                f"This sweep has ranked '{metric}' as if {in_words(saved.scoring.direction)}, and goes on "
                f'so. To rank it the other way, set Sweep.maximize = {not saved.scoring.maximize}.',
                stacklevel=3,
            )
        return saved.scoring.direction

    def _run_trials(self, plan: Plan, folder: SweepFolder, manifest: Manifest) -> None:
        maximize, n_startup = self._scoring.maximize, self._n_startup
        search = rule = None
        if self._search != 'grid':
            search = Search(self._search, plan.grid, maximize, n_startup, manifest.seeds[0])
        if self._early_stopping:
            rule = MedianRule(maximize, n_startup, self._grace_epochs)
        where = self._workers, self._ray_address, self._ray_resources
        with open_launcher(folder.path, plan.modules, *where) as launcher:
            folder.write_manifest(manifest)
            for name in (tables.CSV, tables.BEST):  # They would speak of the sweep as it was.
                (folder.path / name).unlink(missing_ok=True)
            Scheduler(folder, manifest, plan, launcher, self._say, search, self._n_settings, rule).run()

    def _description(self, plan: Plan, seeds: list[int]) -> str:
        options = {'seeds': seeds} | {k: v for k, v in vars(self._scoring).items() if v is not None}
        if self._search != 'grid':
            options |= {'search': self._search, 'n_settings': self._n_settings}
        if self._early_stopping:
            options |= {'early_stopping': True, 'grace_epochs': self._grace_epochs}
        if self._search != 'grid' or self._early_stopping:
            options['n_startup'] = self._n_startup
        lines = ''.join(f'Sweep.{name} = {value!r}\n' for name, value in options.items())
        return f'{plan.base.without(plan.grid.keys)}\n{plan.grid}\n{lines}'

    def _say(self, text: str) -> None:
        if self._progress:
            with contextlib.suppress(OSError):  # A closed terminal must not end a night's work.
                print('\n'.join(map(printable, text.split('\n'))), flush=True)
