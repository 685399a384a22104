"""The facts that findings are drawn from. Reading them opens no checkpoint and runs no code."""

import dataclasses
import tokenize
from typing import Any, TypeGuard

import numpy as np

from episodic_trainer.config.bindings import Config
from episodic_trainer.runs.directions import Directions
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.vitals.record import Observed, SearchTrial
from episodic_trainer.support.text import read_text

LARGEST = 1e150  # Beyond it, squares, sums and the ranges of axes could overflow.


@dataclasses.dataclass
class Facts:
    """All that is known of a run.

    Attributes:
        lines: The metrics of each epoch, in order.
        config: The text of its config.
        directions: Which way its metrics are better.
        observed: `None` for a run from before that was recorded.
        trial: The latest comparison of its network with its search, if there is one.
    """

    lines: list[dict[str, Any]]
    config: str = ''
    directions: Directions = dataclasses.field(default_factory=Directions)
    observed: Observed | None = None
    trial: SearchTrial | None = None

    def __post_init__(self) -> None:
        self.lines = [line for _, line in sorted({line['epoch']: line for line in self.lines}.items())]
        self.bindings = _bindings(self.config)
        self.directions = self.directions.over(Directions.configured(self.bindings).known)
        self.names = list(dict.fromkeys(name for line in self.lines for name in line))

    @classmethod
    def read(cls, folder: RunFolder) -> 'Facts':
        config = read_text(folder.config) if folder.config.is_file() else ''
        records = Directions.read(folder.path), Observed.read(folder.path), SearchTrial.read(folder.path)
        return cls(folder.read_metrics(), config, *records)

    @property
    def is_game(self) -> bool:
        return 'rating/elo' in self.names or bool(self.observed and self.observed.is_game)

    def having(self, *names: str) -> list[dict[str, Any]]:
        """Returns the lines in which all these metrics are numbers."""
        return [line for line in self.lines if all(is_number(line.get(name)) for name in names)]

    def values(self, name: str) -> np.ndarray:
        """Returns a metric's values by rising epoch, without those that are missing or not finite."""
        return np.array([line[name] for line in self.having(name)], float)


def is_number(value: Any) -> TypeGuard[float]:
    """Says whether `value` is a number that can be reckoned with and drawn."""
    return isinstance(value, float | int) and abs(value) < LARGEST


def _bindings(text: str) -> dict[str, Any]:
    """Returns a config's values, with macros filled in; none if it is damaged."""
    try:
        config = Config.parse(text)
        return Config(values={key: config.expand(each) for key, each in config.values.items()}).plain_values()
    except (SyntaxError, ValueError, TypeError, tokenize.TokenError):
        return {}
