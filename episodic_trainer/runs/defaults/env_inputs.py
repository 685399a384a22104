"""How the network sees an environment's observations, by their spaces and what the survey saw of them."""

import dataclasses
import math
from typing import Any

import numpy as np

from episodic_trainer.config.bindings import Config
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pictures import grid_size, is_picture
from episodic_trainer.core.pytree import Structure
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.envs.spaces import discrete_range, leaf_spaces, space_bounds
from episodic_trainer.runs.defaults.encodings import OneHot, with_encodings
from episodic_trainer.runs.defaults.env_survey import EnvSurvey
from episodic_trainer.support.imports import gym

_MAX_ONE_HOT = 20_000  # Features of one leaf. A dense layer on more would take too long.
_FEW_VALUES, _MAX_CODES = 32, 1000  # For whole numbers in a Box: in each of many elements, and in just one.


@dataclasses.dataclass(frozen=True)
class Input:
    """One leaf of the observation, and the `words` for how it is seen."""

    path: str
    leaf: TensorSignature
    words: str
    one_hot: OneHot = (0, None)
    is_scaled: bool = False
    is_whole: bool = False

    @property
    def board_size(self) -> int:
        """Its cells, if it is a grid of whole numbers, and otherwise 0."""
        sides = grid_size(self.leaf.shape) or (0,)
        return math.prod(sides) if self.is_whole and min(sides) > 2 else 0

    def __str__(self) -> str:
        size = '×'.join(map(str, self.leaf.shape))
        return f'{self.path and f"{self.path!r}: "}{size or "a scalar"}, {self.words}'


def inputs_of(survey: EnvSurvey) -> list[Input]:
    spaces, structure = leaf_spaces(survey.observation_space), Structure(survey.observations)
    if not any(rows.dtype.kind in 'biuf' for rows in structure.flatten(survey.observations)):
        raise UsageError(
            f'The observations, {survey.observation_space!r:.80}, hold no numbers for a network to see. '
            'Encode them with a wrapper, such as gymnasium.wrappers.TransformObservation.'
        )
    leaves = zip(structure.paths, structure.flatten(survey.observations), strict=True)
    return [_input(path, rows, spaces.get(path)) for path, rows in leaves]


def with_inputs(config: Config, survey: EnvSurvey, inputs: list[Input]) -> Config:
    if 'SupervisedTrainer.input' in config:  # A function of the user's may give anything.
        return config
    choices = [each.one_hot for each in inputs], [each.is_scaled for each in inputs]
    return with_encodings(config, Structure(survey.observations), *choices)


def _input(path: str, rows: np.ndarray, space: Any) -> Input:
    leaf = TensorSignature.of_rows(rows)
    if leaf.dtype == np.uint8 and is_picture(leaf.shape):
        return Input(path, leaf, 'a picture')
    is_whole = rows.dtype.kind != 'f' or bool((rows == np.rint(rows)).all())
    if one_hot := _one_hot(rows, space):
        return Input(path, leaf, f'one-hot over {one_hot[1]}', one_hot, is_whole=True)
    if isinstance(space, gym.spaces.Discrete):
        words = 'normalised, which learns badly. It has too many values for one-hot: make it a MultiDiscrete'
        return Input(path, leaf, words, is_scaled=True, is_whole=True)
    extremes = (rows,) if len(leaf.shape) > 1 else (rows, *(space_bounds(space) or ()))
    if is_whole and rows.any() and all(-1 <= np.min(each) <= np.max(each) <= 1 for each in extremes):
        return Input(path, leaf, 'flags, as they are', is_whole=True)
    return Input(path, leaf, 'normalised', is_scaled=True, is_whole=is_whole)


def _one_hot(rows: np.ndarray, space: Any) -> tuple[int, int] | None:
    """Returns the first value and the number of values of an input that names things, or counts a few."""
    size = math.prod(rows.shape[1:])
    if rows.dtype.kind not in 'iu' or space is None or isinstance(space, gym.spaces.MultiBinary):
        return None
    if isinstance(space, gym.spaces.Box):
        start, end = int(space.low.min()), int(space.high.max()) + 1
        is_kept_to = start <= rows.min() and rows.max() < end
        if not is_kept_to or not 2 < end - start <= (_MAX_CODES if size == 1 else _FEW_VALUES):
            return None
        n_values = end - start
    else:
        start, n_values = discrete_range(space)
    return (start, n_values) if size * n_values <= _MAX_ONE_HOT else None
