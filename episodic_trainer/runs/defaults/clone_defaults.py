"""Sound defaults for cloning the behaviour in a dataset.

They become part of the run's `config.gin`, where they can be read, and changed for the next run.
"""

from typing import Any

import numpy as np

from episodic_trainer.config.active import Arguments
from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pictures import is_picture
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.envs.spaces import leaf_spaces
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.networks.gin_names import PARAMETERS
from episodic_trainer.runs.defaults.action_parts import action_parts, like_action, statistics
from episodic_trainer.runs.defaults.described import Described
from episodic_trainer.runs.defaults.encodings import one_hot_range, with_encodings
from episodic_trainer.runs.defaults.survey import Survey
from episodic_trainer.trainers.row_maker import EpisodeFunctions, prepared
from episodic_trainer.trainers.supervised import SupervisedTrainer

MODEL_FN, TARGET, INPUT = 'KerasNetwork.model_fn', 'SupervisedTrainer.target', 'SupervisedTrainer.input'
OWN_MODELS = ('mlp', 'convnet', 'resnet')
_BACKBONE = 'Keypoints.backbone'
_OWN_LOSSES = ('KerasNetwork.loss', 'KerasNetwork.loss_fn')


def leaves_cloning_open(config: Config, experiment: Described) -> bool:
    """Says whether a config names no targets, or only says which heads a clone has, and nothing of how."""
    if TARGET not in config:
        return True
    targets = config.expand(config.values[TARGET])
    decided = (MODEL_FN, 'mlp.output_activation', 'infer_signature.output', *_OWN_LOSSES)
    is_cloning = isinstance(targets, dict) and targets.get('policy') == Reference('@target_action')
    is_plain = not (experiment.agent or experiment.signature or experiment.data_recipe or experiment.networks)
    return is_cloning and is_plain and not any(key in config for key in decided)


def with_cloning_defaults(config: Config, dataset: Dataset, survey: Survey) -> Config:
    """Returns `config` with whatever it leaves open for a 'policy' and a 'value' head."""
    config = _with_heads(with_model(config, dataset, survey), dataset, survey)

    # About 25 passes over a small dataset in each epoch, and one over a large one.
    is_mlp = config.referent(MODEL_FN) == 'mlp'
    batch_size, fewest, usual = (256, 100, 1000) if is_mlp else (32, 20, 300)
    one_pass = survey.returns.count // batch_size
    n_steps = max(fewest, min(25 * one_pass, usual), min(one_pass, 20 * usual))
    config = config.with_default('SupervisedTrainer.batch_size', batch_size)
    config = config.with_default('SupervisedTrainer.n_steps_per_epoch', n_steps)
    return with_optimizer(with_validation(config, survey, 0.1), use_ema=True)


def with_validation(config: Config, survey: Survey, fraction: float) -> Config:
    """Holds episodes out if there are enough, or if the files say which."""
    if survey.n_episodes < 20 and not survey.has_held_out:
        return config
    config = config.with_default('SupervisedTrainer.validation_fraction', fraction)
    if config.referent(MODEL_FN) == 'mlp':
        return config
    return config.with_default('SupervisedTrainer.max_validation_rows', 2048)


def with_latest_as_best(config: Config) -> Config:
    """Where no loss says how well a policy would do, only an evaluation can prefer an earlier epoch."""
    has_env = config.values.get('Experiment.env') is not None
    if has_env and config.expand(config.values.get('Experiment.evaluation_episodes')) != 0:
        return config
    return config.with_default('Run.best_metric', 'epoch')


def with_optimizer(config: Config, **options: Any) -> Config:
    """Chooses Adam, and gives these options to whichever of Keras's optimizers the config then has."""
    config = config.with_default('KerasNetwork.optimizer', Reference('@Adam()'))
    if (name := config.referent('KerasNetwork.optimizer')) not in PARAMETERS['optimizers']:
        return config
    return config.with_defaults({f'{name}.{option}': value for option, value in options.items()})


def with_model(config: Config, dataset: Dataset, survey: Survey) -> Config:
    """Chooses the model, and how it sees each input."""
    if survey.has_text:
        config = config.with_default(INPUT, Reference('@input_numeric_observation'))
    if INPUT not in config or (survey.has_text and config.referent(INPUT) == 'input_numeric_observation'):
        if survey.has_text and not survey.observation:
            raise UsageError(f'The observations in {dataset.path} hold no numbers. Bind {INPUT}.')
        if _BACKBONE in config:
            check_colours(config, next(iter(dataset)).transition_batch.observation)
        return with_model_for(config, survey.observation, leaf_spaces(dataset.observation_space))
    if MODEL_FN in config and config.referent(MODEL_FN) not in OWN_MODELS:
        return config  # The user's function and model know what they expect of each other.
    trainer, episode = Arguments(SupervisedTrainer), next(iter(dataset))
    episode = next(iter(prepared(episode, [trainer.prepare])), episode)
    rows = EpisodeFunctions('input', trainer.input).arrays(episode, {})
    check_colours(config, rows)
    return with_model_for(config, pytree.tree_map(TensorSignature.of_rows, rows), {})


def check_colours(config: Config, inputs: PyTree) -> None:
    """Refuses rows of pictures that are on another scale than a pretrained encoder takes."""
    for path, rows in pytree.named_leaves(inputs).items() if _BACKBONE in config else ():
        if is_picture(rows.shape[1:]) and rows.dtype != np.uint8 and not 0 <= rows.min() <= rows.max() <= 1:
            raise UsageError(
                f'The picture {path or "observation"!r} holds {rows.dtype} from {rows.min():g} to '
                f'{rows.max():g}, but {_BACKBONE} takes uint8, or numbers from 0 to 1. Convert it.'
            )


def with_model_for(config: Config, inputs: PyTree, spaces: dict[str, Any]) -> Config:
    """Does so for inputs of this signature, given the Gymnasium spaces of some of them by path."""
    structure = Structure(inputs)
    leaves = structure.flatten(inputs)
    pictures = [is_picture(leaf.shape) for leaf in leaves]
    is_raw = _BACKBONE in config  # Pretrained weights expect colours from 0 to 1.
    scaled = [
        not (is_one and (is_raw or x.dtype == np.uint8)) for x, is_one in zip(leaves, pictures, strict=True)
    ]
    config = with_encodings(
        config, structure, [one_hot_range(spaces.get(x)) for x in structure.paths], scaled
    )

    has_boards = any(len(leaf.shape) == 3 and min(leaf.shape[:2]) > 2 for leaf in leaves)
    config = config.with_default(MODEL_FN, Reference('@convnet' if any(pictures) or has_boards else '@mlp'))
    if (model := config.referent(MODEL_FN)) == 'mlp':
        return config.with_default('mlp.hidden_sizes', (256, 256))
    if model != 'convnet':
        return config
    if any(pictures) and not any(f'convnet.{name}' in config for name in ('pooling', 'downsample')):
        details = {'convnet.n_layers': 2, 'convnet.n_filters': 32, 'convnet.hidden_sizes': (256, 256)}
        config = config.with_default('convnet.picture_encoder', Reference('@Keypoints()'))
        if config.values['convnet.picture_encoder'] is not None:
            return config.with_defaults(details)
    return config.with_defaults({'convnet.n_layers': 2, 'convnet.hidden_sizes': (256,)})


def _with_heads(config: Config, dataset: Dataset, survey: Survey) -> Config:
    parts, model = action_parts(config, dataset, survey), config.referent(MODEL_FN)
    targets = {
        'policy': like_action(survey, [part.target for part in parts]),
        'value': Reference('@target_return'),
    }
    config = config.with_default(TARGET, targets)
    config = config.with_defaults({key: value for part in parts for key, value in part.details.items()})
    has_value = config.expand(config.values[TARGET]).get('value') == targets['value']
    if has_value:
        # The value's loss is in standard deviations, so this weight means the same on any scale of reward.
        config = config.with_default('KerasNetwork.loss_weights', {'value': 0.1})

    # A loss or an activation of the user's is written for one number for each element.
    is_plain = model not in OWN_MODELS or any(
        key in config for key in (*_OWN_LOSSES, f'{model}.output_activation')
    )
    activations: list[Any] = []
    for part in parts:
        head = f'{part.scope}/Standardized'
        if not (part.activation or is_plain or f'{head}.mean' in config or f'{head}.std' in config):
            head = f'{part.scope}/GaussianMixture'
            config = config.with_default(f'{head}.only_mode', True)
        if not part.activation:
            config = config.with_defaults(statistics(head, part.moments))
        activations.append(part.activation or Reference(f'@{head}()'))
    if model not in OWN_MODELS:
        return config
    heads = {'policy': like_action(survey, activations)}
    if has_value:
        heads['value'] = Reference('@value/Standardized()')
        config = config.with_defaults(statistics('value/Standardized', survey.returns))
        config = config.with_default(f'{model}.detached', ('value',))
    return config.with_defaults({f'{model}.output_activation': heads, f'{model}.output_zero_init': True})
