"""Pictures of the puzzles, drawn with NumPy alone."""

import numpy as np

_FRAME, _PAPER = (62, 68, 82), (255, 255, 255)
_HOME, _AWAY = (150, 210, 170), (238, 226, 200)
_STICKERS = ((245, 245, 245), (200, 45, 50), (40, 160, 85), (250, 215, 50), (250, 135, 35), (45, 100, 205))
_NET = ((0, 1), (1, 2), (1, 1), (2, 1), (1, 0), (1, 3))  # Where U, R, F, D, L and B lie, unfolded.
_DIGITS = (
    '75557',
    '26227',
    '71747',
    '71717',
    '55711',
    '74717',
    '74757',
    '71111',
    '75757',
    '75717',
)  # By rows.
_DOT, _GAP, _STICKER = 4, 2, 24  # In pixels.


def draw_tiles(board: np.ndarray) -> np.ndarray:
    """Returns a uint8 picture of a sliding puzzle. Tiles that are in their places are green."""
    side = _DOT * (4 * max(2, len(str(board.size - 1))) + 5)
    picture = np.full((len(board) * side, board.shape[1] * side, 3), _FRAME, np.uint8)
    for place, (row, column) in enumerate(np.ndindex(board.shape)):
        if tile := int(board[row, column]):
            square = _square(picture, row, column, side)
            square[:] = _HOME if tile == place else _AWAY
            ink = _number(tile)
            top, left = (len(square) - np.array(ink.shape)) // 2
            square[top : top + ink.shape[0], left : left + ink.shape[1]][ink] = _FRAME
    return picture


def _number(number: int) -> np.ndarray:
    rows = np.array([[*map(int, _DIGITS[int(digit)])] for digit in str(number)]).T
    dots = (rows[..., None] & (8, 4, 2, 1) > 0).reshape(len(rows), -1)[:, 1:]
    return dots.repeat(_DOT, 0).repeat(_DOT, 1)


def unfolded(stickers: np.ndarray) -> np.ndarray:
    """Returns a cube's colours as a `[9, 12]` cross, with −1 around it."""
    net = np.full((9, 12), -1)
    for face, (row, column) in zip(stickers.reshape(6, 3, 3), _NET, strict=True):
        net[3 * row : 3 * row + 3, 3 * column : 3 * column + 3] = face
    return net


def draw_cube(stickers: np.ndarray) -> np.ndarray:
    """Returns a uint8 picture of a cube, unfolded."""
    net = unfolded(stickers)
    picture = np.where(net[..., None] < 0, _PAPER, _FRAME).astype(np.uint8)
    picture = picture.repeat(_STICKER, 0).repeat(_STICKER, 1)
    for row, column in np.argwhere(net >= 0):
        _square(picture, row, column, _STICKER)[:] = _STICKERS[net[row, column]]
    return picture


def _square(picture: np.ndarray, row: int, column: int, side: int) -> np.ndarray:
    """Returns a view of one square of a grid, without its border."""
    return picture[row * side :, column * side :][_GAP : side - _GAP, _GAP : side - _GAP]
