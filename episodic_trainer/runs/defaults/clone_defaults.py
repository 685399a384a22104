"""Sound defaults for cloning the behaviour in a dataset, as gin bindings.

They become part of the run's `config.gin`, where they can be read, and changed for the next run.
"""

import math
from typing import Any

import gin
import numpy as np

from episodic_trainer.config.files import bind_default, is_bound
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.envs.spaces import dtype_bounds, leaf_spaces
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.networks.models.architectures import is_picture
from episodic_trainer.runs.defaults.survey import Survey
from episodic_trainer.support.imports import gym

_MAX_CLASSES = 1000  # Whole-numbered actions of no stated space are quantities beyond this.


def bind_cloning_defaults(dataset: Dataset, survey: Survey) -> None:
    """Binds whatever the config leaves open for a 'policy' and a 'value' head."""
    model = _bind_inputs(dataset, survey)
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


def _bind_inputs(dataset: Dataset, survey: Survey) -> str:
    """Chooses the model and how it sees each input, and returns the model's name."""
    is_known = not is_bound('SupervisedTrainer.input')  # A function of the user's may give anything.
    if survey.has_text:
        bind_default('SupervisedTrainer.input', '@input_numeric_observation')
        is_known = _bound_name('SupervisedTrainer.input') == 'input_numeric_observation'
        if is_known and not survey.observation:
            raise UsageError(
                f'The observations in {dataset.path} hold no numbers. Bind SupervisedTrainer.input.'
            )
    structure = Structure(survey.observation)
    leaves = structure.flatten(survey.observation) if is_known else []
    if leaves:
        spaces = leaf_spaces(dataset.observation_space)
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
    return _bound_name('KerasNetwork.model_fn')


def _bound_name(key: str) -> str:
    """Returns the name of the function that `key` is bound to."""
    return getattr(gin.query_parameter(key), 'selector', '').rpartition('.')[2]


def _bind_heads(dataset: Dataset, survey: Survey, model: str) -> None:
    structure, spaces = Structure(survey.action), leaf_spaces(dataset.action_space)
    targets, activations, details = [], [], []
    for index, (path, leaf) in enumerate(pytree.named_leaves(survey.action).items()):
        scope = f'policy_{index}' if path else 'policy'
        space = spaces.get(path)
        is_binary = leaf.dtype == bool or (space is not None and isinstance(space, gym.spaces.MultiBinary))
        size = None if is_binary else _n_classes(survey, path, leaf, space)
        if not path and (leaf.shape in ((), (1,)) if size else leaf.dtype.kind == 'f'):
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


def _n_classes(survey: Survey, path: str, leaf: TensorSignature, space: Any) -> int | None:
    """Returns how many values a discrete action takes, as stated or else as seen; `None` for a quantity."""
    if space is not None and not _is_placeholder(space):
        return _n_values(space)
    if not path and survey.action_space_size:
        return survey.action_space_size
    low, high = survey.ranges[path]
    is_label = leaf.dtype.kind in 'iu' or (math.prod(leaf.shape) == 1 and survey.is_whole[path])
    return max(2, int(high) + 1) if is_label and low >= 0 and high < _MAX_CLASSES else None


def _is_placeholder(space: Any) -> bool:
    """Says whether a space is the Box of a whole dtype, which writers state when they know no better."""
    return isinstance(space, gym.spaces.Box) and bool(np.all(space.high == dtype_bounds(space.dtype)[1]))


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


def _n_values(space: Any) -> int | None:
    """Returns how many values from 0 cover a discrete space; `None` for any other."""
    if space is None or not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return None
    sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    return int(np.max(space.start + sizes)) if np.min(space.start) >= 0 else None
