"""Blocks of rows, one row per step."""

from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.pytree import PyTree

Rows: TypeAlias = dict[str, PyTree]
"""Consecutive rows: pytrees of `[N, ...]` under the roles that `columns` lists. Flags are booleans.

'row' numbers them for messages. 'blank' may map roles to the rows in which they have no value.
"""

END_FLAGS = ('terminated', 'truncated', 'end')


def ended(rows: Rows) -> np.ndarray:
    """Returns `[N]` booleans: whether a row has any end flag set."""
    flags = np.zeros(len(rows['row']), bool)
    for role in rows.keys() & END_FLAGS:
        flags |= rows[role]
    return flags


def size_in_bytes(rows: Rows) -> int:
    return sum(leaf.nbytes for leaf in pytree.leaves(rows))


def differing_rows(first: PyTree, second: PyTree, *, exact: bool = False) -> np.ndarray:
    """Returns `[N]` booleans: where two pytrees of `[N, ...]` differ. NaN equals NaN.

    Unless `exact` is set, floats may differ by float32 rounding.
    """
    differing: Any = np.False_
    for ours, theirs in zip(pytree.leaves(first), pytree.leaves(second), strict=True):
        same = ours == theirs
        if not same.all() and 'f' in (ours.dtype.kind, theirs.dtype.kind):
            same |= np.isnan(ours) & np.isnan(theirs)
            if not exact:
                with np.errstate(all='ignore'):
                    same |= np.isclose(ours, theirs)
        differing = differing | ~same.all(axis=tuple(range(1, same.ndim)))
    return differing


def breaks(observations: PyTree, following: PyTree, *, exact: bool = False) -> np.ndarray:
    """Returns `[N - 1]` booleans: where a row's next observation is not the observation of the row after."""
    expected = pytree.take(following, slice(-1))
    return differing_rows(expected, pytree.take(observations, slice(1, None)), exact=exact)
