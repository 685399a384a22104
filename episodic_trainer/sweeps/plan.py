"""From points of the grid to the configs and identities of settings, and what a restart may change."""

import dataclasses
import hashlib
import inspect
from collections.abc import Iterable
from typing import Any

from episodic_trainer.config.bindings import Config, canonical, changes, parse_value
from episodic_trainer.config.registry import changeable_keys
from episodic_trainer.rankings.results import Setting
from episodic_trainer.rankings.sweep_folder import Entry, SweepFolder
from episodic_trainer.runs.defaults.env_defaults import DISCOUNT, lacks_recipe
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.run import Run
from episodic_trainer.sweeps.grid import Grid, Point

SEED, N_EPOCHS, MINUTES, GOAL = 'Experiment.seed', 'Run.n_epochs', 'Run.minutes', 'Run.goal'


def point_of(entry: Entry | Setting) -> Point:
    return {key: parse_value(text) for key, text in entry.bindings.items()}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A sweep's configs, with every name spelt as gin spells it.

    Attributes:
        base: What all settings start from. It has no seed.
        first_seed: The seed that it had.
        path: The folders in which it looks for modules.
        modules: The user's own modules and packages that it imported from there.
    """

    base: Config
    grid: Grid
    first_seed: Any = 0
    path: list[str] = dataclasses.field(default_factory=list)
    modules: list[str] = dataclasses.field(default_factory=list)

    def config(self, point: Point) -> Config:
        return _without_unused_macros(self.base | point)

    def entry(self, point: Point) -> Entry:
        """The id is of the whole config, so a setting keeps it when its value moves from base to grid."""
        values = self.config(point).without(changeable_keys(in_sweep=True) - set(point)).values
        id = hashlib.sha256(canonical(values).encode()).hexdigest()[:12]
        return Entry(id, {key: repr(value) for key, value in point.items()})

    def n_epochs(self, point: Point) -> Any:
        config = self.config(point)
        default = inspect.signature(Run).parameters['n_epochs'].default
        return config.expand(config.values.get(N_EPOCHS, default))

    def minutes(self, point: Point) -> Any:
        config = self.config(point)
        return config.expand(config.values.get(MINUTES))

    @property
    def base_texts(self) -> dict[str, str]:
        return {key: canonical(value) for key, value in _without_unused_macros(self.base).values.items()}

    @property
    def length(self) -> dict[str, str]:
        texts = self.base_texts
        limits = {key: texts[key] for key in (MINUTES, GOAL) if texts.get(key, 'None') != 'None'}
        return {N_EPOCHS: texts[N_EPOCHS]} | limits if N_EPOCHS in texts else limits

    def conflict(self, folder: SweepFolder, entries: Iterable[Entry]) -> str:
        """Says why the folder's results cannot be ranked with this plan's; '' if they can."""
        if not folder.manifest.exists() and RunFolder(folder.path).config.exists():
            return 'a single run'
        if (saved := folder.saved()) is None:
            return ''
        free = {*changeable_keys(in_sweep=True), *self.grid.keys, *saved.varied}
        if GOAL in self.length and GOAL not in self.grid.keys:  # A goal may be dropped, but not set or moved.
            free.remove(GOAL)
        if MINUTES in self.length and MINUTES not in self.grid.keys:  # They may be dropped or raised.
            before, now = (parse_value(each.get(MINUTES, 'None')) for each in (saved.base, self.length))
            if not (isinstance(before, int | float) and isinstance(now, int | float) and before <= now):
                free.remove(MINUTES)
        if changed := changes(saved.base, self.base_texts, free):
            return f'a sweep of another base config: {changed}'
        for entry in entries:
            wanted = self.n_epochs(point_of(entry))
            for trial in folder.setting_config(entry).parent.glob('seed-*'):
                done = len(RunFolder(trial).read_metrics())
                if isinstance(wanted, int | float) and done > wanted:
                    return f'trials of {done} epochs, which cannot be ranked with trials of {wanted}'
        return ''


def _without_unused_macros(config: Config) -> Config:
    """Keeps the discount for a recipe that each trial has yet to choose."""
    awaited = {DISCOUNT: config.values[DISCOUNT]} if DISCOUNT in config and lacks_recipe(config) else {}
    return config.without_unused_macros() | awaited
