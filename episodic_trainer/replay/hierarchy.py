"""The hierarchy of buckets: how many rows each holds, which to draw from, and which to evict from."""

import bisect
import collections
import enum
import itertools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.replay.storage import with_room

BucketPath = tuple[Hashable, ...]
Losses = dict['Bucket', int]
"""How many of its oldest rows each leaf gives up."""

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


class Bucket:
    """A node of the hierarchy, which exists only while there are rows beneath it. This class is a leaf.

    Attributes:
        number: Its index in the arrays that describe buckets. Numbers are reused.
        count: The rows beneath it.
    """

    __slots__ = ('count', 'key', 'number', 'parent')

    def __init__(self, key: Hashable, parent: 'Branch | None', number: int) -> None:
        self.key, self.parent, self.number, self.count = key, parent, number, 0

    @property
    def path(self) -> BucketPath:
        return () if self.parent is None else (*self.parent.path, self.key)

    def leaves(self) -> Iterator['Bucket']:
        """Yields the leaves beneath, in an order in which adding them afresh keeps every tie as it is."""
        if self.count:
            yield self

    def change_count(self, change: int) -> None:
        """Counts `change` more rows here and in every ancestor."""
        node = self
        while node.parent is not None:
            node.parent.rank(node, node.count + change)
            node = node.parent
        node.count += change

    def admit(self, n: int, losses: Losses) -> int:
        """Counts `n` rows into a full buffer, as if each in turn evicted one through the fullest children.

        At each level, rows evict from the fuller siblings until there are none, and then from within.

        Returns:
            How many of them evict a row from outside this bucket. Those evictions are put in `losses`.
        """
        if (parent := self.parent) is None:
            return 0
        gained = parent.admit(n, losses)
        count = self.count + gained
        if gained == n or not parent.counts or count >= parent.counts[-1]:
            parent.rank(self, count)
            return gained
        parent.rank(self, 0)
        taken, last = parent.level(n - gained, losses, count)
        parent.rank(self, count + taken)
        if gained + taken == n:  # The last eviction came after the last arrival.
            parent.rank(last, last.count)
        return gained + taken

    def shed(self, n: int, losses: Losses) -> None:
        """Shares out, among the leaves beneath, `n` evictions that this bucket's count already shows."""
        losses[self] = n


class Branch(Bucket):
    """A node with children, which it keeps ranked by their counts.

    Attributes:
        children: By key.
        counts: Their distinct counts, in ascending order.
    """

    __slots__ = ('_by_count', 'children', 'counts')

    def __init__(self, key: Hashable, parent: 'Branch | None', number: int) -> None:
        super().__init__(key, parent, number)
        self.children: dict[Hashable, Bucket] = {}
        self.counts: list[int] = []
        self._by_count: dict[int, collections.OrderedDict[Bucket, None]] = {}

    def leaves(self) -> Iterator[Bucket]:
        for count in self.counts:
            for child in self._by_count[count]:
                yield from child.leaves()

    def rank(self, child: Bucket, count: int) -> None:
        """Sets a child's count, and puts it last among its equals."""
        groups, old = self._by_count, child.count
        if old and old == count:
            groups[old].move_to_end(child)
            return
        if old:
            del groups[old][child]
            if not groups[old]:
                del groups[old], self.counts[bisect.bisect_left(self.counts, old)]
        if count:
            if count not in groups:
                groups[count] = collections.OrderedDict()
                bisect.insort(self.counts, count)
            groups[count][child] = None
        child.count = count

    def shed(self, n: int, losses: Losses) -> None:
        self.level(n, losses, -sys.maxsize)

    def level(self, n: int, losses: Losses, rival: int) -> tuple[int, Bucket]:
        """Evicts up to `n` rows, each from the fullest child; of equals, the one that has been so longest.

        It stops once no child holds more than `rival`, a count that gains every row evicted.

        Returns:
            How many rows it evicted, and the child that lost the last.
        """
        shares: Losses = {}
        taken = 0
        while taken < n and self.counts and (lead := self.counts[-1] - rival - taken) > 0:
            top, below = self.counts[-1], self.counts[-2] if len(self.counts) > 1 else 0
            fullest = self._by_count[top]
            # They lose a row each in turn: for whole rounds if there is room, or else for part of one.
            rounds = min((n - taken) // len(fullest), top - below, (lead + 1) // (len(fullest) + 1)) or 1
            for child in list(itertools.islice(fullest, min(n - taken, lead))):
                self.rank(child, top - rounds)
                shares[child] = shares.get(child, 0) + rounds
                taken += rounds
        for loser, share in shares.items():
            loser.shed(share, losses)
        return taken, child


class Hierarchy:
    """The tree of buckets, mirrored in arrays so that drawing leaves needs no Python loop over them."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.root = (Branch if depth else Bucket)(None, None, 0)
        self._spare_numbers: list[int] = []
        self._n_numbers = 1
        self._parent = np.zeros(1, np.int64)
        self._n_children = np.zeros(1, np.int64)
        self.born = np.zeros(1, np.int64)  # For a leaf, when it was made, from 1; otherwise 0.
        self._clock = 0
        self._odds: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def leaf(self, path: Sequence[Hashable], born: int | None = None) -> Bucket:
        """Returns the leaf at `path`, making it if need be. The caller must then give it rows."""
        node: Any = self.root
        for key in path:
            node = node.children.get(key) or self._make(node, key)
        if not self.born[node.number]:
            self.born[node.number] = born or self._clock + 1
            self._clock = max(self._clock, int(self.born[node.number]))
            self._odds = None
        return node

    def _make(self, parent: Branch, key: Hashable) -> Bucket:
        if not self._spare_numbers:
            self._spare_numbers.append(self._n_numbers)
            self._n_numbers += 1
            self._parent, self._n_children, self.born = (
                with_room(array, self._n_numbers) for array in (self._parent, self._n_children, self.born)
            )
        kind = Branch if len(parent.path) + 1 < self.depth else Bucket
        child = parent.children[key] = kind(key, parent, self._spare_numbers.pop())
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

    def sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Returns the numbers of `n` leaves, each reached by a uniform choice at every level."""
        if self._odds is None:
            self._odds = self._tabulate_odds()
        leaves, shares, ranks = self._odds
        if len(leaves) == 2:
            return leaves[:1].repeat(n)
        return leaves[np.interp(rng.random(n), shares, ranks).astype(np.int64)]

    def _tabulate_odds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the leaves from likeliest to rarest, and the corners of the map from [0, 1) to their ranks.

        Leaves have few distinct probabilities, so that map has few straight pieces however many they are.
        """
        nodes = leaves = np.flatnonzero(self.born)
        rarity = np.ones(len(leaves))
        for _ in range(self.depth):
            nodes = self._parent[nodes]
            rarity *= self._n_children[nodes]
        leaves = leaves[np.lexsort([self.born[leaves], rarity])]  # Unlike numbers, births survive saving.
        rarities, sizes = np.unique(rarity, return_counts=True)
        shares, ranks = (np.append(0.0, np.cumsum(each)) for each in (sizes / rarities, sizes))
        return np.append(leaves, leaves[-1]), shares, ranks  # Rounding may reach one past the last rank.
