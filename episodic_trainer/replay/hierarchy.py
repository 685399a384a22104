"""The hierarchy of buckets: their names, their table, and how likely each leaf is."""

import enum
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.replay.kernels.fields import COUNT, LINK, N_FIELDS, PARENT, STAMP
from episodic_trainer.replay.storage import with_room

BucketPath = tuple[Hashable, ...]

PLAIN_KEYS = frozenset({bool, int, str})
"""Types of key that need no `bucket_key`."""


def bucket_key(key: Any, what: str) -> Hashable:
    """Returns `key` as a plain Python value, so that equal keys share a bucket and can be saved."""
    if isinstance(key, np.generic | np.ndarray):
        key = key.tolist()
    if isinstance(key, list | tuple):
        return tuple(bucket_key(part, what) for part in key)
    if isinstance(key, enum.Enum):
        return bucket_key(key.value, what)
    if key is not None and not isinstance(key, bool | int | float | str | bytes):
        raise UsageError(f'{what} is {key!r}, but a bucket key is a number, a string or a tuple of them.')
    if key != key:
        raise UsageError(
            f'{what} is NaN, which equals nothing and so cannot name a bucket. Use None or a word.'
        )
    return key


class Hierarchy:
    """The tree of buckets. One exists only while there are rows beneath it, and its number is then reused.

    Attributes:
        nodes: By number, the columns of `kernels.fields`.
        paths: By number, a bucket's keys.
        born: By number, when a leaf was made, from 1; for any other bucket 0.
    """

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.nodes = np.zeros((1, N_FIELDS), np.int64)
        self.paths: list[BucketPath] = [()]
        self.born = np.full(1, not depth, np.int64)
        self._numbers: dict[BucketPath, int] = {(): 0}
        self._n_children = np.zeros(1, np.int64)
        self._spare_numbers: list[int] = []
        self._clock = 0

    def bucket(self, path: BucketPath, born: int = 0) -> int:
        """Returns the number of the bucket at `path`, making it if need be. It must then be given rows."""
        if (number := self._numbers.get(path)) is not None:
            return number
        parent = self.bucket(path[:-1])
        if not self._spare_numbers:
            size = len(self.paths) + 1
            self.nodes, self._n_children, self.born = (
                with_room(array, size) for array in (self.nodes, self._n_children, self.born)
            )
            self._spare_numbers.append(len(self.paths))
            self.paths.append(())
        number = self._spare_numbers.pop()
        self.paths[number] = path = (*self.paths[parent], path[-1])
        self._numbers[path] = number
        self.nodes[number, PARENT] = parent
        self._n_children[parent] += 1
        if len(path) == self.depth:
            self._note_birth(number, born)
        return number

    def _note_birth(self, leaf: int, born: int = 0) -> None:
        self.born[leaf] = born = born or self._clock + 1
        self._clock = max(self._clock, born)
        vars(self).pop('odds', None)

    def prune(self, leaf: int) -> None:
        """Forgets an emptied leaf and those that it links, and their ancestors as far as they are empty."""
        vars(self).pop('odds', None)
        while node := leaf:
            leaf = self.nodes.item(node, LINK)
            if self.nodes.item(node, COUNT):  # The rows that emptied it went into it.
                self._note_birth(node)
                continue
            while node and not self._n_children.item(node):
                del self._numbers[self.paths[node]]
                self.paths[node], self.born[node] = (), 0
                self._spare_numbers.append(node)
                node = self.nodes.item(node, PARENT)
                self._n_children[node] -= 1

    def leaves(self) -> np.ndarray:
        """Returns the leaves' numbers, in an order in which adding them afresh keeps every tie as it is."""
        nodes = leaves = np.flatnonzero(self.born * self.nodes[:, COUNT])
        ranks = [leaves]
        for _ in range(self.depth):
            ranks += [self.nodes[nodes, STAMP], self.nodes[nodes, COUNT]]
            nodes = self.nodes[nodes, PARENT]
        return leaves[np.lexsort(ranks)]

    @functools.cached_property
    def odds(self) -> tuple[np.ndarray, np.ndarray]:
        """The leaves from likeliest to rarest, and the straight pieces of the map from [0, 1) to their ranks.

        Leaves have few distinct probabilities, so there are few pieces however many leaves there are.
        """
        nodes = leaves = np.flatnonzero(self.born)
        rarity = np.ones(len(leaves))
        for _ in range(self.depth):
            nodes = self.nodes[nodes, PARENT]
            rarity *= self._n_children[nodes]
        leaves = leaves[np.lexsort([self.born[leaves], rarity])]  # Unlike numbers, births survive saving.
        rarities, sizes = np.unique(rarity, return_counts=True)
        shares, ranks = (np.append(0.0, np.cumsum(each)) for each in (sizes / rarities, sizes))
        pieces = np.stack([shares[:-1], ranks[:-1], sizes / np.diff(shares)], 1)
        return np.append(leaves, leaves[-1]), pieces  # Rounding may reach one past the last rank.
