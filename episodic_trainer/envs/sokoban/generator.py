"""Random Sokoban levels, made by pulling the boxes off their goals so that each has a solution."""

from collections.abc import Sequence

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.envs.sokoban.level_arrays import BOX, GOAL, N_PLANES, PLAYER, WALL, check_shape

_FLOOR_SHARE = 0.7
_MAX_ROOMS = 1000
_PULLS_PER_BOX = 8


@configurable
def generate_sokoban_level(
    rng: np.random.Generator, shape: Sequence[int] = (8, 8), n_boxes: int = 2
) -> np.ndarray:
    """Returns a random solvable level, in which no box starts on a goal.

    It is `[H, W, 4]` uint8, with planes for walls, boxes, goals and the player.

    Args:
        rng: The source of all the randomness.
        shape: `(H, W)`: the size of the board, its outer walls included.
        n_boxes: The number of boxes, and of goals.
    """
    height, width = check_shape(shape)
    n_boxes = check_count('n_boxes', n_boxes)
    moves = (-width, 1, width, -1)  # Squares are numbered row by row.
    inner = {row * width + column for row in range(1, height - 1) for column in range(1, width - 1)}
    n_floor = max(round(_FLOOR_SHARE * len(inner)), 2 * n_boxes + 1)
    for _ in range(_MAX_ROOMS if n_floor <= len(inner) else 0):
        floor = _dig(rng, inner, n_floor, moves)
        player, *goals = rng.choice(sorted(floor), n_boxes + 1, replace=False).tolist()
        if start := _scramble(rng, floor, goals, player, moves):
            planes = np.zeros((height * width, N_PLANES), np.uint8)
            planes[:, WALL] = 1
            planes[list(floor), WALL] = 0
            planes[start[0], BOX] = planes[goals, GOAL] = planes[start[1], PLAYER] = 1
            return planes.reshape(height, width, N_PLANES)
    raise UsageError(
        f'A board of shape {tuple(shape)} is too small for {n_boxes} box(es). Enlarge it, or use fewer.'
    )


def _dig(rng: np.random.Generator, inner: set[int], n_floor: int, moves: Sequence[int]) -> set[int]:
    """Returns the squares that a random walk visits."""
    square = sorted(inner)[rng.integers(len(inner))]
    floor = {square}
    while True:
        for move in rng.choice(moves, 64).tolist():
            if square + move in inner:
                square += move
                floor.add(square)
            if len(floor) == n_floor:
                return floor


def _scramble(
    rng: np.random.Generator, floor: set[int], goals: list[int], player: int, moves: Sequence[int]
) -> tuple[list[int], int] | None:
    """Pulls boxes at random. Returns the boxes and the player at a moment when all were far from goals."""
    boxes, width = list(goals), moves[2]
    best, best_distance = None, 0
    for _ in range(_PULLS_PER_BOX * len(goals) + 1):
        reachable = _reachable(player, floor.difference(boxes), moves)
        distance = sum(
            abs(box // width - goal // width) + abs(box % width - goal % width)
            for box, goal in zip(boxes, goals, strict=True)
        )
        if distance > best_distance and set(goals).isdisjoint(boxes):
            best, best_distance = (list(boxes), sorted(reachable)[rng.integers(len(reachable))]), distance
        pulls = [
            (index, move)
            for index, box in enumerate(boxes)
            for move in moves
            if box + move in reachable and box + 2 * move in reachable
        ]
        if not pulls:
            break
        index, move = pulls[rng.integers(len(pulls))]
        boxes[index] += move
        player = boxes[index] + move
    return best


def _reachable(start: int, free: set[int], moves: Sequence[int]) -> set[int]:
    found, pending = {start}, [start]
    while pending:
        square = pending.pop()
        for move in moves:
            if square + move in free and square + move not in found:
                found.add(square + move)
                pending.append(square + move)
    return found
