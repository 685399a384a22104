"""Which recipe suits a task. It plans only where the survey shows that to pay."""

import numpy as np

from episodic_trainer.agents.baselines import RandomAgent
from episodic_trainer.agents.search.best_first import BestFirstAgent
from episodic_trainer.agents.search.gumbel import GumbelAgent
from episodic_trainer.agents.search.tree import tree_search_of
from episodic_trainer.core.episodes import Episode
from episodic_trainer.functions.rewrites import drop_failures
from episodic_trainer.runs.defaults.recipes.recipe import Recipe, Task
from episodic_trainer.runs.defaults.recipes.with_search import MAX_EXPANSIONS, solutions, tree_search
from episodic_trainer.runs.defaults.recipes.without_model import q_learning
from episodic_trainer.runs.vitals.search import unwrapped
from episodic_trainer.support.imports import gym

_GOAL_WORTH = 5  # A goal is what counts if it pays so many times any other reward.


def choose_recipe(task: Task) -> tuple[Recipe, str]:
    """Returns a recipe, and why it is the one."""
    survey, agent = task.survey, unwrapped(task.survey.experiment.agent)
    if isinstance(agent, BestFirstAgent):
        return solutions(task, survey.try_agent(agent)), 'to suit the given agent'
    if agent is not None:
        return (tree_search if tree_search_of(agent) else q_learning)(task), 'to suit the given agent'
    if not isinstance(survey.action_space, gym.spaces.Discrete):
        return q_learning(task), 'as a search needs one discrete action'
    if not survey.can_be_searched:
        return q_learning(task), 'as the environment cannot be copied to plan in'
    if survey.n_players == 1 and not (all(each.is_whole for each in task.inputs) and survey.begins_anew):
        return q_learning(task), 'as planning pays only where each episode is a new puzzle'
    if survey.n_players > 1:
        return tree_search(task), f'as this is a game for {survey.n_players} that can be copied'
    if survey.is_slow or not survey.is_deterministic:
        return q_learning(task), f'as its steps are too {"slow" if survey.is_slow else "random"} to plan by'
    return _for_puzzles(task)


def _for_puzzles(task: Task) -> tuple[Recipe, str]:
    survey = task.survey
    random = survey.try_agent(RandomAgent())
    searched = survey.try_agent(BestFirstAgent(max_expansions=MAX_EXPANSIONS, lazy=True))
    if (gain := _gain(searched, random)) and _any_goal_will_do([*searched, *survey.episodes]):
        return solutions(task, searched), gain
    searched = survey.try_agent(GumbelAgent(n_simulations=32, discount=task.discount, root_noise=0.0))
    if gain := _gain(searched, random):
        return tree_search(task), gain
    return q_learning(task), 'as a search did no better than random play'


def _any_goal_will_do(episodes: list[Episode]) -> bool:
    """Says whether the shortest way to the nearest goal is the best, as far as these episodes show."""
    solved = [kept for episode in episodes for kept in drop_failures(episode)]
    prizes = [episode.transition_batch.reward[-1] for episode in solved]
    are_alike = len(prizes) > 2 and np.ptp(prizes) <= 0.2 * np.abs(prizes).max()
    return are_alike and all(map(_steps_hardly_differ, solved))


def _steps_hardly_differ(episode: Episode) -> bool:
    """Says whether all steps before the goal cost alike, or little beside it."""
    *others, last = episode.transition_batch.reward
    is_even = len(set(others)) < 2 and max(others, default=0) <= 0
    return is_even or last >= _GOAL_WORTH * np.abs(others).max()


def _gain(searched: list[Episode], random: list[Episode]) -> str:
    """Says how much better a search did on the same seeds; '' if that may be luck."""
    returns = np.array([(ours.return_, other.return_) for ours, other in zip(searched, random, strict=False)])
    if len(returns) < 8:
        return ''
    gains, (after, before) = returns @ [1, -1], returns.mean(0)
    if gains.mean() <= 2 * gains.std() / np.sqrt(len(gains)):
        return ''
    return f'as each episode is a new puzzle, and search raised the return from {before:.3g} to {after:.3g}'
