"""The games by name. Their classes are imported late, because defining an environment imports Gymnasium."""

from typing import Any

from episodic_trainer.config.registry import configurable


@configurable
def in_a_row_env(
    *, rows: int = 3, columns: int = 3, length: int = 3, gravity: bool = False, render_mode: str | None = None
) -> Any:
    """Returns a game won by `length` stones in a line. The defaults are tic-tac-toe.

    An observation is `[rows, columns, 2]` float32: the mover's stones, then the opponent's. The winning
    move earns 1.

    Args:
        rows, columns: The board's size. Row 0 is the top.
        length: How many stones win.
        gravity: If true, an action is a column, down which the stone falls: Connect Four is 6 rows, 7
            columns and length 4. Otherwise it is `row * columns + column`.
        render_mode: 'ansi' or 'rgb_array'.
    """
    from episodic_trainer.envs.games.in_a_row import InARowEnv

    return InARowEnv(rows, columns, length, gravity, render_mode)


@configurable
def open_spiel_env(game: Any, *, render_mode: str | None = None) -> Any:
    """Returns an OpenSpiel game of turns and perfect information, for one player or two of zero sum.

    The observation is the game's tensor for the mover: `[H, W, C]` if it has planes, and otherwise flat.
    With two players, one more plane or element says who moves. Chance moves are drawn within `reset` and
    `step`, from `np_random`. The attribute `state` is the `pyspiel.State`.

    Args:
        game: A name with any parameters, such as 'go(board_size=5)', or a `pyspiel.Game`.
        render_mode: 'ansi'.
    """
    from episodic_trainer.envs.games.open_spiel import OpenSpielEnv

    return OpenSpielEnv(game, render_mode)
