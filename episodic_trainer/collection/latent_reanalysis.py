"""Searching old episodes again from their observations, which needs no environment."""

from typing import Any

import numpy as np

from episodic_trainer.agents.search.tree import tree_search_of
from episodic_trainer.agents.simulators.steppers import Game
from episodic_trainer.collection import play
from episodic_trainer.collection.reanalysis import frozen
from episodic_trainer.collection.requests import Answerer
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.protocols import Agent
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import without_text
from episodic_trainer.functions import episode_fields

_SEARCHES_AT_ONCE = 512


@configurable
class LatentReanalysis:
    """`Reanalysis` for a tree search in a `LatentModel`. It keeps observations, and replays nothing.

    The environment need not be repeatable, and 512 old steps are searched at once. The arguments count
    steps, so one setting suits long episodes and short ones. A refreshed episode lacks the original's `info`,
    its text observations, and any `agent_info` other than the search's and the players'.

    Args:
        env_fn: Unused. An `Experiment` gives it to any `reanalysis_fn`.
        agent: The `GumbelAgent` or `PUCTAgent` that searches again. Its model must be a `LatentModel`.
        network: The network in training, or a dict of networks. Each refresh takes a new predictor of it.
        ratio: About how many old steps are refreshed for each new one. Whole episodes are sampled, uniformly
            and without replacement.
        period: The number of new steps between refreshes. A refresh leaves those steps out.
        capacity: About how many of the latest steps are kept, in memory and in checkpoints.
        random_opening: Unused, like `env_fn`.
        seed: Seeds the sampling and the searches.
    """

    def __init__(
        self,
        env_fn: Any,
        agent: Agent,
        network: Any,
        *,
        ratio: float = 1.0,
        period: int = 1000,
        capacity: int = 100_000,
        random_opening: int = 0,
        seed: int = 0,
    ) -> None:
        self._agent, self._network = play.check_agent(agent, 'agent'), network
        if not ((search := tree_search_of(agent)) and search.plans_in_latents):
            raise UsageError(
                'LatentReanalysis needs a PUCTAgent or a GumbelAgent whose model is a LatentModel. For any '
                'other agent, use Reanalysis.'
            )
        self._ratio, self._period = check_range('ratio', ratio, high=1e6), check_count('period', period)
        self._capacity, self._seed = check_count('capacity', capacity), check_count('seed', seed, 0)
        self._n_refreshes = self._n_new = 0
        # The rows of many episodes end to end, a row for each observation. They are never changed in place.
        self._rows: PyTree = None
        self._new: PyTree = None  # Those since the last refresh.

    def __call__(self, episode: Episode) -> list[Episode]:
        """Returns `episode`, followed after every `period` steps by the refreshed ones.

        Args:
            episode: A new episode, as it was played.
        """
        self._new = _joined(self._new, _rows_of(episode))
        self._n_new += len(episode)
        if self._n_new < self._period:
            return [episode]
        refreshed = [] if self._rows is None else self._refresh(episode, self._ratio * self._n_new)
        rows = _joined(self._rows, self._new)
        starts = np.flatnonzero(rows['length'])
        first = starts[starts >= len(rows['length']) - self._capacity].min(initial=starts[-1])
        self._rows, self._new, self._n_new = pytree.take(rows, slice(first, None)), None, 0
        return [episode, *refreshed]

    def _refresh(self, like: Episode, n_steps: float) -> list[Episode]:
        rng = np.random.default_rng([self._seed, self._n_refreshes])
        self._n_refreshes += 1
        starts = rng.permutation(np.flatnonzero(self._rows['length']))
        lengths = self._rows['length'][starts]
        starts = starts[np.cumsum(lengths) - lengths / 2 < n_steps].tolist()
        if not starts:
            return []
        spans = [np.arange(start, start + self._rows['length'][start] + 1) for start in starts]
        rows = pytree.take(self._rows, np.concatenate(spans))
        found = self._search(rows, like, rng)
        ends = np.cumsum([*map(len, spans)]).tolist()
        places = map(slice, [0, *ends], ends)
        return [_episode(pytree.take(rows, place), pytree.take(found, place), like) for place in places]

    def _search(self, rows: PyTree, like: Episode, rng: np.random.Generator) -> dict[str, np.ndarray]:
        answerer, search, parts = Answerer(frozen(self._network)), tree_search_of(self._agent), []
        assert search
        n_values = rows[PLAYER_REWARDS].shape[1] if PLAYER_REWARDS in rows else 1
        n_players = n_values if PLAYER_REWARDS in rows else 1 + ('player' in rows)
        game = Game(rows['legal'].shape[1], 0, n_players, n_values)
        seeds = rng.integers(2**62, size=len(rows['legal']))
        for start in range(0, len(seeds), _SEARCHES_AT_ONCE):
            place = slice(start, start + _SEARCHES_AT_ONCE)
            observations, legal = pytree.take((rows['observation'], rows['legal']), place)
            oracle = answerer.oracle(search)
            thinking = search.search_observed(
                game, oracle, answerer.signature, observations, legal, seeds[place]
            )
            parts.append(answerer.finish(thinking))
        return pytree.concatenate(parts)

    def get_state(self) -> dict[str, Any]:
        counts = {'seed': self._seed, 'n_refreshes': self._n_refreshes, 'n_new': self._n_new}
        return counts | {'rows': self._rows, 'new': self._new}

    def set_state(self, state: dict[str, Any]) -> None:
        self._seed, self._n_refreshes, self._n_new = state['seed'], state['n_refreshes'], state['n_new']
        self._rows, self._new = pytree.tree_map(np.array, (state['rows'], state['new']))


def _joined(earlier: PyTree, later: PyTree) -> PyTree:
    return later if earlier is None else pytree.concatenate([earlier, later])


def _rows_of(episode: Episode) -> PyTree:
    """Returns T + 1 rows. The first one's 'length' is T, and the last has only an observation to speak of."""
    steps, length = episode.transition_batch, len(episode)
    is_whole = episode.has_final_observation and episode_fields.knows_final_mover(episode)
    if not (episode.terminated or is_whole):
        raise UsageError(
            'LatentReanalysis needs the final observation of an episode that was cut off, and in a game its '
            "final_agent_info['player']. Episodes from play have both."
        )

    def extended(rows: Any, last: Any = None) -> np.ndarray:
        return np.concatenate([rows, rows[-1:] if last is None else np.asarray(last)[None]])

    legal = episode_fields.agent_infos(episode).get('legal_actions')
    if legal is None:
        legal = np.ones((length, episode_fields.action_count(episode, None)), bool)
    final = {} if episode.terminated else episode.final_agent_info or {}
    last = pytree.take(without_text(steps.next_observation), -1)
    rows = {
        'observation': pytree.tree_map(extended, without_text(steps.observation), last),
        'action': extended(steps.action),
        'reward': extended(steps.reward),
        'done': extended(steps.done),
        'legal': extended(np.asarray(legal, bool), final.get('legal_actions', np.ones(legal.shape[1], bool))),
        'length': np.where(np.arange(length + 1), 0, length),
        'solved': np.full(length + 1, -1 if episode.solved is None else episode.solved, np.int8),
    }
    if steps.discount is not None:
        rows['discount'] = extended(steps.discount)
    for key in steps.agent_info.keys() & {'player', PLAYER_REWARDS}:
        rows[key] = extended(steps.agent_info[key], final.get(key))
    return rows


def _episode(rows: PyTree, found: dict[str, np.ndarray], like: Episode) -> Episode:
    info = found | {key: rows[key] for key in ('player', PLAYER_REWARDS) if key in rows}
    has_ended, solved = bool(rows['done'][-1]), rows['solved'][0]
    return Episode.from_arrays(
        rows['observation'],
        rows['action'][:-1],
        rows['reward'][:-1],
        terminated=has_ended,
        discount=rows['discount'][:-1] if 'discount' in rows else None,
        agent_info={key: each[:-1] for key, each in info.items()},
        final_agent_info=None if has_ended else {k: x[-1] for k, x in info.items() if k != PLAYER_REWARDS},
        solved=None if solved < 0 else bool(solved),
        action_space_size=like.action_space_size,
        action_start=like.action_start,
    )
