"""Sound defaults for cloning the behaviour in a dataset.

They become part of the run's `config.gin`, where they can be read, and changed for the next run.
"""

import math
import warnings
from typing import Any

import numpy as np

from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.core.pictures import is_picture
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.envs.spaces import dtype_bounds, leaf_spaces
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.runs.defaults.encodings import literal, one_hot_range, with_encodings
from episodic_trainer.runs.defaults.survey import MAX_CLASSES, Survey
from episodic_trainer.support.imports import gym

_MAX_LIKELY_CLASSES = 50
_MAX_SIGNED_CLASSES = 11  # Those that go below 0, such as -1, 0 and 1, are quantities beyond this.


def with_cloning_defaults(config: Config, dataset: Dataset, survey: Survey) -> Config:
    """Returns `config` with whatever it leaves open for a 'policy' and a 'value' head."""
    config = _with_model(config, dataset, survey)
    config = _with_heads(config, dataset, survey)

    # About 25 passes over a small dataset in each epoch, and one over a large one.
    is_mlp = config.referent('KerasNetwork.model_fn') == 'mlp'
    batch_size, fewest, usual = (256, 100, 1000) if is_mlp else (32, 20, 200)
    one_pass = survey.returns.count // batch_size
    n_steps = max(fewest, min(25 * one_pass, usual), min(one_pass, 20 * usual))
    config = config.with_default('SupervisedTrainer.batch_size', batch_size)
    config = config.with_default('SupervisedTrainer.n_steps_per_epoch', n_steps)
    if survey.n_episodes >= 20:
        config = config.with_default('SupervisedTrainer.validation_fraction', 0.1)
    return config.with_default('KerasNetwork.optimizer', Reference('@Adam()'), {'Adam.use_ema': True})


def _with_model(config: Config, dataset: Dataset, survey: Survey) -> Config:
    """Chooses the model, and how it sees each input."""
    is_known = 'SupervisedTrainer.input' not in config  # A function of the user's may give anything.
    if survey.has_text:
        config = config.with_default('SupervisedTrainer.input', Reference('@input_numeric_observation'))
        is_known = config.referent('SupervisedTrainer.input') == 'input_numeric_observation'
        if is_known and not survey.observation:
            raise UsageError(
                f'The observations in {dataset.path} hold no numbers. Bind SupervisedTrainer.input.'
            )
    structure = Structure(survey.observation)
    leaves = structure.flatten(survey.observation) if is_known else []
    if leaves:
        spaces = leaf_spaces(dataset.observation_space)
        one_hot = [one_hot_range(spaces.get(path)) for path in structure.paths]
        scaled = [not (leaf.dtype == np.uint8 and is_picture(leaf.shape)) for leaf in leaves]
        config = with_encodings(config, structure, one_hot, scaled)
    if any(is_picture(leaf.shape) or (len(leaf.shape) == 3 and min(leaf.shape[:2]) > 2) for leaf in leaves):
        details = {'convnet.n_layers': 2, 'convnet.hidden_sizes': (256,)}
        return config.with_default('KerasNetwork.model_fn', Reference('@convnet'), details)
    return config.with_default('KerasNetwork.model_fn', Reference('@mlp'), {'mlp.hidden_sizes': (256, 256)})


def _with_heads(config: Config, dataset: Dataset, survey: Survey) -> Config:
    structure, spaces = Structure(survey.action), leaf_spaces(dataset.action_space)
    targets = []
    activations: list[str | Reference] = []
    details: dict[str, Any] = {}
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
        if not path and (leaf.shape in ((), (1,)) if size else leaf.dtype.kind == 'f'):
            targets.append(Reference('@target_action'))
            if size:
                details['target_action.n_actions'] = size
            if start:
                details['target_action.start'] = start
        else:
            targets.append(Reference(f'@{scope}/target_action_part'))
            details[f'{scope}/target_action_part.path'] = path
            details[f'{scope}/target_action_part.n_values'] = size
            if start:
                details[f'{scope}/target_action_part.start'] = start
        if size or is_binary:
            activations.append('softmax' if size else 'sigmoid')
        else:
            activations.append(Reference(f'@{scope}/Standardized()'))
            config = _with_statistics(config, scope, survey.actions[path])

    def heads(policy: list[Any], value: str) -> PyTree:
        return {'policy': literal(structure.unflatten(policy)), 'value': Reference(value)}

    config = config.with_default('SupervisedTrainer.target', heads(targets, '@target_return'), details)
    if (model := config.referent('KerasNetwork.model_fn')) in ('mlp', 'convnet', 'resnet'):
        config = _with_statistics(config, 'value', survey.returns)
        output_activation = heads(activations, '@value/Standardized()')
        config = config.with_default(f'{model}.output_activation', output_activation)
        config = config.with_default(f'{model}.output_zero_init', True)
    # The value's loss is in standard deviations, so this weight means the same on any scale of reward.
    return config.with_default('KerasNetwork.loss_weights', {'value': 0.1})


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


def _with_statistics(config: Config, scope: str, moments: RunningMoments) -> Config:
    """Gives the `Standardized` head of this scope the data's statistics."""
    std = np.sqrt(moments.variance)
    std = np.where(std > 1e-6 * np.abs(moments.mean) + 1e-12, std, 1.0)
    for name, array in (('mean', moments.mean), ('std', std)):
        rounded = np.vectorize(lambda x: float(f'{x:.7g}'))(array)
        config = config.with_default(f'{scope}/Standardized.{name}', rounded.tolist())
    return config


def _n_choices(space: Any) -> int | None:
    """Returns the most values that an element of a discrete space takes; `None` for any other space."""
    if isinstance(space, gym.spaces.MultiDiscrete):
        return int(space.nvec.max())
    return int(space.n) if isinstance(space, gym.spaces.Discrete) else None
