"""Which way each metric is better, and which metric tells how a run did. For runs, sweeps and reports."""

import math
import pathlib
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeAlias

from episodic_trainer.core.errors import UsageError, check_choice
from episodic_trainer.core.protocols import AGENT
from episodic_trainer.support.json_records import JsonRecord

Direction: TypeAlias = Literal['min', 'max']

BETWEEN_RUNS: dict[str, Direction] = {'epoch': 'min'}
"""Where whole runs are compared, as in a sweep, the one that needed fewer epochs is better."""

_RECORD = JsonRecord('directions', version=1, if_damaged='are not used')
_USUAL = ('eval/return_mean', 'valid/loss', f'valid/{AGENT}/loss', 'collect/return_mean', 'train/loss')
_OWN: dict[Direction, str] = {
    'min': 'time/.*',
    'max': 'rating/elo|epoch|replay/.*|collect/(episodes|steps)|eval/n_episodes'  # Counts rise to goals.
    '|(train|valid)/(.*/)?explained_variance',
}
_WORDS: dict[Direction, str] = {
    'min': r'.*(loss|error|entropy|divergence|mse|mae)(e?s)?|err|msle|mape|nll|kld?|hinge|huber|poisson'
    r'|(log)?cosh|perplexity|regrets?|costs?|penalty|distance|latency|failures?|collisions?',
    'max': r'.*(accuracy|precision|recall|similarity|correlation|likelihood)|acc|au(ro)?c|f1|fbeta|r2|iou'
    r'|sensitivity|specificity|returns?|rewards?|score|solved|success(es)?|wins?',
}
_QUALIFIERS = r'mean|median|avg|average|min|max|sum|total|rate|at|k|\d+'
_NEGATIONS = {'neg', 'negative', 'minus', 'inverse', 'no', 'non', 'not'}


class DeclaresDirections(Protocol):
    """A network that knows whether lower or higher is better for its metrics."""

    def metric_directions(self) -> Mapping[str, Direction]:
        """Returns 'min' or 'max' for metrics by the names that `train` gives them."""


class Directions:
    """Compares values of metrics.

    A metric's direction is the first of: 'min' if its name is given with a '-' before it, its entry in
    `known`, that of the library's own metrics, and a guess from its name.

    Attributes:
        known: What has been stated or declared, by a metric's name or the end of it: 'mae' holds for
            'valid/value/mae'. The longest match counts.
    """

    def __init__(self, known: Mapping[str, Any] | None = None) -> None:
        if not isinstance(known, Mapping | None) or not all(isinstance(name, str) for name in known or ()):
            raise UsageError(f"directions must be a dict such as {{'eval/gap': 'min'}}, not {known!r:.80}.")
        self.known: dict[str, Direction] = dict(known or {})
        for name, direction in self.known.items():
            check_choice(f"The direction of '{name}'", direction, ('min', 'max'))

    @classmethod
    def stated(cls, directions: Any, metrics: Iterable[str | None], goal: Collection[str]) -> 'Directions':
        """Returns what a run's arguments say: `directions`, and the '-' before any of the other names."""
        stated = cls(directions)
        # A goal that bounds a metric from both sides says nothing of which way is better.
        names = [*filter(None, metrics), *(name for name in goal if name[1:] not in goal)]
        for name in [name[1:] for name in names if name.startswith('-')]:
            if stated.known.setdefault(name, 'min') != 'min':
                raise UsageError(f"'-{name}' says that lower is better, but directions says 'max'. Drop one.")
        return stated

    @classmethod
    def configured(cls, values: Mapping[str, Any]) -> 'Directions':
        """Returns what a config's values state. What a run would refuse states nothing."""
        metrics = [str(values.get(key)) for key in ('Run.best_metric', 'EarlyStopping.metric')]
        try:
            return cls.stated(values.get('Run.directions'), metrics, list(values.get('Run.goal') or ()))
        except (UsageError, TypeError):
            return cls()

    @classmethod
    def read(cls, run_dir: pathlib.Path) -> 'Directions':
        """Returns what a run has recorded, which may be nothing."""
        return _RECORD.read(run_dir, cls) or cls()

    def write(self, run_dir: pathlib.Path) -> None:
        """Records what is known in a run's folder, unless there is nothing to say."""
        _RECORD.write(run_dir, self.known)

    def over(self, others: Mapping[str, Direction]) -> 'Directions':
        """Returns these directions, with `others` for the metrics that they do not cover."""
        added = {name: direction for name, direction in others.items() if not self._look_up(name)}
        return Directions(added | self.known)

    def of(self, metric: str) -> Direction:
        """Returns 'min' if lower is better, and 'max' if higher is."""
        return self._look_up(metric) or _match(_OWN, metric) or _guess(metric)[0]

    def is_sure(self, metric: str) -> bool:
        """Says whether the direction is known, or the name leaves no doubt of it."""
        return bool(self._look_up(metric) or _match(_OWN, metric)) or _guess(metric)[1]

    def warn_if_unsure(self, metric: str, other_fix: str = '') -> None:
        if not self.is_sure(metric):
            warnings.warn(
                f"'{metric}' has no known direction, so it is assumed that {in_words(self.of(metric))}. "
                f"State it with Run.directions = {{'{metric}': 'min'}}, or 'max'.{other_fix}",
                stacklevel=1,
            )

    def score(self, metric: str | None, metrics: Mapping[str, Any]) -> float | None:
        """Returns the metric's value, negated if lower is better; `None` if it is missing or not finite."""
        value = metrics.get(metric.removeprefix('-')) if metric else None
        if metric is None or value is None or not math.isfinite(value):
            return None
        return self._sign(metric) * value

    def meets(self, goal: Mapping[str, float], metrics: Mapping[str, Any]) -> bool:
        """Says whether every metric of `goal` is at least as good as its value there."""
        for name, wanted in goal.items():
            bound = Directions({name: 'max'}) if f'-{name}' in goal else self  # The lower end of a range.
            score = bound.score(name, metrics)
            if score is None or score < bound._sign(name) * wanted:
                return False
        return True

    def _sign(self, metric: str) -> int:
        return -1 if self.of(metric) == 'min' else 1

    def _look_up(self, metric: str) -> Direction | None:
        if metric.startswith('-'):
            return 'min'
        matches = [name for name in self.known if f'/{metric}'.endswith(f'/{name}')]
        return self.known[max(matches, key=len)] if matches else None


def in_words(direction: Direction) -> str:
    """Returns 'lower is better' or 'higher is better'."""
    return f'{"lower" if direction == "min" else "higher"} is better'


def _match(patterns: dict[Direction, str], text: str) -> Direction | None:
    return next((direction for direction, each in patterns.items() if re.fullmatch(each, text)), None)


def _guess(metric: str) -> tuple[Direction, bool]:
    """Returns the direction of the name's last telling word, and whether that word is what it measures.

    It is in 'reward_error' and 'error_rate', but not in 'error_reduction'.
    """
    words = re.findall('[a-z0-9]+', metric.lower())
    is_sure = bool(words) and (words[-1] != 'entropy' or 'cross' in words)  # A policy's is often kept high.
    for word in reversed(words):
        if direction := _match(_WORDS, word):
            if _NEGATIONS.intersection(words):
                return 'max' if direction == 'min' else 'min', False
            return direction, is_sure
        is_sure = is_sure and bool(re.fullmatch(_QUALIFIERS, word))
    return 'max', False


def usual_metric(names: Collection[str]) -> str | None:
    """Returns the metric that picks a run's best epoch if nobody has chosen one."""
    return next((name for name in _USUAL if name in names), None)


def headline_metric(names: Collection[str], chosen: Iterable[str]) -> str | None:
    """Returns the metric to report first: one that the user has chosen, an evaluation's, or the usual one."""
    evaluated = [name for name in ('eval/return_mean', *names) if name.startswith('eval/')]
    losses = [name for group in ('valid', 'train') for name in names if re.fullmatch(f'{group}/.*loss', name)]
    candidates = [*(name.removeprefix('-') for name in chosen), *evaluated, usual_metric(names), *losses]
    return next((name for name in candidates if name in names), None)
