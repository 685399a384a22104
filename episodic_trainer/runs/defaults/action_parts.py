"""What each leaf of a dataset's actions is: classes, switches or quantities."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np

from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.core import pytree
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.envs.spaces import dtype_bounds, leaf_spaces
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.runs.defaults.encodings import literal
from episodic_trainer.runs.defaults.survey import MAX_CLASSES, Survey
from episodic_trainer.support.imports import gym

_MAX_LIKELY_CLASSES = 50
_MAX_SIGNED_CLASSES = 11  # Those that go below 0, such as -1, 0 and 1, are quantities beyond this.


@dataclasses.dataclass(frozen=True)
class ActionPart:
    """One leaf of the action, which gets a head.

    Attributes:
        scope: The gin scope of its bindings.
        target: Its target function.
        details: That function's bindings.
        activation: 'softmax' or 'sigmoid'; `None` for quantities.
        moments: Of its values.
    """

    scope: str
    target: Reference
    details: dict[str, Any]
    activation: str | None
    moments: RunningMoments


def action_parts(config: Config, dataset: Dataset, survey: Survey) -> list[ActionPart]:
    """Returns the parts, in the order of the action's leaves."""
    spaces, parts = leaf_spaces(dataset.action_space), []
    for index, (path, leaf) in enumerate(pytree.named_leaves(survey.action).items()):
        scope = f'policy_{index}' if path else 'policy'
        space = spaces.get(path)
        is_binary = leaf.dtype == bool or (space is not None and isinstance(space, gym.spaces.MultiBinary))
        start = size = None  # An episode of a known space has its own start.
        if dataset.discrete_actions is False:
            is_binary = False
        elif not is_binary:
            size = _n_classes(survey, path, leaf, space)
            if not size and space is None and 'Experiment.env' not in config:
                start, size = _signed_classes(survey, path, leaf)
            if not size and dataset.discrete_actions:
                low, high = map(int, survey.ranges[path])
                start, size = min(low, 0), max(2, high - min(low, 0) + 1)
            is_stated = (space is not None and not _is_placeholder(space)) or survey.action_space_size
            if size and not is_stated and dataset.discrete_actions is None:
                _warn_if_unlike_classes(dataset, survey, path, size)
        options: dict[str, Any]
        if not path and (leaf.shape in ((), (1,)) if size else leaf.dtype.kind == 'f'):
            function, options = 'target_action', {'n_actions': size} if size else {}
        else:
            function, options = f'{scope}/target_action_part', {'path': path, 'n_values': size}
        options |= {'start': start} if start else {}
        details = {f'{function}.{name}': value for name, value in options.items()}
        activation = 'softmax' if size else 'sigmoid' if is_binary else None
        parts.append(ActionPart(scope, Reference(f'@{function}'), details, activation, survey.actions[path]))
    return parts


def like_action(survey: Survey, leaves: list[Any]) -> PyTree:
    """Nests one value for each part as the action is nested."""
    return literal(Structure(survey.action).unflatten(leaves))


def statistics(head: str, moments: RunningMoments) -> dict[str, Any]:
    """Returns the bindings of `mean` and `std` for a head such as 'value/Standardized'."""
    std = np.sqrt(moments.variance)
    varies = std > 1e-6 * np.abs(moments.mean) + 1e-12
    std = np.where(varies, std, np.min(std, where=varies, initial=1.0))  # A constant is then no less exact.
    rounded = np.vectorize(lambda x: float(f'{x:.7g}'))
    return {f'{head}.mean': rounded(moments.mean).tolist(), f'{head}.std': rounded(std).tolist()}


def _n_classes(survey: Survey, path: str, leaf: TensorSignature, space: Any) -> int | None:
    """Returns how many values a discrete action takes, as stated or else as seen; `None` for a quantity."""
    if space is not None and not _is_placeholder(space):
        return _n_choices(space)
    if not path and survey.action_space_size:
        return survey.action_space_size
    low, high = survey.ranges[path]
    is_label = leaf.dtype.kind in 'iu' or (math.prod(leaf.shape) == 1 and survey.is_whole[path])
    return max(2, int(high) + 1) if is_label and low >= 0 and high < MAX_CLASSES else None


def _warn_if_unlike_classes(dataset: Dataset, survey: Survey, path: str, size: int) -> None:
    """Warns about whole numbers that are taken for classes, but are spread as quantities are."""
    n_seen, (low, high) = len(survey.values[path]), survey.ranges[path]
    if size > _MAX_LIKELY_CLASSES or size > max(2 * n_seen, 5):
        warnings.warn(
            f'The actions{path and f" {path!r}"} in {dataset.path} are whole numbers from {low:g} to '
            f'{high:g}, so they are taken for {size} classes, of which {n_seen} occur. If they are '
            'quantities, set discrete_actions=False; if they are classes, discrete_actions=True.',
            stacklevel=1,
        )


def _signed_classes(survey: Survey, path: str, leaf: TensorSignature) -> tuple[int | None, int | None]:
    """Returns the first value and the number of values, if an action is one of a few integers around 0."""
    low, high = map(int, survey.ranges[path])
    is_label = leaf.dtype.kind == 'i' and low < 0 and high - low < _MAX_SIGNED_CLASSES
    return (low, max(2, high - low + 1)) if is_label else (None, None)


def _is_placeholder(space: Any) -> bool:
    """Says whether a space is the Box of a whole dtype, which writers state when they know no better."""
    return isinstance(space, gym.spaces.Box) and bool(np.all(space.high == dtype_bounds(space.dtype)[1]))


def _n_choices(space: Any) -> int | None:
    """Returns the most values that an element of a discrete space takes; `None` for any other space."""
    if isinstance(space, gym.spaces.MultiDiscrete):
        return int(space.nvec.max())
    return int(space.n) if isinstance(space, gym.spaces.Discrete) else None
