"""What a run logs about the episodes that it has collected in an epoch."""

from collections.abc import Sized
from typing import Any

import numpy as np

from episodic_trainer.core.protocols import Metrics


class Collected:
    """Sums up episodes, which may be a user's own objects with any of `Episode`'s attributes missing."""

    def __init__(self) -> None:
        self._facts: dict[str, list[Any]] = {'return_mean': [], 'solved_rate': []}
        self._n_steps = 0

    def add(self, episode: Any) -> None:
        self._facts['return_mean'].append(getattr(episode, 'return_', None))
        self._facts['solved_rate'].append(getattr(episode, 'solved', None))
        self._n_steps += len(episode) if isinstance(episode, Sized) else 0

    def metrics(self) -> Metrics:
        facts = self._facts
        means = {name: float(np.mean(each)) for name, each in facts.items() if each and None not in each}
        return {'episodes': len(facts['return_mean']), 'steps': self._n_steps} | means
