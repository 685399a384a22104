"""Searching old episodes again with today's network, for fresh targets that cost no new experience."""

import zlib
from typing import Any

import numpy as np

from episodic_trainer.collection import play
from episodic_trainer.collection.requests import Answerer
from episodic_trainer.collection.rollout import Job
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.protocols import Agent
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import is_text


@configurable
class Reanalysis:
    """A trainer's `prepare` hook that adds old episodes again, with the `agent_info` of a new search.

    It keeps only each episode's `info['seed']`, which `play` records, and its actions. To refresh one it
    resets an environment with that seed and repeats the actions, asking the agent about each step. The
    stale rows leave the replay buffer as it fills, so give that a small capacity.

    Args:
        env_fn: A function that makes the environment that the episodes were played in, or its id.
        agent: The agent that searches the old episodes again.
        network: The network that is being trained, or a dict of them. Each refresh takes a new predictor of
            it.
        ratio: How many episodes are refreshed for each new one. They are sampled uniformly.
        period: The number of new episodes between refreshes. The latest `period` episodes are never sampled.
        capacity: How many of the latest episodes are kept.
        n_envs: How many episodes are searched at once.
        random_opening: The `random_opening` that the episodes were played with.
        seed: The seed of the sampling and the searches.
    """

    def __init__(
        self,
        env_fn: play.EnvFn | str,
        agent: Agent,
        network: Any,
        *,
        ratio: float = 1.0,
        period: int = 16,
        capacity: int = 10_000,
        n_envs: int = 32,
        random_opening: int = 0,
        seed: int = 0,
    ) -> None:
        self._env_fn, self._agent = play.check_env_fn(env_fn), play.check_agent(agent, 'agent')
        self._network = network
        self._ratio, self._period = check_range('ratio', ratio, high=1e6), check_count('period', period)
        self._capacity = check_count('capacity', capacity, minimum=self._period + 1)
        self._n_envs, self._seed = check_count('n_envs', n_envs), check_count('seed', seed, 0)
        self._opening, self._n_seen = check_count('random_opening', random_opening, 0), 0
        # Flat arrays make a small checkpoint. They are replaced and never changed, so a state needs no copy.
        self._table = np.zeros((0, 4), np.int64)  # Seed, length, checksum, and solved (-1 if unknown).
        self._actions: PyTree = None

    def __call__(self, episode: Episode) -> list[Episode]:
        """Returns a list of the new `episode` and, on every `period`-th call, the refreshed episodes."""
        self._keep(episode)
        n_old = len(self._table) - self._period
        if self._n_seen % self._period or n_old < 1:
            return [episode]
        count = int(self._ratio * self._n_seen) - int(self._ratio * (self._n_seen - self._period))
        rng = np.random.default_rng([self._seed, self._n_seen])
        return [episode, *self._refresh(rng.choice(n_old, count, count > n_old), rng.spawn(count))]

    def _keep(self, episode: Episode) -> None:
        seed = episode.info.get('seed')
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
            raise UsageError(
                "Reanalysis replays an episode from info['seed'], the seed of its reset, but this one has "
                f'{seed!r}. Episodes from play have it; in your own, set it.'
            )
        if (opening := episode.info.get('random_opening', 0)) != self._opening:
            raise UsageError(
                f'This episode was played with random_opening={opening}, but Reanalysis has {self._opening}. '
                'Give it the same.'
            )
        row = [seed, len(episode), _checksum(episode), -1 if episode.solved is None else episode.solved]
        actions = episode.transition_batch.action
        actions = pytree.concatenate([actions] if self._actions is None else [self._actions, actions])
        table = np.concatenate([self._table, np.array([row], np.int64)])[-self._capacity :]
        self._table, self._actions = table, pytree.take(actions, slice(-table[:, 1].sum(), None))
        self._n_seen += 1

    def _refresh(self, indices: np.ndarray, rngs: list[np.random.Generator]) -> list[Episode]:
        rows, ends = self._table[indices].tolist(), np.cumsum(self._table[:, 1])[indices]
        jobs = (
            Job(rng, seed, [pytree.take(self._actions, step) for step in range(end - length, end)])
            for (seed, length, _, _), end, rng in zip(rows, ends, rngs, strict=True)
        )
        recorders = play.new_recorders(self._env_fn, random_opening=self._opening)
        answerer = Answerer(frozen(self._network))
        episodes = list(play.interleave(recorders, self._agent, answerer, jobs, self._n_envs))
        for episode, (seed, _, checksum, solved) in zip(episodes, rows, strict=True):
            if _checksum(episode) != checksum:
                raise UsageError(
                    f'Reanalysis repeated the actions of an episode after reset(seed={seed}), but got other '
                    'observations or rewards. Give it the environment that played the episode, and have that '
                    'draw every random number from its np_random.'
                )
            episode.solved = None if solved < 0 else bool(solved)
        return episodes

    def get_state(self) -> dict[str, Any]:
        return {'seed': self._seed, 'n_seen': self._n_seen, 'table': self._table, 'actions': self._actions}

    def set_state(self, state: dict[str, Any]) -> None:
        self._seed, self._n_seen = state['seed'], state['n_seen']
        self._table, self._actions = pytree.tree_map(np.array, (state['table'], state['actions']))


def frozen(network: Any) -> Any:
    """Returns a predictor of a network, or a dict of them."""
    if isinstance(network, dict):
        return {name: frozen(each) for name, each in network.items()}
    return network.predictor() if hasattr(network, 'predictor') else network


def _checksum(episode: Episode) -> int:
    steps, checksum = episode.transition_batch, 0
    for leaf in pytree.leaves((steps.observation, steps.reward)):
        if not is_text(leaf):
            checksum = zlib.crc32(np.ascontiguousarray(leaf, np.float32).data, checksum)
    return checksum
