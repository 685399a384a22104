"""Rating a self-play run against its earlier selves, since the returns of self-play show no progress."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.collection.elo import fit_elo
from episodic_trainer.collection.matches import Contestant, game_score, play_seats
from episodic_trainer.collection.play import EnvFn, check_agent, check_env_fn
from episodic_trainer.config.registry import MayChangeInRun, configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.protocols import Agent, Cloneable, require
from episodic_trainer.support.seeds import derived_seed, seeded_globals

_LEAST_GAMES = 8  # Against one self. Smaller batches would cost much more for each game.
_OUTCLASSED = 500  # So far behind, a player scores 5%, and games against it tell little.


@dataclasses.dataclass
class _Self:
    """The networks after an epoch. Their `predictor` is not saved, but made again from their `states`."""

    epoch: int
    elo: float
    states: dict[str, Any]
    predictor: Any = None


@configurable
class SelfRating:
    """As `Run.rating`, logs 'rating/elo' at each evaluation. An `Experiment` with an `agent` has one.

    The network plays a few of its earlier selves, whose ratings are known. 0 is the network that the run
    began with. Nothing is played unless the run's episodes are games, with `info['player']`.

    Args:
        env_fn: Makes the game.
        n_games: For each rating, rounded up so that every seat has as many. 0 turns rating off.
        n_selves: The most that are kept, in memory and in checkpoints. The older, the further apart.
        agent: Plays both sides. By default the networks alone do, greedily.
        random_opening: The most random moves before a game. If the actions are not `Discrete` there are
            none, and the default agent samples its moves instead.
        max_steps: Cuts games off, if the environment has no time limit.
    """

    def __init__(
        self,
        env_fn: EnvFn | str,
        *,
        n_games: MayChangeInRun[int] = 32,
        n_selves: MayChangeInRun[int] = 4,
        agent: MayChangeInRun[Agent | None] = None,
        random_opening: MayChangeInRun[int] = 4,
        max_steps: MayChangeInRun[int | None] = None,
    ) -> None:
        self._env_fn, self._agent = check_env_fn(env_fn), agent and check_agent(agent, 'agent')
        self._n_games, self._n_selves = check_count('n_games', n_games, 0), check_count('n_selves', n_selves)
        self._opening = check_count('random_opening', random_opening, 0)
        self._max_steps = None if max_steps is None else check_count('max_steps', max_steps)
        self._selves: list[_Self] = []
        self._is_game = self._is_discrete = False

    def observe(self, episode: Any) -> None:
        """Learns from one of the run's episodes whether it plays a game."""
        if self._n_games and not self._is_game and isinstance(episode, Episode):
            players = episode.transition_batch.agent_info.get('player')
            self._is_game = isinstance(players, np.ndarray) and len(np.unique(players)) > 1
            self._is_discrete = episode.action_space_size is not None

    def begin(self, epoch: int, networks: Mapping[str, Any], predictor: Any) -> None:
        """Takes the networks as they are after `epoch` for the first self, unless there is one."""
        if not self._selves:
            self._selves.append(_Self(epoch, 0.0, _states(networks), predictor))

    def rate(
        self, epoch: int, networks: Mapping[str, Any], predictor: Any, seed: int, keep: bool
    ) -> dict[str, float]:
        """Returns the metrics of the networks, which become an earlier self if `keep`."""
        try:
            with seeded_globals(seed):
                self._make_predictors(networks)
            elo = self._play(predictor, seed)
        except UsageError as error:  # The training is sound, and should not end for want of a metric.
            self._n_games = 0
            warnings.warn(
                f'The run is not rated against its earlier selves. {error} SelfRating.agent says who plays '
                'these games, and SelfRating.n_games = 0 turns them off.',
                stacklevel=1,
            )
            return {}
        if keep:
            self._selves.append(_Self(epoch, elo, _states(networks), predictor))
            while len(self._selves) > self._n_selves:
                del self._selves[self._least_useful()]
        return {'elo': elo}

    @property
    def is_on(self) -> bool:
        """Whether there are games to play. Only then are `begin` and `rate` called."""
        return bool(self._n_games) and self._is_game

    def _play(self, predictor: Any, seed: int) -> float:
        agent = self._agent or PolicyAgent(temperature=0.0 if self._is_discrete else 1.0, epsilon=0.0)
        last = len(self._selves)
        points = np.zeros((last + 1, last + 1))
        older = np.random.default_rng(seed).permutation(last - 1).tolist()
        opponents = [last - 1, *older][: max(1, self._n_games // _LEAST_GAMES)]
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
                    default_max_steps=self._max_steps,
                    observers=(),
                )
            score = sum(map(game_score, games))
            points[last, index], points[index, last] = score, len(games) - score
        return float(fit_elo(points, dict(enumerate(each.elo for each in self._selves)))[0][last])

    def _least_useful(self) -> int:
        """Returns the oldest self if it is outclassed, or else the one whose loss leaves the least gap."""
        selves, now = self._selves, self._selves[-1]
        if len(selves) < 3 or selves[0].elo < now.elo - _OUTCLASSED:
            return 0
        return min(
            range(1, len(selves) - 1),
            key=lambda i: (selves[i + 1].epoch - selves[i - 1].epoch) / (now.epoch - selves[i].epoch) ** 0.5,
        )

    def _make_predictors(self, networks: Mapping[str, Any]) -> None:
        """Makes those that a resume has left out, on clones, so that the run's networks are not touched."""
        if missing := [each for each in self._selves if each.predictor is None]:
            clones: dict[str, Any] = {
                name: require(each, Cloneable, 'Resuming it').clone() for name, each in networks.items()
            }
            for earlier in missing:
                for name, clone in clones.items():
                    clone.set_state(earlier.states[name])
                predictors = {name: clone.predictor() for name, clone in clones.items()}
                earlier.predictor = predictors.get('', predictors)

    def get_state(self) -> dict[str, Any]:
        return {'selves': [{'epoch': s.epoch, 'elo': s.elo, 'states': s.states} for s in self._selves]}

    def set_state(self, state: dict[str, Any]) -> None:
        self._selves = [_Self(**each) for each in state['selves']]


def _states(networks: Mapping[str, Any]) -> dict[str, Any]:
    return {name: copy.deepcopy(network.get_state()) for name, network in networks.items()}
