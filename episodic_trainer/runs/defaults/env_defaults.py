"""What an environment adds to a config: how it is seen, how far to look ahead, and how to learn it."""

import re

import numpy as np

from episodic_trainer.agents.simulators.latent_model import check_actions
from episodic_trainer.config.bindings import Config, references
from episodic_trainer.core.errors import UsageError, counted
from episodic_trainer.envs.names import ENV
from episodic_trainer.envs.spaces import subspaces
from episodic_trainer.networks.gin_names import PARAMETERS
from episodic_trainer.runs.defaults.env_inputs import inputs_of, with_inputs
from episodic_trainer.runs.defaults.env_survey import EnvSurvey
from episodic_trainer.runs.defaults.recipes.choice import choose_recipe
from episodic_trainer.runs.defaults.recipes.in_latents import latent_search, plans_in_latents
from episodic_trainer.runs.defaults.recipes.recipe import Task

DISCOUNT = 'discount'
"""The macro that every recipe's search and targets refer to."""

MEASURED = re.compile(
    r'(\w+/)?(ActionValues|Standardized)\.(mean|std)|end_runaways\.\w+|Run\.collect_steps'
    r'|Experiment\.(n_envs|evaluation_episodes|random_opening|episodes_per_epoch|group_\w+|max_steps)'
    r'|SupervisedTrainer\.max_draws_per_row'
)
"""The keys whose values may differ between two surveys, of an environment that is slow or not seeded."""

_OF_ONE_ENV = re.compile(
    r'(qualities/)?ActionValues\.\w+|end_runaways\.\w+|infer_signature\.(n_values|start)'
    r'|KerasNetwork\.normalize_inputs|Experiment\.max_steps'
)
_TIME_LIMIT = 1000


def lacks_recipe(config: Config) -> bool:
    """Says whether a config names an environment, but not what to learn from it.

    One with an agent says so, by the trainer's default target, unless that agent is of no use without more.
    """
    values = {key.rpartition('/')[2]: config.expand(value) for key, value in config.values.items()}
    if values.get(ENV) is None or values.get('Experiment.data') or 'SupervisedTrainer.target' in values:
        return False
    return values.get('Experiment.agent') is None or config.referent('Experiment.agent') == 'ExploringAgent'


def keys_of_one_env(config: Config) -> set[str]:
    """Returns the keys in a config of Q-learning that do not hold for another environment."""
    return {
        key for key in config.values if _OF_ONE_ENV.fullmatch(key) or config.referent(key) == 'end_runaways'
    }


def with_env_defaults(config: Config, survey: EnvSurvey) -> tuple[Config, dict[str, str]]:
    """Returns `config` with whatever it leaves open, and the reasons by topic."""
    if is_latent := plans_in_latents(config):
        check_actions(survey.action_space)
    if subspaces(survey.action_space) is not None:
        raise UsageError(
            f'The actions are nested, {survey.action_space!r:.120}, and no recipe acts in such a space. Wrap '
            'the environment to take one Discrete, MultiDiscrete, MultiBinary or Box action.'
        )
    inputs, reasons = inputs_of(survey), {'Survey': _summary(survey)}
    reasons['Observations'] = '; '.join(map(str, inputs)) + '.'
    config = with_inputs(config, survey, inputs)
    discount, why = _discount(config, survey)
    task = Task(survey, inputs, discount, config)
    recipe, because = (latent_search(task), 'as the config says') if is_latent else choose_recipe(task)
    config = recipe.beneath(config).with_default('Run.n_epochs', None)
    if survey.time_limit is None:
        limit, reasons['Time limit'] = _time_limit(survey)
        config = config.with_default('Experiment.max_steps', limit)
    if (optimizer := config.referent('KerasNetwork.optimizer')) in PARAMETERS['optimizers']:
        config = config.with_default(f'{optimizer}.use_ema', True)  # Every recipe plays the averaged weights.
    if f'%{DISCOUNT}' in references(config.values):
        config, reasons['Discount'] = config.with_default(DISCOUNT, discount), f'{discount:g}, {why}.'
    return config, reasons | recipe.reasons | {'Recipe': f'{recipe.name}, {because}.'}


def _summary(survey: EnvSurvey) -> str:
    low, high = survey.rewards.min(), survey.rewards.max()
    rewards = f'rewards from {low:.3g} to {high:.3g}' if low < high else f'every reward {low:.3g}'
    episodes, steps = (
        counted(len(survey.episodes), 'random episode'),
        counted(int(np.median(survey.lengths)), 'step'),
    )
    return f'{episodes} of {steps} (median), with {rewards}{", and masks of legal moves" * survey.has_masks}.'


def _time_limit(survey: EnvSurvey) -> tuple[int, str]:
    """Leaves room for episodes that are long by nature, but not for a random walk to find its way out."""
    longest = int(survey.lengths.max())
    is_natural = survey.n_players > 1 or longest < 2 * survey.lengths.min() or survey.horizon
    limit = max(_TIME_LIMIT, 2 * longest) if survey.always_ended and is_natural else _TIME_LIMIT
    caution = ' Random episodes last longer: if good ones do too, raise Experiment.max_steps.'
    return limit, f'{limit:,} steps, as the environment states none.{caution * (longest > limit)}'


def _discount(config: Config, survey: EnvSurvey) -> tuple[float, str]:
    given = [config.expand(value) for key, value in config.values.items() if key.endswith(DISCOUNT)]
    if numbers := [each for each in given if isinstance(each, int | float)]:
        return numbers[0], 'as given'
    if survey.n_players > 1 and survey.can_be_searched:
        return 1.0, 'as only the result of a game counts'
    if (horizon := survey.horizon) is None:
        return 0.99, 'as episodes have no set length'
    reach = np.clip(2 * horizon, 20, 100) if horizon < 500 else np.clip(horizon / 5, 200, 500)
    return round(float(1 - 1 / reach), 4), f'for episodes of up to {counted(horizon, "step")}'
