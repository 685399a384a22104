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
        rows: The board's height. Row 0 is the top.
        columns: The board's width.
        length: How many stones in a line win.
        gravity: If true, an action is a column, down which the stone falls: Connect Four is 6 rows, 7 columns
            and length 4. Otherwise it is `row * columns + column`.
        render_mode: 'ansi' for text, 'rgb_array' for pictures, or `None` for no rendering.
    """
    from episodic_trainer.envs.games.in_a_row import InARowEnv

    return InARowEnv(rows, columns, length, gravity, render_mode)


@configurable
def open_spiel_env(
    game: Any, *, board: bool = False, egocentric: bool = False, render_mode: str | None = None
) -> Any:
    """Returns an OpenSpiel game of turns and perfect information.

    The observation is the game's tensor for the mover: `[H, W, C]` if it has three axes, and otherwise flat.
    With two players, one more plane or element says who moves, and with more there is one for each player.
    More than two, or two who are not of zero sum, get `info['player_rewards']`. Chance moves are sampled
    within `reset` and `step`, from `np_random`. The attribute `state` is the `pyspiel.State`.

    Args:
        game: A name with any parameters, such as 'go(board_size=5)', or a `pyspiel.Game`.
        board: Whether to make the observation `[rows, columns, C]` in games whose tensor hides the board,
            such as 'gomoku', 'catch' and '2048'. A game with no such board raises an error.
        egocentric: Whether to show the board with the mover's stones always in the same plane, and no plane
            for who moves. It is for games of placed stones, such as 'connect_four' and 'go'; others raise an
            error.
        render_mode: 'ansi' for text, or `None` for no rendering.
    """
    from episodic_trainer.envs.games.open_spiel import OpenSpielEnv

    return OpenSpielEnv(game, render_mode, board, egocentric)


@configurable
def pettingzoo_env(
    game: Any,
    *,
    player_rewards: bool = False,
    kwargs: dict[str, Any] | None = None,
    render_mode: str | None = None,
) -> Any:
    """Returns a PettingZoo game of turns, whose agents have the same spaces.

    The observation is the mover's. Its 'action_mask' moves into the info. If only the key 'observation' is
    left, its value becomes the observation. Players count in the order of `possible_agents`, and those who
    drop out are skipped. A planner sees any hidden information. The attribute `game` is the `AECEnv`.

    Args:
        game: A registered name, such as 'connect_four_v3' or 'classic/chess_v6', or a function that makes an
            `AECEnv`.
        player_rewards: Whether a game for two gives `info['player_rewards']`. Without that, it must be
            zero-sum. With more players it is always given.
        kwargs: Arguments of the game's constructor.
        render_mode: One of the game's own, such as 'rgb_array'.
    """
    from episodic_trainer.envs.games.petting_zoo import PettingZooEnv

    options = dict(kwargs or {}) | ({} if render_mode is None else {'render_mode': render_mode})
    return PettingZooEnv(game, options, player_rewards)
