"""What a run logs about the episodes that it has collected in an epoch."""

from collections.abc import Sized
from typing import Any

import numpy as np

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.protocols import Metrics
from episodic_trainer.runs.vitals.measures import entropy


class Collected:
    """Sums up episodes, which may be a user's own objects with any of `Episode`'s attributes missing."""

    def __init__(self) -> None:
        self._facts: dict[str, list[Any]] = {'return_mean': [], 'solved_rate': [], 'terminated_rate': []}
        self._n_steps = 0
        self._rewards: list[np.ndarray] = []
        self._actions: list[np.ndarray] = []

    def add(self, episode: Any) -> None:
        self._facts['return_mean'].append(getattr(episode, 'return_', None))
        self._facts['solved_rate'].append(getattr(episode, 'solved', None))
        self._facts['terminated_rate'].append(getattr(episode, 'terminated', None))
        self._n_steps += len(episode) if isinstance(episode, Sized) else 0
        if isinstance(episode, Episode):
            steps = episode.transition_batch
            if isinstance(rewards := getattr(steps, 'reward', None), np.ndarray):
                self._rewards.append(rewards)
            if episode.action_space_size and isinstance(
                actions := getattr(steps, 'action', None), np.ndarray
            ):
                self._actions.append(actions)

    def metrics(self) -> Metrics:
        facts = self._facts
        found = {name: float(np.mean(each)) for name, each in facts.items() if each and None not in each}
        if 'return_mean' in found:
            found['return_std'] = float(np.std(facts['return_mean']))
        if self._rewards and (rewards := np.concatenate(self._rewards, axis=None)).size:
            found |= {'reward_min': float(rewards.min()), 'reward_max': float(rewards.max())}
        if self._actions and (actions := np.concatenate(self._actions, axis=None)).size:
            found['action_entropy'] = float(entropy(np.unique(actions, return_counts=True)[1] / actions.size))
        return {'episodes': len(facts['return_mean']), 'steps': self._n_steps} | found
