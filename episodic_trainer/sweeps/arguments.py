"""Reading `Sweep`'s arguments from gin files, and checking them."""

import itertools
import pathlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from episodic_trainer.config.bindings import Config
from episodic_trainer.config.files import find_config, written_bindings
from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range, suggestion
from episodic_trainer.rankings.scores import SCORES, Scoring
from episodic_trainer.runs.directions import BETWEEN_RUNS, Directions
from episodic_trainer.sweeps.grid import Grid

MAX_TRIALS = 10_000


def read_options(configs: list[str], bindings: list[str], names: Collection[str]) -> dict[str, Any]:
    """Returns what the configs bind of `Sweep`, whose parameters are `names`. References stay unresolved."""
    written = list(written_bindings(configs, bindings))
    config = Config((), {key: value for key, value, _ in written})
    options = {}
    for key, value, file in written:
        owner, _, name = key.removeprefix('episodic_trainer.').partition('.')
        if owner != 'Sweep':
            continue
        if name not in names:
            place = f'\n  In {file}' if file else ''
            raise UsageError(f"Sweep has no parameter '{name}'.{suggestion(name, names)}{place}")
        options[name] = expanded(value, config)
        if name == 'base':
            options[name] = [_find_base(str(each), file) for each in as_list(options[name])]
    return options


def _find_base(name: str, sweep_file: pathlib.Path | None) -> pathlib.Path:
    if sweep_file is None:
        return find_config(name)
    beside = sweep_file.parent / f'{name}.gin'
    return beside if beside.is_file() and beside != sweep_file else find_config(name, sweep_file.parent)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def expanded(value: Any, config: Config) -> Any:
    """Replaces the macros in an argument. Those in a grid's lists stay, as a setting may give them values."""
    value = config.expand(value)
    if isinstance(value, dict):
        return {key: config.expand(each) for key, each in value.items()}
    return [config.expand(each) for each in value] if isinstance(value, list) else value


def check_size(grid: Grid, n_drawn: int, seeds: int | list[int]) -> None:
    """`n_drawn` is the number of settings of a search, or 0 for the whole grid."""
    if not n_drawn and (ranges := [axis.keys[0] for axis in grid.axes if axis.range is not None]):
        raise UsageError(
            f"Sweep.grid gives a range for {ranges[0]}. List its values, or set Sweep.search to 'random' "
            "or 'tpe'."
        )
    n_trials = (n_drawn or grid.size) * (seeds if isinstance(seeds, int) else len(seeds))
    if n_trials > MAX_TRIALS:
        raise UsageError(
            f'The sweep has {n_trials:,} trials, and the limit is {MAX_TRIALS:,}. Use fewer values or seeds, '
            "or draw some of the settings with Sweep.search = 'random'."
        )


def check_seeds(seeds: Any) -> int | list[int]:
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        return check_count('Sweep.seeds', seeds)
    listed = [check_count('Each of Sweep.seeds', each, 0) for each in itertools.islice(seeds, MAX_TRIALS + 1)]
    if not listed or len(set(listed)) < len(listed):
        raise UsageError(
            f'Sweep.seeds must be a count, or a list of different seeds, but it is {seeds!r:.80}.'
        )
    return listed


def check_scoring(metric: Any, maximize: Any, score: Any, window: Any) -> Scoring:
    if not isinstance(metric, str):
        raise UsageError(f"Sweep.metric must be a name such as 'eval/return_mean', but it is {metric!r:.80}.")
    if maximize is None:
        maximize = Directions(BETWEEN_RUNS).of(metric) == 'max'
    elif check_flag('maximize', maximize) and metric.startswith('-'):
        raise UsageError(f"'{metric}' says that lower is better, but Sweep.maximize is True. Drop one.")
    if window is not None and score == 'last':
        raise UsageError("Sweep.window has no effect on the last value. Set Sweep.score = 'mean' or 'best'.")
    window = None if window is None else check_count('Sweep.window', window)
    return Scoring(metric.removeprefix('-'), maximize, check_choice('Sweep.score', score, SCORES), window)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f'Sweep.{name} must be True or False, but it is {value!r:.80}.')
    return value


def check_resources(resources: Any) -> dict[str, float]:
    if not isinstance(resources, Mapping | None):
        raise UsageError(f"Sweep.ray_resources must be a dict such as {{'CPU': 2}}, not {resources!r:.80}.")
    return {k: check_range(f'Sweep.ray_resources[{k!r}]', n, 0.001) for k, n in (resources or {}).items()}
