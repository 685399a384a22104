"""A short trial of an environment, which finds what the defaults for learning it depend on."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.agents.baselines import RandomAgent
from episodic_trainer.agents.search.gumbel import GumbelAgent
from episodic_trainer.collection.rollout import time_limit
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Agent
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import all_finite, without_text
from episodic_trainer.envs.copies import copy_env
from episodic_trainer.functions.returns import target_return
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.support.seeds import seeded_globals

_LONGEST_EPISODE = 5000
_N_STEPS, _N_EPISODES, _SECONDS = 6000, 500, 6.0  # The trial ends with the first of these.
_SEARCH_STEPS, _SEARCH_EPISODES = 50, 32


@dataclasses.dataclass
class EnvSurvey:
    """An environment's spaces, and some episodes of random play in it.

    Attributes:
        time_limit: The one that the environment or the config states.
        is_slow: Whether the trial ran out of time before it had half of its steps or episodes.
    """

    experiment: Experiment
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
        return max(1, len({player for players in self._recorded('player') for player in players.tolist()}))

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

    @property
    def begins_anew(self) -> bool:
        """Whether episodes hardly ever begin alike, as with generated puzzles."""
        starts = [pytree.take(without_text(each.transition_batch.observation), 0) for each in self.episodes]
        distinct = {tuple(leaf.tobytes() for leaf in pytree.leaves(start)) for start in starts}
        return len(starts) >= 10 and len(distinct) >= 0.9 * len(starts)

    def copy_obstacle(self) -> str:
        """Says why the environment cannot be copied for planning; '' if it can."""
        env = self.experiment.make_env()
        try:
            env.reset(seed=0)
            copy_env(env, np.random.default_rng(0))
        except UsageError as error:
            return str(error).partition('\n')[0]
        finally:
            getattr(env, 'close', lambda: None)()
        return ''

    def search_gain(self, discount: float) -> tuple[float, float] | None:
        """Returns the mean returns of random play and of a search without a network, if that is better."""
        options = {'n_episodes': _SEARCH_EPISODES, 'max_steps': min(_SEARCH_STEPS, self.lengths.max())}

        def returns(agent: Agent) -> np.ndarray:
            return np.array([each.return_ for each in _play(self.experiment, agent, **options)])

        try:
            with warnings.catch_warnings(action='error', category=UserWarning):  # As when plans may be wrong.
                searched = returns(GumbelAgent(n_simulations=32, discount=discount, root_noise=0.0))
        except (UsageError, UserWarning):
            return None
        random = returns(RandomAgent())
        gains = searched - random
        is_sure = gains.mean() > 2 * gains.std() / np.sqrt(len(gains))
        return (float(random.mean()), float(searched.mean())) if is_sure else None


def survey_env(experiment: Experiment) -> EnvSurvey:
    """Plays the trial. It is the same for every seed of a run."""
    env = experiment.make_env()
    getattr(env, 'close', lambda: None)()
    limits = [each for each in (time_limit(env), experiment.max_steps) if each]
    episodes, n_steps, deadline = [], 0, time.process_time() + _SECONDS
    for episode in _play(experiment, RandomAgent(), n_envs=1, max_steps=min([*limits, _LONGEST_EPISODE])):
        _check_finite(episode)
        episodes.append(episode)
        n_steps += len(episode)
        done = max(n_steps / _N_STEPS, len(episodes) / _N_EPISODES)
        if done >= 1 or time.process_time() > deadline:
            break
    spaces = env.observation_space, env.action_space
    return EnvSurvey(experiment, *spaces, min(limits, default=None), episodes, done < 0.5)


def _play(experiment: Experiment, agent: Agent, **options: Any) -> Iterator[Episode]:
    with seeded_globals(0):
        yield from experiment.play(agent, None, 0, observers=(), **options)


def _check_finite(episode: Episode) -> None:
    parts = {'reward': episode.transition_batch.reward, 'observation': without_text(episode.observations())}
    for name, tree in parts.items():
        if not all(map(all_finite, pytree.leaves(tree))):
            raise UsageError(
                f'In random play, the environment gave a NaN or infinite {name}, from which nothing can be '
                'learned. Mend its step, or clip the value with a wrapper.'
            )
