"""One pass over stored episodes, which finds what the defaults for cloning them depend on."""

import contextlib
import dataclasses
import hashlib
import math
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode, is_held_out
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.functions.inputs import input_numeric_observation
from episodic_trainer.functions.returns import target_return
from episodic_trainer.runs.folder.data_intake import every_file
from episodic_trainer.support.archive import Path, read_archive, write_archive

_KIND = 'survey'
_VERSION = 3
MAX_CLASSES = 1000
"""Whole-numbered actions of no stated space are quantities beyond this."""


@dataclasses.dataclass
class Survey:
    """Facts about a dataset. Each of those about actions is a dict by the path of the leaf.

    Attributes:
        observation: The first episode's signature; if it `has_text`, that of `input_numeric_observation`.
        has_text: Whether any leaf of the observation is not numbers.
        action: The first episode's signature.
        action_space_size: The first episode's.
        n_episodes: How many there are.
        returns: The moments of each step's return.
        actions: The moments of the actions.
        ranges: Their least and greatest values.
        is_whole: Whether they are all whole numbers.
        values: The distinct values of those that are, up to `MAX_CLASSES` of them.
        has_held_out: Whether the files put some episodes in a validation or a test split.
        action_words: The word of each action, if a table has words for them.
    """

    observation: PyTree
    has_text: bool
    action: PyTree
    action_space_size: int | None
    n_episodes: int = 0
    returns: RunningMoments = dataclasses.field(default_factory=RunningMoments)
    actions: dict[str, RunningMoments] = dataclasses.field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    is_whole: dict[str, bool] = dataclasses.field(default_factory=dict)
    values: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    has_held_out: bool = False
    action_words: list[str] = dataclasses.field(default_factory=list)

    def add(self, episode: Episode, discount: float) -> None:
        """Counts the next episode."""
        self.returns.update(_finite(target_return(episode, discount=discount), 'a reward', self.n_episodes))
        for path, rows in pytree.named_leaves(episode.transition_batch.action).items():
            moments = self.actions.setdefault(path, RunningMoments(rows.shape[1:]))
            if rows.shape[1:] != moments.mean.shape:
                raise UsageError(
                    f'Episode {self.n_episodes} has actions of shape {rows.shape[1:]}, but the first has '
                    f'{moments.mean.shape}. Train on data from one environment.'
                )
            moments.update(_finite(rows, 'an action', self.n_episodes))
            is_whole = rows.dtype.kind != 'f' or bool((rows == np.floor(rows)).all())
            self.is_whole[path] = is_whole and self.is_whole.get(path, True)
            if self.is_whole[path] and len(values := self.values.get(path, [])) < MAX_CLASSES:
                self.values[path] = list({*values, *map(int, np.unique(rows)[:MAX_CLASSES])})
            low, high = self.ranges.get(path, (math.inf, -math.inf))
            self.ranges[path] = min(low, rows.min()), max(high, rows.max())
        self.has_held_out |= bool(is_held_out(episode))
        self.n_episodes += 1


def survey_episodes(episodes: Iterable[Episode], discount: float, source: object) -> Survey:
    """Reads all of `episodes`, whose name in messages is `source`."""
    survey = None
    for episode in episodes:
        survey = survey or _begin(episode)
        survey.add(episode, discount)
    if survey is None:
        raise UsageError(f'{source} holds no whole episode to train on.')
    return survey


def _begin(first: Episode) -> Survey:
    steps, numeric = first.transition_batch, input_numeric_observation(first)
    has_text = len(numeric) < len(pytree.leaves(steps.observation))
    return Survey(
        pytree.tree_map(TensorSignature.of_rows, numeric if has_text else steps.observation),
        has_text,
        pytree.tree_map(lambda rows: TensorSignature.of_rows(_finite(rows, 'an action', 0)), steps.action),
        first.action_space_size,
    )


def _finite(rows: np.ndarray, what: str, index: int) -> np.ndarray:
    if rows.dtype.kind not in 'biuf' or not np.isfinite(rows).all():
        raise UsageError(f'Episode {index} has {what} that is not a finite number. Mend or remove it.')
    return rows


def survey_file(folder: Path, dataset: Dataset, settings: object) -> pathlib.Path:
    """Returns where to keep a survey. The name changes with the data's files and the `repr` of `settings`."""
    stamps = [(str(x.absolute()), (s := x.stat()).st_size, s.st_mtime_ns) for x in every_file(dataset)]
    digest = hashlib.sha256(ascii((_VERSION, stamps, settings)).encode()).hexdigest()
    return pathlib.Path(folder, f'.{_KIND}-{digest[:32]}')


def kept_survey(file: pathlib.Path, make_survey: Callable[[], Survey]) -> Survey:
    """Reads a survey, or makes one and keeps it. A file that cannot be read or written is no error."""
    with contextlib.suppress(UsageError):
        state = read_archive(file, _KIND)
        actions = {path: _moments(each) for path, each in state['actions'].items()}
        return Survey(**state | {'returns': _moments(state['returns']), 'actions': actions})
    survey = make_survey()
    states = {path: each.get_state() for path, each in survey.actions.items()}
    with contextlib.suppress(UsageError):
        write_archive(file, _KIND, vars(survey) | {'returns': survey.returns.get_state(), 'actions': states})
    return survey


def _moments(state: dict[str, Any]) -> RunningMoments:
    moments = RunningMoments()
    moments.set_state(state)
    return moments
