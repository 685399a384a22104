"""Sokoban levels as `[H, W, 4]` arrays: checking, padding, and a character for each square."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, check_count

WALL, BOX, GOAL, PLAYER = range(4)
N_PLANES = 4

# The first character of each group is the one that is written.
_SQUARES = {
    ' -_': (),
    '#': (WALL,),
    '$b': (BOX,),
    '.': (GOAL,),
    '*B': (BOX, GOAL),
    '@p': (PLAYER,),
    '+P': (GOAL, PLAYER),
}
_PLANES = np.zeros((128, N_PLANES), np.uint8)
for _characters, _planes in _SQUARES.items():
    _PLANES[list(_characters.encode())] = [plane in _planes for plane in range(N_PLANES)]


def check_level(planes: np.ndarray) -> np.ndarray:
    """Returns a playable level with a wall all around it, or says what is wrong with it."""
    if planes.ndim != 3 or planes.shape[2] != N_PLANES or (planes.astype(bool) != planes).any():
        raise UsageError(f'A level is an [H, W, 4] array of 0 and 1, but this has shape {planes.shape}.')
    planes = planes.astype(np.uint8)
    _, n_boxes, n_goals, n_players = planes.sum((0, 1)).tolist()
    if n_players != 1 or n_boxes != n_goals or not n_boxes:
        raise UsageError(
            f'A level needs one player and as many goals as boxes, but this has {n_players} player(s), '
            f'{n_boxes} box(es) and {n_goals} goal(s). Look for a missing row or a stray character.'
        )
    if (planes[..., WALL] + planes[..., BOX] + planes[..., PLAYER] > 1).any():
        raise UsageError('A square of the level holds more than one of a wall, a box and the player.')
    walls = planes[..., WALL]
    is_walled = walls[0].all() and walls[-1].all() and walls[:, 0].all() and walls[:, -1].all()
    return planes if is_walled else _wall_in(planes)


def _wall_in(planes: np.ndarray) -> np.ndarray:
    """Turns all that the player is walled off from into wall, including boxes that decorate the outside."""
    height, width, _ = planes.shape
    inside = np.zeros((height, width), bool)
    pending = [divmod(int(planes[..., PLAYER].argmax()), width)]
    while pending:
        row, column = pending.pop()
        if not (inside[row, column] or planes[row, column, WALL]):
            if row in (0, height - 1) or column in (0, width - 1):
                raise UsageError(
                    f"The level's wall is open in its row {row + 1}, column {column + 1}. Look for a missing "
                    'row, a stray character, or lost spaces.'
                )
            inside[row, column] = True
            pending += [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
    if (planes[~inside, BOX] != planes[~inside, GOAL]).any():
        raise UsageError('The level has a box or a goal that the player is walled off from.')
    planes[~inside] = _PLANES[ord('#')]
    return planes


def check_shape(shape: Any) -> tuple[int, int]:
    """Returns a board's (H, W)."""
    if not isinstance(shape, list | tuple) or len(shape) != 2:
        raise UsageError(f'shape must be (height, width), but it is {shape!r}.')
    return check_count('The height', shape[0], 3), check_count('The width', shape[1], 3)


def check_fits(size: Sequence[int], shape: Sequence[int], what: str) -> None:
    """Refuses levels of `size` that a board of `shape` cannot hold."""
    if size[0] > shape[0] or size[1] > shape[1]:
        raise UsageError(f'{what} needs a board of shape {tuple(size)}, but the shape is {tuple(shape)}.')


def pad(planes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns a new `[*shape, 4]` array with the level in its middle, and walls elsewhere."""
    height, width, _ = planes.shape
    check_fits((height, width), shape, 'The level')
    padded = np.tile(_PLANES[ord('#')], (*shape, 1))
    top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
    padded[top : top + height, left : left + width] = planes
    return padded


def from_squares(squares: str, height: int, width: int) -> np.ndarray:
    """Returns the checked level whose rows `squares` holds one after another, in .xsb characters."""
    return check_level(_PLANES[np.frombuffer(squares.encode(), np.uint8)].reshape(height, width, N_PLANES))


def as_text(planes: np.ndarray) -> str:
    """Returns a level as .xsb text."""
    characters = {planes: characters[0] for characters, planes in _SQUARES.items()}
    return ''.join(
        ''.join(characters[tuple(np.flatnonzero(square))] for square in row) + '\n' for row in planes
    )
