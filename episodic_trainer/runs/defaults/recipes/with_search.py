"""The recipes in which a search plays, and the network learns to do without it."""

from typing import Any

import numpy as np

from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.functions.rewrites import drop_failures
from episodic_trainer.runs.defaults.env_survey import EnvSurvey
from episodic_trainer.runs.defaults.recipes.recipe import Recipe, Task, rounded

MAX_EXPANSIONS = 300
_EXPANSIONS_PER_EPOCH, _LEAST_STEPS = 50_000, 50

# Without the warm-up, the first steps can switch off nearly all of a dense layer's units for good.
_OPTIMIZER = """
KerasNetwork.optimizer = @Adam()
KerasNetwork.weight_decay = 0.05
Adam.learning_rate = @CosineDecay()
CosineDecay.initial_learning_rate = 0.0
CosineDecay.warmup_steps = 200
CosineDecay.warmup_target = 0.002
CosineDecay.decay_steps = 50000
CosineDecay.alpha = 0.1
"""

_TREE_SEARCH = """
Experiment.agent = @GumbelAgent()
GumbelAgent.n_simulations = 16
SupervisedTrainer.target = {'value': @target_lambda_return, 'policy': @target_action_histogram}
SupervisedTrainer.mask = {'policy': @mask_legal_actions}
infer_signature.mask_mode = {'policy': 'legal'}
target_lambda_return.discount = %discount
target_lambda_return.lambda_ = 0.7
Experiment.evaluation_episodes = 32
Run.evaluate_every = 4
"""

_SOLUTIONS = f"""
Experiment.agent = @BestFirstAgent()
BestFirstAgent.max_expansions = {MAX_EXPANSIONS}
BestFirstAgent.lazy = True
SupervisedTrainer.prepare = @drop_failures
SupervisedTrainer.target = {{'steps_to_go': @target_steps_to_go, 'policy': @target_action}}
Experiment.evaluation_episodes = 64
Run.evaluate_every = 2
"""


def tree_search(task: Task) -> Recipe:
    survey, is_game = task.survey, task.survey.n_players > 1
    win, std = _winning_reward(survey), rounded(task.largest_value) or 1.0
    heads = {'value': 'tanh' if win == 1 else Reference('@Standardized()'), 'policy': 'softmax'}
    values = _model(task, heads, is_game) | _batches(int(np.clip(3000 // survey.lengths.mean(), 16, 256)))
    values[f'{task.given.referent("Experiment.agent") or "GumbelAgent"}.discount'] = Reference('%discount')
    if win:
        values['GumbelAgent.winning_reward'] = win
    if win != 1:
        values['Standardized.std'] = std
    if is_game:
        values['Experiment.opponent'] = Reference('@rival/PUCTAgent()')
        values['rival/PUCTAgent.discount'] = Reference('%discount')
        values['Run.best_metric'] = 'rating/elo'  # It soon wins every game against that opponent.
        # Good players alone would never show it how to answer a strange move.
        values['Experiment.random_opening'] = int(np.median(survey.lengths) // 2)
    reasons = {'Values': 'from a loss at -1 to a win at 1.' if win == 1 else f'in units of {std:g}.'}
    name = 'self-play with a tree search' if is_game else 'learning from a tree search'
    return Recipe(name, Config.parse(_TREE_SEARCH + _OPTIMIZER) | values, reasons)


def solutions(task: Task, tried: list[Episode]) -> Recipe:
    """`tried` are episodes of this search without a network."""
    lengths = [len(kept) for episode in tried for kept in drop_failures(episode)]
    if not lengths:
        raise UsageError(
            "BestFirstAgent found no solution to learn from: an ending with info['solved'] or a positive "
            'reward. Mark the goal so, raise BestFirstAgent.max_expansions, or bind no agent.'
        )
    usual, limit = rounded(sum(lengths) / len(lengths)), max(_LEAST_STEPS, 3 * max(lengths))
    # A failure may search many times. An epoch stays short, but must be likely to find a few solutions.
    expansions = sum(episode.transition_batch.agent_info['expansions'].sum() for episode in tried)
    n_episodes = len(tried) * max(_EXPANSIONS_PER_EPOCH / max(expansions, 1), 8 / len(lengths))
    heads = {'steps_to_go': Reference('@Standardized()'), 'policy': 'softmax'}
    values = _model(task, heads, is_game=False) | _batches(int(np.clip(n_episodes, 16, 200)))
    values |= {'Standardized.mean': usual, 'Standardized.std': usual, 'Experiment.max_steps': limit}
    if task.survey.has_masks:
        values['SupervisedTrainer.mask'] = {'policy': Reference('@mask_legal_actions')}
        values['infer_signature.mask_mode'] = {'policy': 'legal'}
    reasons = {'Time limit': f'{limit} steps while it learns, as solutions took up to {max(lengths)}.'}
    config = Config.parse(_SOLUTIONS + _OPTIMIZER) | values
    return Recipe('learning the solutions of a best-first search', config, reasons)


def _model(task: Task, heads: dict[str, Any], is_game: bool) -> dict[str, Any]:
    if not (task.has_pictures or task.board_size):
        return task.model('mlp', heads, hidden_sizes=(256, 256)) | task.training(128, 12, 60_000)
    # Pooling loses the place of a move, which is what a policy with a move for each cell must say.
    pooling = not is_game and task.survey.action_space.n < task.board_size / 2
    model = task.model('convnet', heads, n_layers=3, n_filters=24, hidden_sizes=(128,), pooling=bool(pooling))
    return model | task.training(64, 5 if is_game else 12, 60_000)


def _batches(n_episodes: int) -> dict[str, Any]:
    """Has an epoch's episodes played side by side, so that their searches share calls of the network."""
    sizes = {'episodes_per_epoch': n_episodes, 'group_size': n_episodes, 'n_envs': min(n_episodes, 128)}
    return {f'Experiment.{name}': size for name, size in sizes.items()}


def _winning_reward(survey: EnvSurvey) -> float | None:
    """Returns the reward of a win, if that or its negative is the only one, at the end of a game for two."""
    steps = [episode.transition_batch for episode in survey.episodes]
    if survey.n_players != 2 or any(x.reward[:-1].any() or PLAYER_REWARDS in x.agent_info for x in steps):
        return None
    sizes = {*np.abs(survey.rewards).tolist()} - {0}
    return sizes.pop() if len(sizes) == 1 else None
