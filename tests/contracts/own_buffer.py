"""A user's own replay stores: lists of rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optree

import episodic_trainer as et


def stacked(rows: list[Any]) -> Any:
    return optree.tree_map(lambda *leaves: np.stack(leaves), *rows)


class ListStore:
    """Keeps the latest rows, and samples them uniformly."""

    row_bytes = 64

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.rows: list[Any] = []
        self.n_added = 0

    def __len__(self) -> int:
        return len(self.rows)

    def add_all(self, additions: Sequence[tuple[Any, Sequence[Any]]]) -> None:
        for rows, _ in additions:
            leaves, nesting = optree.tree_flatten(rows)
            new = [nesting.unflatten(map(np.array, row)) for row in zip(*leaves, strict=True)]
            self.rows = [*self.rows, *new][-self.capacity :]
            self.n_added += len(new)

    def draw_rows(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> Any:
        return stacked([self.rows[i] for i in rng.integers(len(self), size=n_batches * batch_size)])

    def get_state(self) -> dict[str, Any]:
        return {'rows': self.rows, 'n_added': self.n_added}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rows, self.n_added = state['rows'], state['n_added']


class RankedStore(ListStore):
    """Samples only the row of the highest priority, and can show its rows. It must never fill up."""

    priority_exponent = 1.0

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.priorities = np.full(capacity, np.inf)

    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> et.ReplaySample:
        keys = np.full(n_batches * batch_size, self.priorities[: len(self)].argmax())
        return et.neutral_sample(stacked([self.rows[key] for key in keys]), keys)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self.priorities[keys] = priorities

    def snapshot(self, max_rows: int, since: int) -> tuple[int, Iterator[Any]]:
        return self.n_added, (stacked([row]) for row in self.rows[since:])


def roles(
    plain: ListStore, ranked: RankedStore
) -> tuple[et.ReplayStore, et.PrioritizedStore, et.ScannableStore]:
    return plain, ranked, ranked
