"""What a dataset adds to a config: where to evaluate, how large a buffer, and what to learn."""

import re
import warnings

import gin

from episodic_trainer.config.files import bind_default, bound_value, is_bound
from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs.make import is_registered, make_env
from episodic_trainer.envs.spaces import space_signature
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.replay.buffer import MAX_CAPACITY
from episodic_trainer.runs.defaults.clone_defaults import bind_cloning_defaults
from episodic_trainer.runs.defaults.survey import KeptSurvey, Survey, survey_episodes
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.support.archive import Path
from episodic_trainer.support.imports import gym

_DISCOUNT = 0.99


def bind_data_defaults(survey_dir: Path | None = None) -> None:
    """Completes the config from the files that `Experiment.data` names, changing nothing that it sets.

    Args:
        survey_dir: Where to keep what a pass over the data finds, so that a resumed run need not repeat it.
    """
    experiment = Experiment()
    dataset = experiment.dataset
    if dataset is None:
        return
    if experiment.env is None and dataset.env_id is not None:
        _bind_environment(dataset)
    if dataset.reward_threshold is None and is_registered(dataset.env_id):
        threshold = gym.spec(dataset.env_id).reward_threshold
        if threshold is not None and not dataset.env_kwargs and not dataset.env_wrappers:
            bind_default('Experiment.solved_threshold', repr(float(threshold)))
    if experiment.agent is None and not is_bound('SupervisedTrainer.replay_buffer'):
        bind_default('SupervisedTrainer.replay_buffer_capacity', str(MAX_CAPACITY))
    if not is_bound('SupervisedTrainer.target'):
        bind_default('target_return.discount', str(_DISCOUNT))
        bind_cloning_defaults(dataset, _survey(experiment, dataset, survey_dir))


def _survey(experiment: Experiment, dataset: Dataset, folder: Path | None) -> Survey:
    discount = bound_value('target_return.discount')
    settings = discount, experiment.max_data_episodes, sorted(gin.get_bindings(open_dataset).items())
    kept = None if folder is None else KeptSurvey(folder, dataset, settings)
    if kept and (survey := kept.load()):
        return survey
    survey = survey_episodes(experiment.stored_episodes('Surveying'), discount, dataset.path)
    if kept:
        kept.save(survey)
    return survey


def _bind_environment(dataset: Dataset) -> None:
    """Evaluates in the dataset's environment only if it is registered here and is the same one."""
    kwargs = {key: value for key, value in dataset.env_kwargs.items() if key != 'render_mode'}
    if obstacle := _obstacle(dataset, kwargs):
        warnings.warn(
            f'The data comes from {dataset.env_id!r}, {obstacle}, so the run will not evaluate. To evaluate, '
            'bind Experiment.env.',
            stacklevel=1,
        )
        return
    bind_default('Experiment.env', repr(dataset.env_id))
    if kwargs:
        bind_default('make_env.kwargs', repr(kwargs))
    spec = gym.spec(dataset.env_id)
    if dataset.max_episode_steps not in (None, spec.max_episode_steps):
        bind_default('make_env.max_episode_steps', repr(dataset.max_episode_steps))
    if dataset.reward_threshold not in (None, spec.reward_threshold):
        bind_default('Experiment.solved_threshold', repr(dataset.reward_threshold))


def _obstacle(dataset: Dataset, kwargs: dict[str, object]) -> str:
    if not is_registered(dataset.env_id):
        return 'which is not registered here'
    if dataset.env_wrappers:
        return f'through the wrappers {", ".join(dataset.env_wrappers)}'
    if re.search(r"entry_point|\b(inf|nan)\b|'[\w.]+:\w+'", repr(kwargs)):
        return 'made with arguments that a config cannot take from a data file'
    try:
        with make_env(str(dataset.env_id), kwargs=kwargs) as env:
            space_signature(env.observation_space)  # It refuses what no network here can take.
            pairs = [
                (dataset.observation_space, env.observation_space),
                (dataset.action_space, env.action_space),
            ]
    except (UsageError, TypeError, ValueError, OSError) as error:
        return f'which cannot be made here ({str(error).splitlines()[0]})'
    if any(
        stated is not None and (type(stated), stated.shape) != (type(own), own.shape) for stated, own in pairs
    ):
        return "but has other spaces than that environment's"
    if isinstance(pairs[1][1], gym.spaces.Dict | gym.spaces.Tuple):
        return 'whose nested actions PolicyAgent cannot play'
    return ''
