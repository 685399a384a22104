"""Pictures of Sokoban positions, drawn with NumPy alone."""

import functools

import numpy as np

from episodic_trainer.envs.sokoban.level_arrays import BOX, GOAL, N_PLANES, PLAYER, WALL

TILE = 24
"""Pixels along a square's side."""


def draw_level(planes: np.ndarray) -> np.ndarray:
    """Returns a `[TILE * H, TILE * W, 3]` uint8 picture of an `[H, W, 4]` position."""
    height, width, _ = planes.shape
    tiles = _tiles()[planes @ (1 << np.arange(N_PLANES))]
    return tiles.swapaxes(1, 2).reshape(height * TILE, width * TILE, 3)


@functools.cache
def _tiles() -> np.ndarray:
    """Returns a tile for each combination of planes, indexed by their bits."""
    y, x = np.abs(np.mgrid[:TILE, :TILE] - (TILE - 1) / 2) / (TILE / 2)
    square, circle = np.maximum(x, y), np.hypot(x, y)
    tiles = np.full((1 << N_PLANES, TILE, TILE, 3), (238, 232, 218), np.uint8)
    for bits, tile in enumerate(tiles):
        has = [bits >> plane & 1 for plane in range(N_PLANES)]
        if has[WALL]:
            tile[:], tile[square < 0.9] = (62, 68, 82), (78, 85, 102)
        if has[PLAYER]:
            tile[circle < 0.75] = (45, 110, 205)
        if has[GOAL]:
            tile[circle < 0.33] = (214, 69, 65)
        if has[BOX]:
            edge, face = ((34, 110, 70), (70, 170, 110)) if has[GOAL] else ((140, 92, 36), (218, 160, 72))
            tile[square < 0.85], tile[square < 0.68] = edge, face
    return tiles
