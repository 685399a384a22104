"""A short survey of an environment, which finds what the defaults for learning it depend on."""

import collections
import dataclasses
import functools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.agents.baselines import RandomAgent
from episodic_trainer.collection.rollout import time_limit
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Agent
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import all_finite, without_text
from episodic_trainer.envs.copies import copy_env
from episodic_trainer.envs.make import close_env
from episodic_trainer.functions.returns import target_return
from episodic_trainer.runs.defaults.described import Described
from episodic_trainer.support.imports import gym
from episodic_trainer.support.seeds import seeded_globals

_LONGEST_EPISODE, _FEW_EPISODES = 5000, 10
_N_STEPS, _N_EPISODES, _SECONDS = 6000, 500, 6.0  # The survey ends with the first of these.
_SEARCH_STEPS, _SEARCH_EPISODES, _SEARCH_SECONDS = 50, 48, 30.0


@dataclasses.dataclass
class EnvSurvey:
    """An environment's spaces, and some episodes of random play in it.

    Attributes:
        time_limit: The one that the environment or the config states.
        is_slow: Whether the survey ran out of time before it had half of its steps or episodes.
    """

    experiment: Described
    observation_space: Any
    action_space: Any
    time_limit: int | None
    episodes: list[Episode]
    is_slow: bool

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([*map(len, self.episodes)])

    @functools.cached_property
    def rewards(self) -> np.ndarray:
        return np.concatenate([episode.transition_batch.reward for episode in self.episodes])

    @functools.cached_property
    def observations(self) -> PyTree:
        """All that were acted on, without text."""
        return pytree.concatenate([without_text(each.transition_batch.observation) for each in self.episodes])

    @property
    def has_masks(self) -> bool:
        return not all(np.all(legal) for legal in self._recorded('legal_actions'))

    @property
    def n_players(self) -> int:
        players = np.concatenate([*self._recorded('player')] or [np.zeros(1)])
        if players.ndim > 1:
            raise UsageError(
                f"info['player'] is {players[0]}, but that key says which of a game's players moves, by a "
                'number. Give it another name.'
            )
        return len(np.unique(players))

    def _recorded(self, key: str) -> Iterator[np.ndarray]:
        infos = (episode.transition_batch.agent_info for episode in self.episodes)
        return (info[key] for info in infos if key in info)

    @property
    def always_ended(self) -> bool:
        """Whether the environment itself ended every episode."""
        return bool(self.lengths.max() < _LONGEST_EPISODE)

    @property
    def horizon(self) -> int | None:
        """The most steps in an episode, if that is stated or has shown itself."""
        if self.time_limit or not self.always_ended:
            return self.time_limit
        longest = self.lengths.max()
        is_a_limit = any(each.truncated for each in self.episodes) or np.mean(self.lengths == longest) > 0.5
        return int(longest) if is_a_limit else None

    def largest_value(self, discount: float) -> float:
        """Returns the greatest size of any reward or return."""
        returns = (np.abs(target_return(episode, discount=discount)).max() for episode in self.episodes)
        return float(max(np.abs(self.rewards).max(), *returns))

    def runaway_cost(self) -> float | None:
        """If costs explode as episodes go on, returns one that is well above those of their beginnings."""
        costs = [-each.transition_batch.reward for each in self.episodes if len(each) >= 12]
        if 2 * len(costs) < len(self.episodes) or self.n_players > 1:
            return None
        first, early, last = np.median([(x[:3].mean(), x[len(x) // 4], x[-3:-1].min()) for x in costs], 0)
        return float(max(3 * first, early)) if 0 < 100 * first < last and 0 < 10 * early < last else None

    @functools.cached_property
    def begins_anew(self) -> bool:
        """Whether most episodes begin where no other has been, as with generated puzzles."""
        episodes = self.episodes if len(self.episodes) >= _FEW_EPISODES else self.try_agent(RandomAgent())
        visits = [_observation_keys(episode) for episode in episodes]
        n_episodes = collections.Counter(key for each in visits for key in set(each))
        return len(visits) > 2 and 2 * sum(n_episodes[each[0]] == 1 for each in visits) > len(visits)

    @functools.cached_property
    def can_be_searched(self) -> bool:
        """Whether its action is one discrete choice, and it can be copied."""
        if not isinstance(self.action_space, gym.spaces.Discrete):
            return False
        try:
            self._copy_at_start(self.episodes[0])
        except Exception:  # Whatever the obstacle is, learning without copies does not meet it.
            return False
        return True

    @property
    def is_deterministic(self) -> bool:
        """Whether copies with other luck repeat the beginnings of the survey's episodes."""
        for episode in self.episodes[:8]:
            twin, steps = self._copy_at_start(episode), episode.transition_batch
            with seeded_globals(1):
                for t, action in enumerate(steps.action[:_SEARCH_STEPS].tolist()):
                    observation, reward = twin.step(action)[:2]
                    seen = pytree.take(without_text(steps.next_observation), t)
                    pairs = zip(*map(pytree.leaves, (without_text(observation), seen)), strict=True)
                    if reward != steps.reward[t] or not all(np.array_equal(*pair) for pair in pairs):
                        return False
        return True

    def _copy_at_start(self, episode: Episode) -> Any:
        env = self.experiment.make_env()
        try:
            env.reset(seed=episode.info['seed'])
            return copy_env(env, np.random.default_rng(1))
        finally:
            close_env(env)

    def try_agent(self, agent: Agent) -> list[Episode]:
        """Returns short episodes without a network, on the survey's seeds; none if that fails."""
        options = {
            'n_episodes': _SEARCH_EPISODES,
            'n_envs': 8,
            'max_steps': min(_SEARCH_STEPS, self.lengths.max()),
        }
        try:
            with warnings.catch_warnings(action='error', category=UserWarning):  # As when plans may be wrong.
                return [*_until(_SEARCH_SECONDS, _play(self.experiment, agent, **options))]
        except (UsageError, UserWarning):
            return []


def survey_env(experiment: Described) -> EnvSurvey:
    """Plays the survey. It is the same for every seed of a run."""
    env = experiment.make_env()
    close_env(env)
    limits = [each for each in (time_limit(env), experiment.max_steps) if each]
    episodes, n_steps, longest = [], 0, min([*limits, _LONGEST_EPISODE])
    for episode in _until(_SECONDS, _play(experiment, RandomAgent(), n_envs=1, max_steps=longest)):
        _check_finite(episode)
        episodes.append(episode)
        n_steps += len(episode)
        if (done := max(n_steps / _N_STEPS, len(episodes) / _N_EPISODES)) >= 1:
            break
    spaces = env.observation_space, env.action_space
    return EnvSurvey(experiment, *spaces, min(limits, default=None), episodes, done < 0.5)


def _play(experiment: Described, agent: Agent, **options: Any) -> Iterator[Episode]:
    with seeded_globals(0):
        yield from experiment.play(agent, None, 0, observers=(), **options)


def _until(seconds: float, episodes: Iterator[Episode]) -> Iterator[Episode]:
    """Yields at least one episode, and no more once so much CPU time has passed."""
    deadline = time.process_time() + seconds
    for episode in episodes:
        yield episode
        if time.process_time() > deadline:
            return


def _observation_keys(episode: Episode) -> list[bytes]:
    leaves = pytree.leaves(without_text(episode.transition_batch.observation))
    return [row.tobytes() for row in np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])]


def _check_finite(episode: Episode) -> None:
    parts = {'reward': episode.transition_batch.reward, 'observation': without_text(episode.observations())}
    for name, tree in parts.items():
        if not all(map(all_finite, pytree.leaves(tree))):
            raise UsageError(
                f'In random play, the environment gave a NaN or infinite {name}, from which nothing can be '
                'learned. Mend its step, or clip the value with a wrapper.'
            )
