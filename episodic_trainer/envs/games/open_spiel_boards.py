"""Where the board is in the observation tensors of OpenSpiel's games, which do not always say."""

from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError


def _planes(cells: np.ndarray, n_planes: int, rows: int, columns: int) -> np.ndarray:
    """Reads the start of a tensor as one plane after another."""
    return cells.ravel()[: n_planes * rows * columns].reshape(n_planes, rows, columns).transpose(1, 2, 0)


def _dots_and_boxes(cells: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    """Its axes are the owner, the dot, and the two lines and the box that begin there."""
    return cells.transpose(1, 0, 2).reshape(options['num_rows'] + 1, options['num_cols'] + 1, -1)


def _gomoku(cells: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    """A board of more than two dimensions has the others among its planes."""
    return _planes(cells, cells.size // options['size'] ** 2, options['size'], options['size'])


def _ultimate_tic_tac_toe(cells: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    """Each plane is nine small boards, one after another."""
    return cells[:243].reshape(3, 3, 3, 3, 3).transpose(1, 3, 2, 4, 0).reshape(9, 9, 3)


_BOARDS: dict[str, Callable[[np.ndarray, dict[str, Any]], np.ndarray]] = {
    '2048': lambda cells, options: cells[..., None],
    'banqi': lambda cells, options: _planes(cells, 16, 4, 8),
    'catch': lambda cells, options: cells[..., None],
    'cliff_walking': lambda cells, options: cells[..., None],
    'dots_and_boxes': _dots_and_boxes,
    'einstein_wurfelt_nicht': lambda cells, options: _planes(cells, 12, 5, 5).swapaxes(0, 1),
    'gomoku': _gomoku,
    'hex': lambda cells, options: _planes(cells, len(cells), options['num_rows'], options['num_cols']),
    'ultimate_tic_tac_toe': _ultimate_tic_tac_toe,
}
"""From the indices of a tensor's elements, in its own shape, and the game's parameters to `[H, W, C]`."""

_STONES = {
    'connect_four': [0, 1],
    'go': [0, 1],
    'gomoku': [0, 1],
    'mnk': [1, 2],
    'tic_tac_toe': [1, 2],
    'ultimate_tic_tac_toe': [1, 2],
}
"""The planes of the two players' stones, in games where the colours alone tell the sides apart."""


def best_view(game: Any) -> dict[str, bool]:
    """Returns the options of `open_spiel_env` that show a game as a board and from the mover's side."""
    kind = game.get_type()
    has_planes = kind.provides_observation_tensor and len(game.observation_tensor_shape()) == 3
    options = {'board': has_planes or kind.short_name in _BOARDS, 'egocentric': bool(_stone_planes(game))}
    return {name: True for name, holds in options.items() if holds}


def _stone_planes(game: Any) -> list[int]:
    options = game.get_parameters()
    is_usual = options.get('dims', 2) == 2 and not options.get('egocentric_obs_tensor')
    return _STONES.get(game.get_type().short_name, []) if is_usual else []


def from_second_side(game: Any, order: np.ndarray) -> np.ndarray:
    """Returns a board's `observation_order` with the players' stones exchanged."""
    if not (planes := _stone_planes(game)):
        raise UsageError(
            f"No view from the mover's side is known for '{game}', only for the usual forms of "
            f'{", ".join(_STONES)}. Leave out egocentric=True.'
        )
    exchanged = order.copy()
    exchanged[..., planes] = order[..., planes[::-1]]
    return exchanged


def observation_order(game: Any, planes_first: bool, board: bool) -> np.ndarray:
    """Returns an array shaped like an observation, of the indices of its elements in the flat tensor.

    Args:
        game: A `pyspiel.Game`.
        planes_first: Whether a tensor with three axes is `[C, H, W]`.
        board: Whether it must be `[rows, columns, C]`. What belongs to no cell then fills a plane.
    """
    name = game.get_type().short_name
    cells = np.arange(game.observation_tensor_size()).reshape(game.observation_tensor_shape())
    if board and name in _BOARDS:
        planes = _BOARDS[name](cells, game.get_parameters())
        rest = np.setdiff1d(cells, planes)
        return np.concatenate([planes, np.broadcast_to(rest, planes.shape[:2] + rest.shape)], -1)
    if cells.ndim == 3:
        return cells.transpose(1, 2, 0) if planes_first else cells
    if board:
        raise UsageError(
            f"No board of rows and columns is known in the tensor of '{name}', whose shape is {cells.shape}. "
            'Leave out board=True, and use a model for flat inputs, such as mlp.'
        )
    return cells.ravel()
