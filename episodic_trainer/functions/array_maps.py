"""Ways to change every row of a batch alike. Axes count within a row, without the batch axis."""

import math
from collections.abc import Sequence

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError

LAYOUTS = ('grid', 'planes', 'flat', 'moves')

DIRECTIONS = {'up': (0, 1), 'right': (1, 2), 'down': (2, 1), 'left': (1, 0)}
"""Where each move leads from the centre of a 3 × 3 board, as (row, column)."""


@configurable
def flip(array: np.ndarray, axis: int = -1) -> np.ndarray:
    """Returns the rows, each reversed along an axis.

    Args:
        array: `[B, ...]` rows.
        axis: The axis to reverse, counted within a row: 0 is the first after the batch axis.
    """
    return np.flip(array, _batched(array, axis))


@configurable
def negate(array: np.ndarray) -> np.ndarray:
    """Returns `array` with every sign changed: the mirror image of signed positions, speeds and forces."""
    if np.asarray(array).dtype.kind not in 'if':
        raise UsageError(f'negate needs signed numbers, but got {np.asarray(array).dtype}.')
    return np.negative(array)


@configurable
def rotate(array: np.ndarray, turns: int = 1, axes: Sequence[int] = (0, 1)) -> np.ndarray:
    """Returns the rows, each rotated by quarter turns.

    Args:
        array: `[B, ...]` rows.
        turns: The number of quarter turns. They are anticlockwise if `axes` are a board's rows and columns.
        axes: The two axes to rotate, counted within a row: 0 is the first after the batch axis.
    """
    first, second = (_batched(array, axis) for axis in axes)
    return np.rot90(array, turns, (first, second))


@configurable
def permute(array: np.ndarray, order: Sequence[int], axis: int = -1) -> np.ndarray:
    """Returns the rows, each reordered along an axis.

    Args:
        array: `[B, ...]` rows.
        order: A permutation of that axis's indices. Element i of the result is element `order[i]` of the row.
        axis: The axis to reorder, counted within a row: 0 is the first after the batch axis.
    """
    axis = _batched(array, axis)
    size = np.shape(array)[axis]
    if sorted(order) != list(range(size)):
        raise UsageError(
            f'order must hold each of 0 to {size - 1} once, for rows of shape {np.shape(array)[1:]}, but it '
            f'is {order}.'
        )
    return np.take(array, order, axis)


def move_square(
    array: np.ndarray, layout: str, turns: int, mirrored: bool, directions: Sequence[str]
) -> np.ndarray:
    """Mirrors a square board left to right if asked, and then turns it. `layout` is one of `LAYOUTS`."""

    def move(boards: np.ndarray, axes: tuple[int, int] = (-2, -1)) -> np.ndarray:
        return np.rot90(np.flip(boards, axes[1]) if mirrored else boards, turns, axes)

    shape = array.shape[1:]
    width = shape[-1] if shape else 0
    side = math.isqrt(width)
    if layout == 'grid' and len(shape) >= 2 and shape[0] == shape[1]:
        return move(array, (1, 2))
    if layout == 'planes' and len(shape) >= 2 and shape[-2] == shape[-1]:
        return move(array)
    if layout == 'flat' and width and width - side**2 <= 1:
        order = np.arange(width)
        order[: side**2] = move(np.arange(side**2).reshape(side, side)).ravel()
        return array[..., order]
    if layout == 'moves' and width == len(directions):
        places = tuple(np.transpose([DIRECTIONS[name] for name in directions]))
        board = np.zeros((3, 3), int)
        board[places] = range(width)
        return array[..., move(board)[places]]
    raise UsageError(
        f"rows of shape {shape} do not have the layout {layout!r}: 'grid' is [S, S, ...], 'planes' is "
        "[..., S, S], 'flat' is [..., S * S] or [..., S * S + 1], and 'moves' is [..., 4]."
    )


def _batched(array: np.ndarray, axis: int) -> int:
    """Returns where a row's axis is in the batch."""
    rank = np.ndim(array) - 1
    if not -rank <= axis < rank:
        raise UsageError(
            f'rows of shape {np.shape(array)[1:]} have no axis {axis}. Axes count without the batch axis.'
        )
    return axis % rank + 1
