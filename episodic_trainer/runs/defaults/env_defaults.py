"""What an environment adds to a config: how it is seen, how far to look ahead, and how to learn it."""

import numpy as np

from episodic_trainer.config.active import bind, written_values
from episodic_trainer.config.bindings import Config, references
from episodic_trainer.core.errors import UsageError, counted
from episodic_trainer.envs.spaces import subspaces
from episodic_trainer.runs.defaults.env_inputs import inputs_of, with_inputs
from episodic_trainer.runs.defaults.env_survey import EnvSurvey, survey_env
from episodic_trainer.runs.defaults.recipes.choice import choose_recipe
from episodic_trainer.runs.defaults.recipes.recipe import Task
from episodic_trainer.runs.experiment import Experiment

_TIME_LIMIT = 1000


def bind_env_defaults() -> list[str]:
    """Completes a config that has an environment but no data and no targets, changing nothing that it sets.

    Returns:
        A few lines that say what was chosen, and why.
    """
    given, experiment = Config(values=written_values()), Experiment()
    has_targets = any(key.endswith('SupervisedTrainer.target') for key in given.values)
    if experiment.env is None or experiment.data is not None or has_targets:
        return []
    config, reasons = with_env_defaults(given, survey_env(experiment))
    bind(config.without(given.values).values)
    return [f'  {topic + ":":14}{words}' for topic, words in reasons.items()]


def with_env_defaults(config: Config, survey: EnvSurvey) -> tuple[Config, dict[str, str]]:
    """Returns `config` with whatever it leaves open, and the reasons by topic."""
    if subspaces(survey.action_space) is not None:
        raise UsageError(
            f'The actions are nested, {survey.action_space!r:.120}, and no recipe acts in such a space. Wrap '
            'the environment to take one Discrete, MultiDiscrete, MultiBinary or Box action.'
        )
    inputs, reasons = inputs_of(survey), {'Trial': _trial(survey)}
    reasons['Observations'] = '; '.join(map(str, inputs)) + '.'
    config = with_inputs(config, survey, inputs)
    if survey.time_limit is None:
        limit = _time_limit(survey)
        config = config.with_default('Experiment.max_steps', limit)
        reasons['Time limit'] = f'{limit:,} steps, as the environment states none.'
    discount, why = _discount(survey)
    if 'discount' in config:
        discount, why = config.expand(config.values['discount']), 'as given'
    recipe, because = choose_recipe(Task(survey, inputs, discount, config))
    config = recipe.beneath(config).with_default('Run.n_epochs', None)
    if '%discount' in references(config.values):
        config, reasons['Discount'] = config.with_default('discount', discount), f'{discount:g}, {why}.'
    return config, reasons | recipe.reasons | {'Recipe': f'{recipe.name}, {because}.'}


def _trial(survey: EnvSurvey) -> str:
    low, high = survey.rewards.min(), survey.rewards.max()
    rewards = f'rewards from {low:.3g} to {high:.3g}' if low < high else f'every reward {low:.3g}'
    size = f'{counted(len(survey.episodes), "random episode")} of {np.median(survey.lengths):,.0f} steps'
    return f'{size} (median), with {rewards}{", and masks of legal moves" * survey.has_masks}.'


def _time_limit(survey: EnvSurvey) -> int:
    """Leaves room for episodes that are long by nature, but not for a random walk to find its way out."""
    longest = int(survey.lengths.max())
    is_natural = survey.n_players > 1 or longest < 2 * survey.lengths.min() or survey.horizon
    return max(_TIME_LIMIT, 2 * longest) if survey.always_ended and is_natural else _TIME_LIMIT


def _discount(survey: EnvSurvey) -> tuple[float, str]:
    if survey.n_players > 1 and survey.can_be_searched:
        return 1.0, 'as only the result of a game counts'
    if (horizon := survey.horizon) is None:
        return 0.99, 'as episodes have no set length'
    reach = np.clip(2 * horizon, 20, 100) if horizon < 500 else np.clip(horizon / 5, 200, 500)
    return round(float(1 - 1 / reach), 4), f'for episodes of up to {counted(horizon, "step")}'
