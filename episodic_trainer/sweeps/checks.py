"""Finding a sweep's mistakes before its first trial starts."""

import contextlib
import dataclasses
import json
import math
import pathlib
import tempfile
import time
import warnings
from collections.abc import Collection, Generator, Iterable, Sequence
from typing import Any

from episodic_trainer.config.bindings import Config, is_macro, parse_value, references
from episodic_trainer.config.files import written_bindings
from episodic_trainer.core.errors import UsageError, suggestion
from episodic_trainer.rankings.results import label
from episodic_trainer.rankings.sweep_folder import write_text
from episodic_trainer.sweeps.grid import Grid, Point
from episodic_trainer.sweeps.plan import SEED, Plan
from episodic_trainer.sweeps.processes import Command, count_cores, failure_cause

_MAX_PLAYED = 100
_OVERRULE = 'If that is wrong, set Sweep.check_seconds = 0.'


def resolve(configs: Sequence[str], bindings: Sequence[str], grid: Grid) -> Plan:
    """Checks every name in the configs and in the grid, which takes no TensorFlow."""
    values = list(map(repr, grid.values))
    (answer,) = _ask('resolve', [configs, bindings, grid.keys, values], [], math.inf)
    if 'base' not in answer:
        raise UsageError(answer.get('refusal') or f'The config cannot be loaded. {answer["failure"]}')
    base = Config.parse(answer['base'])
    grid = grid.respelt(answer['keys'], [parse_value(each) for each in answer['values']])
    first_seed = base.expand(base.values.get(SEED, 0))
    plan = Plan(base.without([SEED]), grid, first_seed, answer['path'], answer['modules'])
    used = {each[1:] for point in grid.diagonal() for each in references(plan.config(point).values)}
    used |= {each[1:] for each in references(grid.values)}
    used |= {key for point in grid.diagonal() for key in plan.config(point).values}
    for key in grid.keys:
        if key == SEED or key.startswith('Sweep.'):
            raise UsageError(f'Sweep.grid cannot vary {key}. Seeds go in Sweep.seeds.')
        if is_macro(key) and key not in used:
            hint = suggestion(key, filter(is_macro, set(base.values) - {key}))
            raise UsageError(
                f"Sweep.grid varies '{key}', but the config uses no macro %{key}.{hint} A parameter is "
                f"written with its function or class: 'Name.{key}'."
            )
    return plan


def known_scopes(plan: Plan, configs: Sequence[str], bindings: Sequence[str]) -> set[str]:
    """Returns the scopes that any reference or network names, in an overridden binding too."""
    values = [*(value for _, value, _ in written_bindings(configs, bindings)), *plan.grid.values]
    scopes = {scope for each in references(values) if each[0] == '@' for scope in each[1:].split('/')[:-1]}
    for config in map(plan.config, plan.grid.diagonal()):
        names = config.expand(config.values.get('Experiment.networks'))
        scopes.update(map(str, names) if isinstance(names, list | tuple) else ())
    return scopes


@dataclasses.dataclass
class Rehearsal:
    """Builds the run of each point, and gives every value a very short epoch.

    Attributes:
        scopes: Those that the config is known to use. Code may open others, which only an epoch shows.
        proven: The keys of the grid that passed at an earlier start.
        directions: Those of the metrics, as the runs that were tried recorded them.
    """

    plan: Plan
    points: list[Point]
    metric: str
    scopes: Collection[str]
    proven: Collection[str] = ()
    seed: int = 0
    directions: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.points, self._n_played = _covering_first(self.points)
        self._configs = [self.plan.config(point) for point in self.points]
        self._varied = [key for key in self.plan.grid.keys if key not in self.proven]

    def run(self, seconds: float) -> None:
        """Takes at most `seconds`, and warns of what that left unchecked."""
        with contextlib.closing(_ask('rehearse', self.request(), self.plan.path, seconds)) as answers:
            self.review(answers)

    def request(self) -> tuple[list[str], int, list[str]]:
        """Returns the arguments of `rehearsal.rehearse`."""
        return [str(config | {SEED: self.seed}) for config in self._configs], self._n_played, self._varied

    def review(self, answers: Iterable[dict[str, Any]]) -> None:
        """Raises as soon as the answers show a mistake."""
        unread = {key for config in self._configs for key in config.values} - set(self.proven)
        n_done, all_ran = 0, True
        for point, answer in zip(self.points, answers, strict=False):
            name = label(self.plan.entry(point).bindings)
            if 'refusal' in answer:
                raise UsageError(f'The setting {name} cannot run: {answer["refusal"]}')
            if 'failure' in answer:
                all_ran = False
                warnings.warn(f'A short try of {name} failed: {answer["failure"]}', stacklevel=1)
            if 'metrics' in answer:
                _check_metric(self.metric, answer['metrics'], name)
            self.directions |= answer.get('directions', {})
            unread -= set(answer.get('read', ()))
            n_done += 1
            if n_done == self._n_played:
                _check_scopes(unread, self.scopes)
        _check_scopes(unread, self.scopes)
        is_whole = n_done == len(self.points)
        if all_ran and not is_whole:
            warnings.warn(
                f'Sweep.check_seconds was enough to try the values of {n_done} of {len(self.points)} '
                'settings. The names in all of them are checked.',
                stacklevel=1,
            )
        if all_ran and n_done >= self._n_played:
            _check_read(unread, self._varied, is_sure=is_whole, may_warn=not self.proven)


def _covering_first(points: list[Point]) -> tuple[list[Point], int]:
    """Moves to the front a few points among which every value occurs, and returns how many those are."""
    rest = {index: {(key, repr(value)) for key, value in each.items()} for index, each in enumerate(points)}
    missing, first = set().union(*rest.values()), list[int]()
    while not first or (missing and len(first) < _MAX_PLAYED):
        first.append(max(rest, key=lambda index: len(rest[index] & missing)))
        missing -= rest.pop(first[-1])
    return [points[index] for index in [*first, *rest]], len(first)


def _check_metric(metric: str, logged: list[str], name: str) -> None:
    # One short epoch has not met every bucket, nor followed a checkpoint.
    if metric not in logged and not metric.startswith(('replay/bucket/', 'time/save')):
        raise UsageError(
            f"Sweep.metric is '{metric}', which the setting {name} does not log."
            f'{suggestion(metric, logged)}\nIt logs: {", ".join(logged)}.\n{_OVERRULE}'
        )


def _check_scopes(unread: set[str], scopes: Collection[str]) -> None:
    for key in sorted(unread):
        for scope in () if is_macro(key) else key.split('/')[:-1]:
            if scope not in scopes:
                raise UsageError(
                    f"Nothing uses the scope '{scope}' of {key}.{suggestion(scope, scopes)} A scope is "
                    f'opened by a reference, as in @{scope}/PolicyAgent(), or by Experiment.networks. '
                    + _OVERRULE
                )


def _check_read(unread: set[str], varied: list[str], *, is_sure: bool, may_warn: bool) -> None:
    if is_sure and (idle := [key for key in varied if key in unread]):
        raise UsageError(
            f'Sweep.grid varies {", ".join(idle)}, which no setting reads, so every value would give the '
            f'same run. Is it of a model, agent or function that the config does not use? {_OVERRULE}'
        )
    if doubtful := sorted(key for key in unread if may_warn or key in varied):
        warnings.warn(f'No setting that was tried reads these bindings: {", ".join(doubtful)}.', stacklevel=1)


def _ask(task: str, arguments: Sequence[Any], path: list[str], seconds: float) -> Generator[Any, None, None]:
    """Yields the answers of `rehearsal` as they come, until the time is up. A crash is one more answer."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory(prefix='sweep-', ignore_cleanup_errors=True) as name:
        folder = pathlib.Path(name)
        write_text(folder / 'request.json', json.dumps(arguments))
        command = Command([f'{__package__}.rehearsal', task, name], folder / 'log', path, keeps_stderr=True)
        with (folder / 'answers.jsonl').open('w+') as answers:
            process, status, text = command.start(count_cores()), None, ''
            try:
                while status is None and time.monotonic() < deadline:
                    time.sleep(0.02)
                    status = process.poll()
                    *lines, text = (text + answers.read()).split('\n')
                    yield from map(json.loads, lines)
            finally:
                process.kill()
        if status:
            yield {'failure': failure_cause(command.log, status)}
