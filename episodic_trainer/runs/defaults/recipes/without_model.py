"""The recipe that needs no copy of the environment: Q-learning, for discrete and continuous actions alike."""

from typing import Any

import numpy as np

from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.core.errors import UsageError, counted
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.envs.spaces import space_bounds
from episodic_trainer.runs.defaults.recipes.recipe import Recipe, Task, rounded
from episodic_trainer.support.imports import gym

_Q_LEARNING = """
Experiment.agent = @ExploringAgent()
infer_signature.output = {'qualities': @qualities/ActionValues(), 'novelty': @novelty/ActionValues()}
novelty/ActionValues.std = 0.1
KerasNetwork.loss_weights = {'novelty': 0.1}
SupervisedTrainer.target = {'qualities': @target_return_and_action, 'novelty': @target_return_and_action}
SupervisedTrainer.batch_transform = @QLearning()
SupervisedTrainer.extras = @q_learning_extras
q_learning_extras.discount = %discount

# The rate falls with the steps, and not towards a planned end, so the run may stop at any time.
KerasNetwork.optimizer = @Adam()
Adam.learning_rate = @InverseTimeDecay()
InverseTimeDecay.initial_learning_rate = 0.002
InverseTimeDecay.decay_steps = 10000
InverseTimeDecay.decay_rate = 1.0
Run.evaluate_every = 4
"""

_N_LEVELS, _DEGREE = 33, 10  # Of a continuous action.
_UNBOUNDED = 3.0  # How far such an action goes where its space sets no bound.
_UNSEEN_SCALE = 1e-12  # Any first reward outgrows it.


def q_learning(task: Task) -> Recipe:
    survey = task.survey
    if PLAYER_REWARDS in survey.episodes[0].transition_batch.agent_info:
        raise UsageError(
            "A game with 'player_rewards' can only be learned by search, which needs a Discrete action and "
            'an environment that can be copied. The command check tells what stands in the way of copies.'
        )
    if task.has_pictures or (task.board_size and survey.begins_anew):  # An MLP would learn each by heart.
        values = task.model('convnet', n_layers=3, n_filters=16, hidden_sizes=(64,), pooling=True)
        values |= task.training(32, 6, 500_000, n_copies=3)
    else:
        values = task.model('mlp', hidden_sizes=(128, 128))
        values |= task.training(128, 128 if survey.is_slow else 28, 500_000, n_copies=3)
    n_steps = 500 if survey.is_slow or task.has_pictures else 3000
    if not {'Experiment.episodes_per_epoch', 'Run.collect_episodes'} & task.given.values.keys():
        values |= {'Run.collect_steps': n_steps, 'Experiment.group_size': 1000}
        values['Experiment.group_steps'] = min(n_steps, task.setting('Run.collect_steps', n_steps))
    values['Experiment.n_envs'] = task.n_episodes(3 * n_steps, 1, 8)
    values['Experiment.evaluation_episodes'] = task.n_episodes(n_steps, 8, 200)
    if survey.n_players > 1:
        values['Experiment.opponent'] = Reference('@RandomAgent()')

    space = survey.action_space
    options, actions = _levels(space, task) if isinstance(space, gym.spaces.Box) else _choices(space)
    values |= {f'ActionValues.{name}': value for name, value in options.items()}
    scale, units = _scale(task)
    values |= scale
    reasons = {'Actions': f'{actions}.', 'Values': f'in units {units}.'}
    return Recipe('Q-learning that seeks out rare states', Config.parse(_Q_LEARNING) | values, reasons)


def _scale(task: Task) -> tuple[dict[str, Any], str]:
    """Returns the bindings that bring values to a size which the network can learn, and words for them."""
    key = 'qualities/ActionValues.std'
    if cost := rounded(task.survey.runaway_cost() or 0):
        values = {'end_runaways.worst_reward': -cost, 'end_runaways.penalty': 20 * cost, key: cost / 2}
        words = f'of {cost / 2:g}. Costs explode, so one above {cost:g} is a failure that ends the episode'
        return values | {'SupervisedTrainer.prepare': Reference('@end_runaways')}, words
    if std := rounded(task.largest_value / 30):
        return {key: std}, f'of {std:g}, which grow with the returns'
    return {key: _UNSEEN_SCALE}, 'that the first reward will set'


def _choices(space: Any) -> tuple[dict[str, Any], str]:
    """Returns the options of `ActionValues` for a discrete space, and words for them."""
    low, high = (np.broadcast_to(each, space.shape).astype(int) for each in space_bounds(space) or ())
    sizes = high - low + 1
    words = f'{sizes.size} choices, each of up to {sizes.max()}' if space.shape else f'one of {sizes}'
    return {'sizes': sizes.tolist()} | ({'low': low.tolist()} if low.any() else {}), words


def _levels(space: Any, task: Task) -> tuple[dict[str, Any], str]:
    """Returns the options of `ActionValues` for a Box, and words for them."""
    bounds = task.setting('ActionValues.low', space.low), task.setting('ActionValues.high', space.high)
    low, high = (np.broadcast_to(each, space.shape).astype(float) for each in bounds)
    has_low, has_high = np.abs(low) < 1e15, np.abs(high) < 1e15
    low = np.where(has_low, low, np.where(has_high, high - _UNBOUNDED, -_UNBOUNDED))
    high = np.where(has_high, high, np.where(has_low, low + _UNBOUNDED, _UNBOUNDED))
    n_values = np.full(space.shape, np.inf) if space.dtype.kind == 'f' else high - low + 1
    sizes = np.minimum(_N_LEVELS, n_values).astype(int)
    words = f'{counted(low.size, "number")} from {low.min():g} to {high.max():g}, in {sizes.max()} levels'
    if not (has_low & has_high).all():
        words += '. The space has no bounds: if these are wrong, set ActionValues.low and ActionValues.high'
    return {'sizes': sizes.tolist(), 'low': low.tolist(), 'high': high.tolist(), 'degree': _DEGREE}, words
