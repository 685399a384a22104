"""The defaults of `train robot`: a history of observations in, and a sampled chunk of actions out."""

from typing import Any

import numpy as np

from episodic_trainer.config.active import Arguments
from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import check_count
from episodic_trainer.core.horizons import Horizons
from episodic_trainer.core.pictures import is_picture
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NOISE, TensorSignature
from episodic_trainer.envs.spaces import leaf_spaces
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.runs.defaults.action_parts import ActionPart, action_parts, like_action, statistics
from episodic_trainer.runs.defaults.clone_defaults import (
    INPUT,
    MODEL_FN,
    OWN_MODELS,
    TARGET,
    check_colours,
    with_latest_as_best,
    with_model_for,
    with_optimizer,
    with_validation,
)
from episodic_trainer.runs.defaults.survey import Survey

_OBSERVATION = 'observation'
_NORMALIZE = 'KerasNetwork.normalize_inputs'
_CHUNK = 16


@configurable
def robot_recipe(config: Config, dataset: Dataset, survey: Survey) -> Config:
    """An `Experiment.data_recipe` that clones action chunks by flow matching, from a history of observations.

    It returns the config with defaults for all that it leaves unset. Bind it, as in
    `Experiment.data_recipe = @robot_recipe`; the experiment supplies the arguments.

    Args:
        config: The bindings so far.
        dataset: The episodes of `Experiment.data`.
        survey: The shapes and statistics that one pass over those episodes found.
    """
    parts = action_parts(config, dataset, survey)
    observations = next(iter(dataset)).transition_batch.observation
    # Classes are predicted for each step apart, so a chunk of them alone could mix several ways.
    is_sampled = any(part.activation is None for part in parts)
    config = config.with_defaults(
        {
            'target_chunk.length': _CHUNK if is_sampled else 1,
            'Horizons.history': Horizons.history,
            'Horizons.n_played': Horizons.n_played if is_sampled else 1,
            'input_history.horizons': Reference('@Horizons()'),
            'infer_signature.horizons': Reference('@Horizons()'),
        }
    )
    config, horizons = _with_pictures(config, dataset, observations)
    check_colours(config, first := horizons.inputs(pytree.take(observations, slice(1))))
    seen = pytree.tree_map(TensorSignature.of_rows, first)
    has_pictures = any(is_picture(leaf.shape) for leaf in pytree.leaves(seen))

    inputs = {_OBSERVATION: Reference('@input_history')}
    config = config.with_default(INPUT, inputs | {NOISE: Reference('@input_noise')} if is_sampled else inputs)
    config = _with_model(config, dataset, observations, seen, is_sampled)
    config = _with_heads(config, survey, parts, n_draws=4 if has_pictures else 1)
    batch_size, most = (64, 500) if has_pictures else (256, 1000)
    n_steps = min(max(20 * survey.returns.count // batch_size, 200), most)
    config = config.with_default('SupervisedTrainer.batch_size', batch_size)
    config = config.with_defaults({'SupervisedTrainer.n_steps_per_epoch': n_steps, 'Run.n_epochs': 30})
    config = with_latest_as_best(with_validation(config, survey, 0.05))
    return with_optimizer(config, use_ema=True, ema_momentum=0.998, global_clipnorm=1.0)


def _with_pictures(config: Config, dataset: Dataset, observations: PyTree) -> tuple[Config, Horizons]:
    """Keeps pictures as bytes, and has a reader of videos shrink them just as the policy later will."""
    options: dict[str, Any] = {}
    if paths := [path for path, rows in pytree.named_leaves(observations).items() if _holds_bytes(rows)]:
        options['byte_pictures'] = paths
    if side := config.expand(config.values.get('open_dataset.picture_side')):
        options['picture_side'] = side
    horizons = Horizons(**Arguments(Horizons).unless_bound(**options))
    if all(each.startswith('LeRobot') for each in dataset.format.split(' and ')):
        config = config.with_default('open_dataset.picture_side', horizons.picture_side)
    return config.with_defaults({f'Horizons.{name}': value for name, value in options.items()}), horizons


def _holds_bytes(rows: np.ndarray) -> bool:
    """Says whether a leaf is a picture whose colours go from 0 to 255, in a wider dtype."""
    if rows.dtype == np.uint8 or rows.dtype.kind not in 'iuf' or not is_picture(rows.shape[1:]):
        return False
    return bool(rows.min() >= 0 and 1 < rows.max() <= 255 and (rows == np.floor(rows)).all())


def _with_model(
    config: Config, dataset: Dataset, observations: PyTree, seen: PyTree, is_sampled: bool
) -> Config:
    """Leaves the dense layers to the flow, if there is one, so that it sees the observations themselves."""
    spaces = {f'{_OBSERVATION}/{x}'.rstrip('/'): y for x, y in leaf_spaces(dataset.observation_space).items()}
    chosen = with_model_for(config, {_OBSERVATION: seen}, spaces)
    changes: dict[str, Any] = {}
    if is_sampled and (model := chosen.referent(MODEL_FN)) in ('mlp', 'convnet'):
        changes = {f'{model}.hidden_sizes': (), f'{model}.input_jitter': 0.02}
    if chosen.referent('convnet.picture_encoder'):
        changes |= {'Keypoints.n_keypoints': 32, 'Keypoints.shift': 0.05}
    # The numbers that stand for a text are on one scale already, and most of them are seldom above 0.
    texts = [x for x, rows in pytree.named_leaves(observations).items() if rows.dtype.kind not in 'biuf']
    if texts and _NORMALIZE not in config:
        scaled = chosen.values[_NORMALIZE][_OBSERVATION]
        unscaled = scaled | dict.fromkeys(texts, False) if isinstance(seen, dict) else False
        changes[_NORMALIZE] = {_OBSERVATION: unscaled}
    return chosen | changes | config.values


def _with_heads(config: Config, survey: Survey, parts: list[ActionPart], n_draws: int) -> Config:
    length = check_count('target_chunk.length', config.expand(config.values['target_chunk.length']))
    details: dict[str, Any] = {}
    for part in parts:
        details |= {f'{part.scope}/target_chunk.target': part.target, **part.details}
    if flows := [part for part in parts if part.activation is None]:
        for part in flows:
            details |= statistics(f'{part.scope}/FlowMatching', part.moments)
        heads = [None if part.activation else Reference(f'@{part.scope}/FlowMatching()') for part in parts]
        details |= {
            'infer_signature.output': {'policy': like_action(survey, heads)},
            'FlowMatching.n_draws': n_draws,
            'input_noise.size': 1 + length * max(part.moments.mean.size for part in flows),
            'Experiment.evaluation_agent': Reference('@sampling/PolicyAgent()'),
            'sampling/PolicyAgent.temperature': None,
        }
    if len(flows) < len(parts) and (model := config.referent(MODEL_FN)) in OWN_MODELS:
        details[f'{model}.output_activation'] = {'policy': like_action(survey, [x.activation for x in parts])}
    chunks = [Reference(f'@{part.scope}/target_chunk') for part in parts]
    return config.with_defaults(details | {TARGET: {'policy': like_action(survey, chunks)}})
