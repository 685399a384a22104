"""The two ways to learn an environment: from its own values, and from a search. Both are plain bindings."""

import dataclasses
from typing import Any

import numpy as np

from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.envs.spaces import space_bounds
from episodic_trainer.networks.models.picture_inputs import is_picture
from episodic_trainer.runs.defaults.env_inputs import Input
from episodic_trainer.runs.defaults.env_survey import EnvSurvey
from episodic_trainer.support.imports import gym

_DISCOUNT = Reference('%discount')
_BUFFER_BYTES = 1 << 30
_N_LEVELS, _DEGREE = 65, 10  # Of a continuous action.
_UNBOUNDED = 3.0  # How far such an action goes where its space sets no bound.
_UNSEEN_SCALE = 1e-12  # Any first reward outgrows it.


@dataclasses.dataclass(frozen=True)
class Task:
    """What a recipe goes by."""

    survey: EnvSurvey
    inputs: list[Input]
    discount: float

    @property
    def has_pictures(self) -> bool:
        return any(is_picture(each.leaf) for each in self.inputs)

    @property
    def largest_value(self) -> float:
        return self.survey.largest_value(self.discount)

    def capacity(self, most: int, n_copies: int) -> int:
        """Returns how many rows to keep, if each holds so many observations."""
        size = sum(each.leaf.dtype.itemsize * int(np.prod(each.leaf.shape)) for each in self.inputs)
        return int(_rounded(min(most, _BUFFER_BYTES / (n_copies * size))))

    def n_episodes(self, n_steps: int, fewest: int, most: int) -> int:
        """Returns how many episodes take up to about so many steps, once they are played well."""
        length = self.survey.horizon or 3 * self.survey.lengths.max()
        return int(np.clip(n_steps // length, fewest, most))


def with_q_learning(config: Config, task: Task) -> tuple[Config, dict[str, str]]:
    """Returns `config` with what it leaves open for Q-learning, and the reasons by topic."""
    survey = task.survey
    actions, words = _actions(survey.action_space)
    std = _rounded(task.largest_value / 30) or _UNSEEN_SCALE
    heads = ('qualities', 'novelty')
    config = config.with_default(
        'infer_signature.output',
        {head: Reference(f'@{head}/ActionValues()') for head in heads},
        actions | {'qualities/ActionValues.std': std, 'novelty/ActionValues.std': 0.1},
    )
    config = config.with_default(
        'SupervisedTrainer.extras',
        Reference('@q_learning_extras'),
        {'q_learning_extras.n': 3, 'q_learning_extras.discount': _DISCOUNT},
    )
    if task.has_pictures:
        config = _with_model(config, 'convnet', n_layers=1, n_filters=32, hidden_sizes=(128,))
    config = _with_model(config, 'mlp', hidden_sizes=(128, 128))
    rate = {
        'initial_learning_rate': 0.0005 if task.has_pictures else 0.002,
        'decay_steps': 10000,
        'decay_rate': 1.0,
    }
    config = _with_adam(config, 'InverseTimeDecay', rate)
    n_steps = 500 if survey.is_slow or task.has_pictures else 3000
    values = {
        'Experiment.agent': Reference('@ExploringAgent()'),
        'Run.collect_steps': n_steps,
        'Experiment.group_steps': n_steps,
        'Experiment.group_size': 1000,
        'Experiment.n_envs': task.n_episodes(3 * n_steps, 1, 8),
        'SupervisedTrainer.target': dict.fromkeys(heads, Reference('@target_return_and_action')),
        'SupervisedTrainer.batch_transform': Reference('@QLearning()'),
        'SupervisedTrainer.batch_size': 32 if task.has_pictures else 128,
        'SupervisedTrainer.n_steps_per_epoch': 2000,
        'SupervisedTrainer.max_draws_per_row': 8 if task.has_pictures else 128 if survey.is_slow else 28,
        'SupervisedTrainer.replay_buffer_capacity': task.capacity(500_000, 3),
        'KerasNetwork.loss_weights': {'novelty': 0.1},
        'Experiment.evaluation_episodes': task.n_episodes(n_steps, 8, 200),
        'Run.evaluate_every': 4,
    }
    if survey.n_players > 1:
        values['Experiment.opponent'] = Reference('@RandomAgent()')
    seen = f'in units of {std:g}' if task.largest_value else 'in units that the first reward will set'
    return _with_all(config, values), {
        'Actions': f'{words}.',
        'Values': f'{seen}, which grow with the returns.',
        'Recipe': 'Q-learning that seeks out rare states',
    }


def _actions(space: Any) -> tuple[dict[str, Any], str]:
    """Returns the bindings of an `ActionValues` head for a space, and words for them."""
    low, high = (np.broadcast_to(each, space.shape).astype(float) for each in space_bounds(space) or ())
    if isinstance(space, gym.spaces.Box):
        has_low, has_high = np.abs(low) < 1e15, np.abs(high) < 1e15
        low = np.where(has_low, low, np.where(has_high, high - _UNBOUNDED, -_UNBOUNDED))
        high = np.where(has_high, high, np.where(has_low, low + _UNBOUNDED, _UNBOUNDED))
        sizes = np.minimum(
            _N_LEVELS, high - low + 1 if space.dtype.kind != 'f' else np.full(space.shape, np.inf)
        )
        options = {'low': low.tolist(), 'high': high.tolist(), 'degree': _DEGREE}
        words = f'{low.size} from {low.min():g} to {high.max():g}, at up to {sizes.max():.0f} levels'
        if not (has_low & has_high).all():
            words += (
                '. The space has no bounds, so set ActionValues.low and ActionValues.high if those are wrong'
            )
    else:
        sizes, options = high - low + 1, {'low': low.astype(int).tolist()} if low.any() else {}
        words = (
            f'one of {sizes:.0f}'
            if not space.shape
            else f'{sizes.size} choices, of up to {sizes.max():.0f} each'
        )
    options['sizes'] = sizes.astype(int).tolist()
    return {f'ActionValues.{name}': value for name, value in options.items()}, words


def with_search(config: Config, task: Task) -> tuple[Config, dict[str, str]]:
    """Returns `config` with what it leaves open for learning from a search, and the reasons by topic."""
    survey, is_game = task.survey, task.survey.n_players > 1
    win = _winning_reward(survey)
    search = {'n_simulations': 16, 'discount': _DISCOUNT} | ({'winning_reward': win} if win else {})
    if survey.experiment.agent is None:
        config = config.with_default(
            'Experiment.agent', Reference('@GumbelAgent()'), _of('GumbelAgent', search)
        )
    else:
        config = config.with_default(f'{config.referent("Experiment.agent")}.discount', _DISCOUNT)
    if any(each.is_board for each in task.inputs) or task.has_pictures:
        config = _with_model(config, 'convnet', n_layers=3, n_filters=24, hidden_sizes=(128,))
    config = _with_model(config, 'mlp', hidden_sizes=(256, 256))
    std = _rounded(task.largest_value) or 1.0
    if (model := config.referent('KerasNetwork.model_fn')) in ('mlp', 'convnet', 'resnet'):
        value, details = (
            ('tanh', {}) if win == 1 else (Reference('@Standardized()'), {'Standardized.std': std})
        )
        config = config.with_default(
            f'{model}.output_activation', {'value': value, 'policy': 'softmax'}, details
        )
    # Without the warm-up, the first steps can switch off nearly all of a dense layer's units for good.
    rate = {
        'initial_learning_rate': 0.0,
        'warmup_steps': 300,
        'warmup_target': 0.002,
        'decay_steps': 50000,
        'alpha': 0.1,
    }
    config = _with_adam(config, 'CosineDecay', rate)
    n_episodes = int(np.clip(3000 // survey.lengths.mean(), 16, 256))
    values = {
        'Experiment.episodes_per_epoch': n_episodes,
        'Experiment.group_size': n_episodes,
        'Experiment.n_envs': min(n_episodes, 128),
        'SupervisedTrainer.target': {
            'value': Reference('@target_lambda_return'),
            'policy': Reference('@target_action_histogram'),
        },
        'target_lambda_return.discount': _DISCOUNT,
        'target_lambda_return.lambda_': 0.7,
        'SupervisedTrainer.mask': {'policy': Reference('@mask_legal_actions')},
        'infer_signature.mask_mode': {'policy': 'legal'},
        'SupervisedTrainer.batch_size': 128,
        'SupervisedTrainer.n_steps_per_epoch': 400,
        'SupervisedTrainer.max_draws_per_row': 5,
        'SupervisedTrainer.replay_buffer_capacity': task.capacity(60_000, 1),
        'KerasNetwork.weight_decay': 0.05,
        'Experiment.evaluation_episodes': 32,
        'Run.evaluate_every': 5,
    }
    if is_game:  # Good players alone would never show it how to answer a strange move.
        values['Experiment.random_opening'] = int(np.median(survey.lengths) // 2)
        config = config.with_default(
            'Experiment.opponent', Reference('@PUCTAgent()'), {'PUCTAgent.discount': _DISCOUNT}
        )
    return _with_all(config, values), {
        'Actions': f'one of {survey.action_space.n}.',
        'Values': 'from a loss at -1 to a win at 1.' if win == 1 else f'in units of {std:g}.',
        'Recipe': 'self-play with a tree search' if is_game else 'learning from a tree search',
    }


def _winning_reward(survey: EnvSurvey) -> float | None:
    """Returns the reward of a win, in a game for two whose only rewards are that and its negative, at the end."""
    steps = [episode.transition_batch for episode in survey.episodes]
    if survey.n_players != 2 or any(x.reward[:-1].any() or PLAYER_REWARDS in x.agent_info for x in steps):
        return None
    sizes = {*np.abs(survey.rewards).tolist()} - {0}
    return sizes.pop() if len(sizes) == 1 else None


def _with_model(config: Config, name: str, **options: Any) -> Config:
    """Chooses a model, unless there is one. Its heads start at zero, where no action is preferred."""
    config = config.with_default('KerasNetwork.model_fn', Reference(f'@{name}'), _of(name, options))
    if (model := config.referent('KerasNetwork.model_fn')) in ('mlp', 'convnet', 'resnet'):
        return config.with_default(f'{model}.output_zero_init', True)
    return config


def _with_adam(config: Config, schedule: str, options: dict[str, Any]) -> Config:
    if 'KerasNetwork.optimizer' not in config:
        config = config.with_default(
            'Adam.learning_rate', Reference(f'@{schedule}()'), _of(schedule, options)
        )
    return config.with_default('KerasNetwork.optimizer', Reference('@Adam()'), {'Adam.use_ema': True})


def _with_all(config: Config, values: dict[str, Any]) -> Config:
    return Config(config.imports, values) | config.values


def _of(name: str, options: dict[str, Any]) -> dict[str, Any]:
    return {f'{name}.{option}': value for option, value in options.items()}


def _rounded(number: float) -> float:
    return float(f'{number:.2g}')
