"""Where a run keeps what is no metric: `vitals.json`, `search_trial.json` and `predictions.json`."""

import dataclasses
import math
import pathlib
from typing import Any

from episodic_trainer.support.json_records import JsonRecord

_VITALS = JsonRecord('vitals', version=1, if_damaged='are not used')
_TRIAL = JsonRecord('search_trial', version=1, if_damaged='is not shown')
_PREDICTIONS = JsonRecord('predictions', version=1, if_damaged='are not shown')


@dataclasses.dataclass
class Unreachable:
    """A head, of whose targets from `lowest` to `highest` a `share` lay beyond its bounds. `None` is none."""

    network: str
    head: str
    activation: str
    low: float | None
    high: float | None
    lowest: float
    highest: float
    share: float


@dataclasses.dataclass
class NotDistribution:
    """A policy head that is trained on distributions, with the extremes of its outputs' sums."""

    network: str
    activation: str
    lowest_sum: float
    highest_sum: float


@dataclasses.dataclass
class Discounts:
    """The discount of a search, and that of the function behind the targets of the head that it reads."""

    search: str
    of_search: float
    head: str
    function: str
    of_targets: float


@dataclasses.dataclass
class Observed:
    """What a run saw in its latest epoch. What is in order leaves the lists empty.

    Attributes:
        is_game: Whether its episodes have several players.
        has_search: Whether a search plays them.
        has_demonstrations: Whether it learns from demonstrations too.
        symmetry: The evidence, from any epoch, that a symmetry makes impossible observations.
        constant: The networks that gave the same outputs for all inputs.
    """

    is_game: bool = False
    has_search: bool = False
    has_demonstrations: bool = False
    symmetry: str = ''
    constant: list[str] = dataclasses.field(default_factory=list)
    discounts: list[Discounts] = dataclasses.field(default_factory=list)
    unreachable: list[Unreachable] = dataclasses.field(default_factory=list)
    not_distributions: list[NotDistribution] = dataclasses.field(default_factory=list)

    def write(self, run_dir: pathlib.Path) -> None:
        _VITALS.write(run_dir, dataclasses.asdict(self))

    @classmethod
    def read(cls, run_dir: pathlib.Path) -> 'Observed | None':
        return _VITALS.read(run_dir, lambda content: _parse(cls, content))


@dataclasses.dataclass
class SearchTrial:
    """How the network of an `epoch` did with its `search`, and alone.

    Attributes:
        with_search: Each episode's return. In a game, the search's score against the network alone: 1 for a
            win, 0.5 for a draw and 0 for a loss.
        alone: The returns on the same seeds. A game has none.
    """

    epoch: int
    search: str
    with_search: list[float]
    alone: list[float]

    def __post_init__(self) -> None:
        if len(self.with_search) < 2 or len(self.alone) not in (0, len(self.with_search)):
            raise ValueError('A trial needs two episodes or more, in pairs.')

    def write(self, run_dir: pathlib.Path) -> None:
        _TRIAL.write(run_dir, dataclasses.asdict(self))

    @classmethod
    def read(cls, run_dir: pathlib.Path) -> 'SearchTrial | None':
        return _TRIAL.read(run_dir, lambda content: _parse(cls, content))


@dataclasses.dataclass
class ShownActions:
    """One dimension of the actions, at each of an episode's first steps."""

    name: str
    is_discrete: bool
    predicted: list[float]
    demonstrated: list[float]

    def __post_init__(self) -> None:
        if not 0 < len(self.predicted) == len(self.demonstrated):
            raise ValueError('Actions come in pairs.')


@dataclasses.dataclass
class ShownEpisode:
    """The episode at an `index` of the data."""

    index: int
    n_steps: int
    actions: list[ShownActions]

    def __post_init__(self) -> None:
        if not self.actions:
            raise ValueError('An action has a dimension or more.')


@dataclasses.dataclass
class Predictions:
    """What the network of an `epoch` does on a few stored episodes.

    Attributes:
        group: 'held_out', 'trained', or 'taken' if they may be either.
        n_dimensions: Of an action. Only the first are kept.
        words: Those of a table's actions.
    """

    epoch: int
    group: str
    n_dimensions: int
    words: list[str]
    episodes: list[ShownEpisode]

    def write(self, run_dir: pathlib.Path) -> None:
        _PREDICTIONS.write(run_dir, dataclasses.asdict(self))

    @classmethod
    def read(cls, run_dir: pathlib.Path) -> 'Predictions | None':
        return _PREDICTIONS.read(run_dir, lambda content: _parse(cls, content))


def _parse(kind: Any, content: Any) -> Any:
    """Returns JSON's `content` as the annotated type `kind`, and raises if it is none."""
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        return kind(
            **{field.name: _parse(field.type, content[field.name]) for field in dataclasses.fields(kind)}
        )
    if getattr(kind, '__origin__', None) is list:
        return [_parse(kind.__args__[0], each) for each in content]
    content = float(content) if type(content) is int and isinstance(0.0, kind) else content
    if not isinstance(content, kind) or (isinstance(content, float) and not math.isfinite(content)):
        raise TypeError(f'{content!r} is not a {kind}.')
    return content
