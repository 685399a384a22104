"""Rating a self-play run against its earlier selves, since the returns of self-play show no progress."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.collection.elo import update_elo
from episodic_trainer.collection.matches import Contestant, game_score, play_seats
from episodic_trainer.collection.play import EnvFn, check_agent, check_env_fn
from episodic_trainer.config.registry import MayChangeInRun, configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import check_count
from episodic_trainer.core.protocols import Agent, Cloneable, require
from episodic_trainer.support.seeds import derived_seed, seeded_globals

_LEAST_GAMES = 8  # Against one self. Smaller batches would cost much more for each game.
_SPACING = 1.25  # Each self has trained at least so many times as long as the one before.
# The prior's deviation for the change between two ratings. It falls, as learning slows.
_FIRST_DRIFT, _LEAST_DRIFT = 400, 75


@dataclasses.dataclass
class _Self:
    """The networks after an epoch. Their `predictor` is not saved, but made again from their `states`."""

    epoch: int
    states: dict[str, Any]
    predictor: Any = None


@configurable
class SelfRating:
    """A `Run.rating` that logs 'rating/elo' at each evaluation. An `Experiment` with an `agent` has one.

    The network plays a few of its earlier versions, and all their ratings are updated. The network that the
    run began with has the rating 0. Nothing is played unless the run's episodes are games, with
    `info['player']`.

    Args:
        env_fn: A function that makes the game, or its id.
        n_games: The number of games for each rating, rounded up so that every seat is played equally often. 0
            turns rating off. An `Experiment` defaults to an eighth of the episodes between evaluations, from
            8 to 256.
        n_selves: The most earlier versions that are kept, in memory and in checkpoints. Each has trained at
            least 1.25 times as long as the one before.
        agent: The agent that plays both sides. By default the networks alone do, greedily. A network with
            only a value head needs a search here.
        random_opening: The most random moves before a game. If the actions are not `Discrete` there are none,
            and the default agent samples its moves instead.
    """

    def __init__(
        self,
        env_fn: EnvFn | str,
        *,
        n_games: MayChangeInRun[int] = 32,
        n_selves: MayChangeInRun[int] = 4,
        agent: MayChangeInRun[Agent | None] = None,
        random_opening: MayChangeInRun[int] = 4,
    ) -> None:
        self._env_fn, self._agent = check_env_fn(env_fn), agent and check_agent(agent, 'agent')
        self._n_games, self._n_selves = check_count('n_games', n_games, 0), check_count('n_selves', n_selves)
        self._opening = check_count('random_opening', random_opening, 0)
        self._longest = 0  # Of the run's episodes.
        self._selves: list[_Self] = []
        # Of the selves, and last of the networks that were rated latest. Later games correct them all.
        self._ratings, self._covariance, self._n_ratings = np.zeros(2), np.zeros((2, 2)), 0
        self._is_game = self._is_discrete = False

    def observe(self, episode: Any) -> None:
        """Notes from a collected `episode` whether the run plays a game, and how long a game can be."""
        if not isinstance(episode, Episode):
            return
        self._longest = max(self._longest, len(episode))
        if self._n_games and not self._is_game:
            players = episode.transition_batch.agent_info.get('player')
            self._is_game = isinstance(players, np.ndarray) and len(np.unique(players)) > 1
            self._is_discrete = episode.action_space_size is not None

    def begin(self, epoch: int, networks: Mapping[str, Any], predictor: Any) -> None:
        """Keeps the present networks as the first opponent, unless there is one already. A `Run` calls this.

        Args:
            epoch: The number of epochs that the networks have trained for.
            networks: The run's networks by name. A lone network has the name ''.
            predictor: Their present predictor, or a dict of them.
        """
        if not self._selves:
            self._selves.append(_Self(epoch, _states(networks), predictor))

    def rate(
        self, epoch: int, networks: Mapping[str, Any], predictor: Any, seed: int, keep: bool
    ) -> dict[str, float]:
        """Plays against the earlier versions, and returns `{'elo': rating}`. A `Run` calls this.

        If the games fail, it warns, turns rating off and returns an empty dict.

        Args:
            epoch: The number of epochs that the networks have trained for.
            networks: The run's networks by name. A lone network has the name ''.
            predictor: Their present predictor, or a dict of them.
            seed: The seed of the games.
            keep: Whether to store the new ratings, and perhaps these networks as a later opponent.
        """
        try:
            with seeded_globals(seed):
                self._make_predictors(networks, predictor)
            points = self._play(predictor, seed)
        except Exception as error:  # The training is sound, and should not end for want of a metric.
            self._n_games = 0
            warnings.warn(
                f'The run is not rated against its earlier selves. {type(error).__name__}: {error}\n'
                'SelfRating.agent says who plays these games, and SelfRating.n_games = 0 turns them off.',
                stacklevel=1,
            )
            return {}
        prior = self._covariance.copy()
        prior[-1, -1] += max(_FIRST_DRIFT**2 / (1 + self._n_ratings), _LEAST_DRIFT**2)
        ratings, covariance = update_elo(self._ratings, prior, points)
        if keep:
            rows = list(range(len(ratings)))
            if epoch >= _SPACING * self._selves[-1].epoch:
                self._selves = [*self._selves, _Self(epoch, _states(networks), predictor)][-self._n_selves :]
                rows = [*rows[-self._n_selves :], rows[-1]]
            self._ratings, self._covariance = ratings[rows], covariance[np.ix_(rows, rows)]
            self._n_ratings += 1
        return {'elo': float(ratings[-1])}

    @property
    def is_on(self) -> bool:
        """Whether there are games to play. Only then are `begin` and `rate` called."""
        return bool(self._n_games) and self._is_game

    def _play(self, predictor: Any, seed: int) -> np.ndarray:
        """Returns the points among the selves and, last, the present networks."""
        agent = self._agent or PolicyAgent(temperature=0.0 if self._is_discrete else 1.0, epsilon=0.0)
        n_selves = len(self._selves)
        points = np.zeros((n_selves + 1, n_selves + 1))
        older = np.random.default_rng(seed).permutation(n_selves - 1).tolist()
        opponents = [n_selves - 1, *older][: max(1, self._n_games // _LEAST_GAMES)]
        for index in opponents:
            with seeded_globals(own_seed := derived_seed(seed, index)):
                games = play_seats(
                    self._env_fn,
                    Contestant(agent, predictor),
                    Contestant(agent, self._selves[index].predictor),
                    seed=own_seed,
                    n_episodes=-(-self._n_games // len(opponents)),
                    whole_rounds=True,
                    random_opening=self._opening * self._is_discrete,
                    n_envs=64,
                    default_max_steps=4 * self._longest,  # Greedy players may go round in circles.
                    observers=(),
                )
            score = sum(map(game_score, games))
            points[-1, index], points[index, -1] = score, len(games) - score
        return points

    def _make_predictors(self, networks: Mapping[str, Any], present: Any) -> None:
        """Makes those that a resume has left out, on clones, so that the run's networks are not touched."""
        if missing := [each for each in self._selves if each.predictor is None]:
            clones: dict[str, Any] = {
                name: require(each, Cloneable, 'Resuming it').clone() for name, each in networks.items()
            }
            for earlier in missing:
                for name, clone in clones.items():
                    clone.set_state(earlier.states[name])
                predictors = {name: _like(present, name, clone) for name, clone in clones.items()}
                earlier.predictor = predictors.get('', predictors)

    def get_state(self) -> dict[str, Any]:
        selves = [{'epoch': each.epoch, 'states': each.states} for each in self._selves]
        return {
            'selves': selves,
            'ratings': self._ratings,
            'covariance': self._covariance,
            'n': self._n_ratings,
            'longest': self._longest,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._selves = [_Self(**each) for each in state['selves']]
        self._ratings, self._covariance = state['ratings'], state['covariance']
        self._n_ratings, self._longest = state['n'], state['longest']


def _like(present: Any, name: str, network: Any) -> Any:
    """Returns a network's predictor on the runtime of the present one, since each rounds in its own way."""
    is_jitted = getattr(present[name] if name else present, 'runtime', None) == 'jax'
    return network.predictor(runtime='jax') if is_jitted else network.predictor()


def _states(networks: Mapping[str, Any]) -> dict[str, Any]:
    return {name: copy.deepcopy(network.get_state()) for name, network in networks.items()}
