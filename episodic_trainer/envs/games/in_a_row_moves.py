"""The moves of `in_a_row_env`, compiled for many boards at once. Importing this module imports Numba."""

import numpy as np

from episodic_trainer.support.compiled import compiled, inner


@compiled
def play(
    boards: np.ndarray,
    actions: np.ndarray,
    length: int,
    gravity: bool,
    following: np.ndarray,
    planes: np.ndarray,
    rewards: np.ndarray,
    ended: np.ndarray,
    legal: np.ndarray,
    players: np.ndarray,
) -> None:
    """Makes a move on each of `[B, rows, columns, 2]` boards, and fills in the last six arrays."""
    size, rows, columns, _ = boards.shape
    if len(actions) != size or boards.shape[3] != 2:
        raise ValueError('The states must be [B, rows, columns, 2], with one action for each.')
    for game in range(size):
        before, after = boards[game].flat, following[game].flat
        n_stones = 1
        for cell in range(rows * columns):
            ours, theirs = before[2 * cell], before[2 * cell + 1]
            after[2 * cell], after[2 * cell + 1], n_stones = theirs, ours, n_stones + ours + theirs
        board, (row, column) = following[game], divmod(actions[game], columns)
        if not 0 <= actions[game] < legal.shape[1] or not _is_empty(board, row, column):
            raise ValueError('An action is not among the legal moves.')
        while gravity and row + 1 < rows and _is_empty(board, row + 1, column):
            row += 1
        board[row, column, 1] = 1
        won = False
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
            run = _run(board, row, column, down, right) + _run(board, row, column, -down, -right)
            won |= run + 1 >= length
        for action in range(legal.shape[1]):
            legal[game, action] = not (won or after[2 * action] or after[2 * action + 1])
        rewards[game], ended[game], players[game] = won, won or n_stones == rows * columns, n_stones % 2
    stones, numbers = following.flat, planes.flat
    for place in range(following.size):
        numbers[place] = stones[place]


@inner
def _is_empty(board: np.ndarray, row: int, column: int) -> bool:
    return not (board[row, column, 0] or board[row, column, 1])


@inner
def _run(board: np.ndarray, row: int, column: int, down: int, right: int) -> int:
    """Counts the last mover's stones that follow a cell in one direction."""
    count, row, column = 0, row + down, column + right
    while 0 <= row < board.shape[0] and 0 <= column < board.shape[1] and board[row, column, 1]:
        count, row, column = count + 1, row + down, column + right
    return count
