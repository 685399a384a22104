"""What recipes go by, what they give, and how that goes beneath a user's config."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.config.adjustments import names_in, owner
from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.core.pictures import is_picture
from episodic_trainer.envs.legal_moves import LegalMoves
from episodic_trainer.runs.defaults.env_inputs import Input
from episodic_trainer.runs.defaults.env_survey import EnvSurvey

_BUFFER_BYTES = 1 << 30
_MODEL_FN = 'KerasNetwork.model_fn'


class Recipe(NamedTuple):
    """Bindings, with their `name` and the `reasons` for some of them by topic."""

    name: str
    config: Config
    reasons: dict[str, str]

    def beneath(self, given: Config) -> Config:
        """Returns `given` with these bindings, but for those that only served one that it replaces."""
        config = Config(given.imports, self.config.values) | given.values
        while True:
            dropped = _named(self.config) - _named(config)
            if not (idle := [key for key in config.values if owner(key) in dropped and key not in given]):
                return config
            config = config.without(idle)


def _named(config: Config) -> set[str]:
    return names_in(repr(config.plain_values()))


@dataclasses.dataclass(frozen=True)
class Task:
    """An environment as the survey found it, with what the user's config has `given`."""

    survey: EnvSurvey
    inputs: list[Input]
    discount: float
    given: Config

    @property
    def has_pictures(self) -> bool:
        return any(is_picture(each.leaf.shape) for each in self.inputs)

    @property
    def board_size(self) -> int:
        """The cells of the largest board in the observation, or 0."""
        return max(each.board_size for each in self.inputs)

    @property
    def largest_value(self) -> float:
        return self.survey.largest_value(self.discount)

    def setting(self, key: str, default: Any) -> Any:
        """Returns the value that is given for a key, or else `default`."""
        value = self.given.expand(self.given.values.get(key))
        return default if value is None else value

    def model(self, name: str, activation: Any = None, **options: Any) -> dict[str, Any]:
        """Returns the bindings of a model, unless one is given. Its heads begin with no preference."""
        values = {_MODEL_FN: Reference(f'@{name}')} | {f'{name}.{key}': x for key, x in options.items()}
        name = self.given.referent(_MODEL_FN) if _MODEL_FN in self.given else name
        if name not in ('mlp', 'convnet', 'resnet'):  # A model of the user's makes its own heads.
            return {}
        heads = {f'{name}.output_activation': activation} if activation else {}
        return values | heads | {f'{name}.output_zero_init': True}

    def training(self, batch_size: int, n_draws: int, most_rows: int, n_copies: int = 1) -> dict[str, Any]:
        """Returns the bindings by which each new row is drawn `n_draws` times, unless the steps are given.

        The buffer's size allows for `n_copies` of an observation and of the legal moves in each row.
        """
        size = sum(each.leaf.dtype.itemsize * math.prod(each.leaf.shape) for each in self.inputs)
        size += np.size(LegalMoves(self.survey.action_space).everything) * (
            1 if n_copies > 1 else 8
        )  # A policy is floats.
        values = {
            'batch_size': batch_size,
            'replay_buffer_capacity': int(rounded(min(most_rows, _BUFFER_BYTES / (n_copies * size)))),
        }
        if 'SupervisedTrainer.n_steps_per_epoch' not in self.given:
            values |= {'n_steps_per_epoch': 2000, 'max_draws_per_row': n_draws}
        return {f'SupervisedTrainer.{key}': value for key, value in values.items()}

    def n_episodes(self, n_steps: int, fewest: int, most: int) -> int:
        """Returns how many episodes take up to about so many steps, once they are played well."""
        length = self.survey.horizon or 3 * self.survey.lengths.max()
        return int(np.clip(n_steps // length, fewest, most))


def rounded(number: float) -> float:
    """Returns two significant digits, which read well in a config."""
    return float(f'{number:.2g}')
