"""What a dataset adds to a config: where to evaluate, how large a buffer, and what to learn."""

import dataclasses
import re
import warnings

from episodic_trainer.config.active import Arguments, bind, is_bound, written_values
from episodic_trainer.config.bindings import Config, references
from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs.make import is_registered, make_env
from episodic_trainer.envs.spaces import space_signature
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.functions.returns import target_return
from episodic_trainer.replay.options import MAX_CAPACITY
from episodic_trainer.runs.defaults.clone_defaults import leaves_cloning_open, with_cloning_defaults
from episodic_trainer.runs.defaults.described import Described
from episodic_trainer.runs.defaults.further_heads import with_further_heads
from episodic_trainer.runs.defaults.source_defaults import following_source
from episodic_trainer.runs.defaults.survey import Survey, kept_survey, survey_episodes, survey_file
from episodic_trainer.support.archive import Path
from episodic_trainer.support.imports import gym

_DISCOUNT = 0.99


def bind_data_defaults(
    experiment: Described, output_dir: Path | None = None, survey_dir: Path | None = None
) -> None:
    """Completes the config from the files of `data` and from `init_from`, changing nothing that it sets.

    Args:
        experiment: The config's. It does not follow what is bound, so make another afterwards.
        output_dir: The run's folder, if that is known.
        survey_dir: Where to keep what a pass over the data finds, so that a resumed run need not repeat it.
    """
    is_open = leaves_cloning_open(Config(values=written_values()), experiment)
    with following_source(experiment, output_dir, is_open):
        _bind_from_files(experiment, survey_dir, is_open)


def _bind_from_files(experiment: Described, survey_dir: Path | None, is_open: bool) -> None:
    dataset = experiment.dataset
    if dataset is None:
        if experiment.data_recipe is not None and not is_bound('SupervisedTrainer.target'):
            raise UsageError(
                'This config learns from recorded episodes. Name their files with --data PATH '
                '(in Python, Experiment.data).'
            )
        return
    given = Config(values=written_values())
    config = given
    if experiment.env is None and dataset.env_id is not None:
        config = _with_environment(config, dataset)
    if (threshold := _registered_threshold(dataset)) is not None:
        config = config.with_default('Experiment.solved_threshold', threshold)
    if experiment.agent is None and 'SupervisedTrainer.replay_buffer' not in config:
        config = config.with_default('SupervisedTrainer.replay_buffer_capacity', MAX_CAPACITY)
    if is_open:
        discount = Arguments(target_return).from_config().get('discount', _DISCOUNT)
        survey = _survey(experiment, dataset, discount, survey_dir)
        config = config.with_default('target_return.discount', discount)
        if experiment.shifted_action_space is not None:
            dataset = dataclasses.replace(dataset, action_space=experiment.shifted_action_space)
        config = (experiment.data_recipe or with_cloning_defaults)(config, dataset, survey)
        if '@target_return' not in references(config.values):
            config = config.without(['target_return.discount'])
        words = survey.action_words
    else:
        if dataset.columns:
            next(iter(dataset))  # A table learns its words by reading.
        words = list(dataset.action_words)
    if words:  # This keeps their numbers when the files change, and shows what each output is.
        config = config.with_default('open_dataset.action_words', words)
    bind(config.without(given.values).values)
    if is_open and experiment.data_recipe is None:
        bind(with_further_heads(config, given, experiment.stored_episodes()).without(given.values).values)


def _survey(experiment: Described, dataset: Dataset, discount: float, folder: Path | None) -> Survey:
    def make_survey() -> Survey:
        survey = survey_episodes(experiment.stored_episodes('Surveying'), discount, dataset.path)
        return dataclasses.replace(survey, action_words=list(dataset.action_words))

    settings = discount, experiment.max_data_episodes, sorted(Arguments(open_dataset).from_config().items())
    return kept_survey(survey_file(folder, dataset, settings), make_survey) if folder else make_survey()


def _registered_threshold(dataset: Dataset) -> float | None:
    """Returns Gymnasium's reward threshold, if the data states none and is of the unchanged environment."""
    is_changed = dataset.env_kwargs or dataset.env_wrappers
    if dataset.reward_threshold is not None or is_changed or not is_registered(dataset.env_id):
        return None
    threshold = gym.spec(dataset.env_id).reward_threshold
    return None if threshold is None else float(threshold)


def _with_environment(config: Config, dataset: Dataset) -> Config:
    """Evaluates in the dataset's environment only if it is registered here and is the same one."""
    kwargs = {key: value for key, value in dataset.env_kwargs.items() if key != 'render_mode'}
    if obstacle := _obstacle(dataset, kwargs):
        warnings.warn(
            f'The data comes from {dataset.env_id!r}, {obstacle}, so the run will not evaluate. To evaluate, '
            'give --env or bind Experiment.env.',
            stacklevel=1,
        )
        return config
    config = config.with_default('Experiment.env', dataset.env_id)
    if kwargs:
        config = config.with_default('make_env.kwargs', kwargs)
    spec = gym.spec(dataset.env_id)
    if dataset.max_episode_steps not in (None, spec.max_episode_steps):
        config = config.with_default('make_env.max_episode_steps', dataset.max_episode_steps)
    if dataset.reward_threshold not in (None, spec.reward_threshold):
        config = config.with_default('Experiment.solved_threshold', dataset.reward_threshold)
    return config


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
    except (UsageError, TypeError, ValueError, OSError) as error:
        return f'which cannot be made here ({str(error).splitlines()[0]})'
    for name in ('observation_space', 'action_space'):
        stated, own = getattr(dataset, name), getattr(env, name)
        if stated is not None and (type(stated), stated.shape) != (type(own), own.shape):
            return "but has other spaces than that environment's"
    return ''
