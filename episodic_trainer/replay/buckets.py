"""The hierarchy of buckets: how many rows each holds, which to draw from, and which to evict from."""

import collections
import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.data.errors import UsageError
from episodic_trainer.replay.storage import with_room

BucketPath = tuple[Hashable, ...]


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


class Bucket:
    """A node of the hierarchy. It exists only while there are rows beneath it.

    Attributes:
        number: Its index in the arrays that describe buckets. Numbers are reused.
        count: The rows beneath it.
        by_count: Its children by their counts, each group in the order in which they reached that count.
        top: The largest count among its children.
    """

    __slots__ = ('by_count', 'children', 'count', 'key', 'number', 'parent', 'top')

    def __init__(self, key: Hashable, parent: 'Bucket | None', number: int) -> None:
        self.key, self.parent, self.number = key, parent, number
        self.count = self.top = 0
        self.children: dict[Hashable, Bucket] = {}
        self.by_count: dict[int, collections.OrderedDict[Bucket, None]] = {}

    @property
    def path(self) -> BucketPath:
        return () if self.parent is None else (*self.parent.path, self.key)

    def change_count(self, change: int) -> None:
        """Counts `change` more rows here and in every ancestor."""
        node = self
        while (parent := node.parent) is not None:
            groups, old, new = parent.by_count, node.count, node.count + change
            if old:
                del groups[old][node]
                if not groups[old]:
                    del groups[old]
            if new:
                groups.setdefault(new, collections.OrderedDict())[node] = None
            if new >= parent.top or parent.top not in groups:
                parent.top = new if new >= parent.top - 1 else max(groups, default=0)
            node.count, node = new, parent
        node.count += change

    def is_fullest(self) -> bool:
        """Says whether no sibling holds more rows, here and at every level above."""
        return self.parent is None or (self.count == self.parent.top and self.parent.is_fullest())

    def fullest_leaf(self) -> 'Bucket':
        """Descends through the fullest children; of equals, the one that has been so full the longest."""
        node = self
        while node.by_count:
            node = next(iter(node.by_count[node.top]))
        return node

    def leaves(self) -> Iterator['Bucket']:
        """Yields the leaves beneath, in an order in which adding them afresh keeps every tie as it is."""
        if self.count and not self.by_count:
            yield self
        for group in self.by_count.values():
            for child in group:
                yield from child.leaves()


class Hierarchy:
    """The tree of buckets, mirrored in arrays so that drawing leaves needs no Python loop over them."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.root = Bucket(None, None, 0)
        self._spare_numbers: list[int] = []
        self._n_numbers = 1
        self._parent = np.zeros(1, np.int64)
        self._n_children = np.zeros(1, np.int64)
        self.born = np.zeros(1, np.int64)  # For a leaf, when it was made, from 1; otherwise 0.
        self._clock = 0
        self._odds: tuple[np.ndarray, np.ndarray] | None = None

    def leaf(self, path: Sequence[Hashable], born: int | None = None) -> Bucket:
        """Returns the leaf at `path`, making it if need be. The caller must then give it rows."""
        node = self.root
        for key in path:
            node = node.children.get(key) or self._make(node, key)
        if not self.born[node.number]:
            self.born[node.number] = born or self._clock + 1
            self._clock = max(self._clock, int(self.born[node.number]))
            self._odds = None
        return node

    def _make(self, parent: Bucket, key: Hashable) -> Bucket:
        if not self._spare_numbers:
            self._spare_numbers.append(self._n_numbers)
            self._n_numbers += 1
            self._parent, self._n_children, self.born = (
                with_room(array, self._n_numbers) for array in (self._parent, self._n_children, self.born)
            )
        child = parent.children[key] = Bucket(key, parent, self._spare_numbers.pop())
        self._parent[child.number] = parent.number
        self._n_children[parent.number] += 1
        return child

    def prune(self, node: Bucket) -> None:
        """Forgets `node` and its ancestors as far as they are empty."""
        while not node.count and node.parent is not None:
            self.born[node.number] = 0
            self._spare_numbers.append(node.number)
            self._n_children[node.parent.number] -= 1
            self._odds = None
            del node.parent.children[node.key]
            if node.parent.children:
                return
            node = node.parent

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Returns the numbers of `n` leaves, each reached by a uniform choice at every level."""
        if self._odds is None:
            leaves = np.flatnonzero(self.born)
            leaves = leaves[
                np.argsort(self.born[leaves])
            ]  # Unlike their numbers, this order survives saving.
            nodes, probability = leaves, np.ones(len(leaves))
            for _ in range(self.depth):
                nodes = self._parent[nodes]
                probability /= self._n_children[nodes]
            self._odds = leaves, np.cumsum(probability)[:-1]
        leaves, thresholds = self._odds
        return (
            leaves[thresholds.searchsorted(rng.random(n), 'right')] if len(thresholds) else leaves.repeat(n)
        )
