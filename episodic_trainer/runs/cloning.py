"""Sound defaults for cloning the behaviour in a dataset, as gin bindings.

They become part of the run's `config.gin`, where they can be read, and changed for the next run.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import gin
import numpy as np

from episodic_trainer.data import pytree
from episodic_trainer.data.episodes import Episode
from episodic_trainer.data.errors import UsageError
from episodic_trainer.data.imports import gym
from episodic_trainer.data.pytree import PyTree, Structure
from episodic_trainer.data.signatures import TensorSignature
from episodic_trainer.data.statistics import RunningMoments
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.functions.inputs import input_numeric_observation
from episodic_trainer.functions.returns import target_return
from episodic_trainer.networks.models import is_picture
from episodic_trainer.runs.configs import bind_default, bound_value, is_bound

_DISCOUNT = 0.99
_MAX_CLASSES = 1000  # Whole-numbered actions of no stated space are quantities beyond this.


@dataclasses.dataclass
class _Survey:
    """What one pass over the episodes finds."""

    first: Episode
    n_episodes: int = 0
    returns: RunningMoments = dataclasses.field(default_factory=RunningMoments)
    fractional: set[str] = dataclasses.field(default_factory=set)
    actions: dict[str, RunningMoments] = dataclasses.field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(lambda: (math.inf, -math.inf))
    )

    def add(self, episode: Episode, discount: float) -> None:
        self.n_episodes += 1
        self.returns.update(_finite(target_return(episode, discount=discount), 'reward', self.n_episodes))
        for path, rows in pytree.named_leaves(episode.transition_batch.action).items():
            moments = self.actions.setdefault(path, RunningMoments(rows.shape[1:]))
            if rows.shape[1:] != moments.mean.shape:
                raise UsageError(
                    f'Episode {self.n_episodes - 1} has actions of shape {rows.shape[1:]}, but the first has '
                    f'{moments.mean.shape}. Train on data from one environment.'
                )
            moments.update(_finite(rows, 'action', self.n_episodes))
            if rows.dtype.kind == 'f' and (rows != np.floor(rows)).any():
                self.fractional.add(path)
            low, high = self.ranges[path]
            self.ranges[path] = min(low, rows.min()), max(high, rows.max())


def _finite(rows: np.ndarray, what: str, count: int) -> np.ndarray:
    if rows.dtype.kind not in 'biuf' or not np.isfinite(rows).all():
        raise UsageError(f'Episode {count - 1} has a {what} that is not a finite number. Mend or remove it.')
    return rows


def bind_cloning_defaults(dataset: Dataset, episodes: Iterable[Episode]) -> None:
    """Surveys `episodes`, and binds whatever the config leaves open for a 'policy' and a 'value' head."""
    bind_default('target_return.discount', str(_DISCOUNT))
    survey, discount = None, bound_value('target_return.discount')
    for episode in episodes:
        survey = survey or _Survey(episode)
        survey.add(episode, discount)
    if survey is None:
        raise UsageError(f'{dataset.path} holds no whole episode to train on.')
    model = _bind_inputs(dataset, survey.first)
    _bind_heads(dataset, survey, model)

    # About 25 passes over a small dataset in each epoch, and one over a large one.
    batch_size, fewest, usual = (256, 100, 1000) if model == 'mlp' else (32, 20, 200)
    one_pass = survey.returns.count // batch_size
    bind_default('SupervisedTrainer.batch_size', str(batch_size))
    bind_default(
        'SupervisedTrainer.n_steps_per_epoch',
        str(max(fewest, min(25 * one_pass, usual), min(one_pass, 20 * usual))),
    )
    if survey.n_episodes >= 20:
        bind_default('SupervisedTrainer.validation_fraction', '0.1')
    bind_default('KerasNetwork.optimizer', '@Adam()', 'Adam.use_ema = True')


def _bind_inputs(dataset: Dataset, episode: Episode) -> str:
    """Chooses the model and how it sees each input, and returns the model's name."""
    observation, spaces = episode.transition_batch.observation, _leaf_spaces(dataset.observation_space)
    if len(numeric := input_numeric_observation(episode)) < len(pytree.leaves(observation)):
        if not numeric:
            raise UsageError(
                f'The observations in {dataset.path} hold no numbers. Bind SupervisedTrainer.input.'
            )
        bind_default('SupervisedTrainer.input', '@input_numeric_observation')
        observation = numeric
    elif is_bound('SupervisedTrainer.input'):
        observation = None
    structure = Structure(observation)
    leaves = (
        []
        if observation is None
        else [TensorSignature.of_rows(rows) for rows in structure.flatten(observation)]
    )
    if leaves:
        sizes = [_n_values(spaces.get(path)) for path in structure.paths]
        if any(sizes):
            bind_default('infer_signature.n_values', _literal(structure.unflatten(sizes)))
        scaled = [not (leaf.dtype == np.uint8 and is_picture(leaf)) for leaf in leaves]
        bind_default('KerasNetwork.normalize_inputs', _literal(structure.unflatten(scaled)))
    if any(is_picture(leaf) or (len(leaf.shape) == 3 and min(leaf.shape[:2]) > 2) for leaf in leaves):
        bind_default(
            'KerasNetwork.model_fn', '@convnet', 'convnet.n_layers = 2', 'convnet.hidden_sizes = (256,)'
        )
    bind_default('KerasNetwork.model_fn', '@mlp', 'mlp.hidden_sizes = (256, 256)')
    return getattr(gin.query_parameter('KerasNetwork.model_fn'), 'selector', '').rpartition('.')[2]


def _bind_heads(dataset: Dataset, survey: _Survey, model: str) -> None:
    action, spaces = survey.first.transition_batch.action, _leaf_spaces(dataset.action_space)
    structure = Structure(action)
    targets, activations, details = [], [], []
    for index, (path, rows) in enumerate(zip(structure.paths, structure.flatten(action), strict=True)):
        scope = f'policy_{index}' if path else 'policy'
        space = spaces.get(path)
        is_binary = rows.dtype == bool or (space is not None and isinstance(space, gym.spaces.MultiBinary))
        size = None if is_binary else _n_classes(survey, path, rows, space)
        if not path and (rows.shape[1:] in ((), (1,)) if size else rows.dtype.kind == 'f'):
            targets.append('@target_action')
            details += [f'target_action.n_actions = {size}'] if size else []
        else:
            targets.append(f'@{scope}/target_action_part')
            details += [
                f'{scope}/target_action_part.{key}' for key in (f'path = {path!r}', f'n_values = {size}')
            ]
        activations.append(
            "'softmax'" if size else "'sigmoid'" if is_binary else _standardized(scope, survey.actions[path])
        )

    def heads(policy: list[str], value: str) -> str:
        return _literal({'policy': structure.unflatten(map(_Verbatim, policy)), 'value': _Verbatim(value)})

    bind_default('SupervisedTrainer.target', heads(targets, '@target_return'), *details)
    if model in ('mlp', 'convnet', 'resnet'):
        bind_default(f'{model}.output_activation', heads(activations, _standardized('value', survey.returns)))
        bind_default(f'{model}.output_zero_init', 'True')
    # The value's loss is in standard deviations, so this weight means the same on any scale of reward.
    bind_default('KerasNetwork.loss_weights', "{'value': 0.1}")


def _n_classes(survey: _Survey, path: str, rows: np.ndarray, space: Any) -> int | None:
    """Returns how many values a discrete action takes, as stated or else as seen; `None` for a quantity."""
    if space is not None and not _is_placeholder(space):
        return _n_values(space)
    if not path and survey.first.action_space_size:
        return survey.first.action_space_size
    low, high = survey.ranges[path]
    is_label = rows.dtype.kind in 'iu' or (rows[0].size == 1 and path not in survey.fractional)
    return max(2, int(high) + 1) if is_label and low >= 0 and high < _MAX_CLASSES else None


def _is_placeholder(space: Any) -> bool:
    """Says whether a space is the Box of a whole dtype, which writers state when they know no better."""
    if not isinstance(space, gym.spaces.Box):
        return False
    top = np.iinfo(space.dtype).max if space.dtype.kind in 'iu' else np.inf
    return bool(np.all(space.high == top))


def _standardized(scope: str, moments: RunningMoments) -> str:
    """Binds a `Standardized` head to the data's statistics, and returns the reference to it."""
    std = np.sqrt(moments.variance)
    std = np.where(std > 1e-6 * np.abs(moments.mean) + 1e-12, std, 1.0)
    for name, array in (('mean', moments.mean), ('std', std)):
        rounded = np.vectorize(lambda x: float(f'{x:.7g}'))(array)
        bind_default(f'{scope}/Standardized.{name}', repr(rounded.tolist()))
    return f'@{scope}/Standardized()'


class _Verbatim(str):
    """A piece of gin, which `repr` leaves unquoted."""

    __repr__ = str.__str__


def _literal(tree: PyTree) -> str:
    """Writes a pytree as gin, which knows neither named tuples nor ordered dicts."""
    if isinstance(tree, dict):
        return repr({key: _Verbatim(_literal(child)) for key, child in tree.items()})
    return repr([_Verbatim(_literal(child)) for child in tree] if pytree.is_container(tree) else tree)


def _leaf_spaces(space: Any, path: str = '') -> dict[str, Any]:
    """Returns a Gymnasium space's innermost spaces by path."""
    if space is None or not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {path: space}
    parts = pytree.children(space.spaces).items()
    return {k: v for key, part in parts for k, v in _leaf_spaces(part, f'{path}/{key}'.lstrip('/')).items()}


def _n_values(space: Any) -> int | None:
    """Returns how many values from 0 cover a discrete space; `None` for any other."""
    if space is None or not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return None
    sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    return int(np.max(space.start + sizes)) if np.min(space.start) >= 0 else None
