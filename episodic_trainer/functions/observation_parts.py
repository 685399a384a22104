"""Reading and replacing a part of stacked observations."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree

Part: TypeAlias = str | int | Sequence[int]
"""A key of a dict, or indices on an array's last axis."""


def get_part(observations: PyTree, part: Part | None) -> np.ndarray:
    """Returns that part of `observations`; for `None`, the whole."""
    try:
        return np.asarray(observations[_index(part)])
    except (KeyError, IndexError, TypeError):
        shapes = {path: leaf.shape[1:] for path, leaf in pytree.named_leaves(observations).items()}
        raise UsageError(
            f'There is no part {part!r} in observations of shape {shapes.get("", shapes)}. A part, such as '
            "hindsight's achieved and goal, is a key of a dict, or indices on an array's last axis."
        ) from None


def with_part(observations: PyTree, part: Part, value: np.ndarray) -> PyTree:
    """Returns a copy of `observations` in which that part is `value` in every row."""
    changed = pytree.tree_map(np.array, observations)
    index = _index(part)
    changed[index] = np.broadcast_to(value, changed[index].shape).astype(changed[index].dtype)
    return changed


def _index(part: Part | None) -> Any:
    return part if isinstance(part, str) else ... if part is None else (..., part)
