"""Whose side a value is from. A reward is the mover's, and a value is that of the player to move."""

from collections.abc import Set
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError

PLAYER_REWARDS = 'player_rewards'
"""The key of an info that gives every player's reward for the step, as `[P]` numbers; zeros after a reset.

With it, `info['player']` counts from 0, and a value has P elements: the mover's, the next player's and so on.
"""


def signed_discount(discount: Any, player: Any, next_player: Any) -> Any:
    """Returns `discount`, negated where the players differ. It takes scalars or arrays.

    With it, `reward + discount * next_value` is from the side of `player`, in a game or a task for one.
    """
    return discount * (1.0 - 2.0 * (player != next_player))


def check_players(players: Set[Any], source: str) -> None:
    """Refuses players among whom one's gain is not the other's loss. `None` is the player of a solo task."""
    if len(players) > (1 if None in players else 2):
        raise UsageError(
            f"{source} names the players {sorted(players, key=str)}, but values from the mover's side need "
            'one player, or two of zero sum who are named at every step. For any other game, count the '
            f"players from 0 and give every player's reward for a step as info['{PLAYER_REWARDS}']. If they "
            'share one reward, name them under another key.'
        )


def check_player_rewards(table: np.ndarray, players: Any, rewards: Any, source: str) -> None:
    """Checks every player's `[T, P]` rewards against the `[T]` movers and their own `[T]` rewards."""
    if table.ndim != 2 or len(table) != len(rewards):
        raise UsageError(
            f"{source}['{PLAYER_REWARDS}'] must have a number for each player at each of the {len(rewards)} "
            f'steps, but it has shape {table.shape}.'
        )
    own = table[np.arange(len(table)), player_indices(players, table.shape[1], source)]
    if len(wrong := np.flatnonzero(~np.isclose(own, rewards, equal_nan=True))):
        step = wrong[0]
        raise UsageError(
            f"Step {step} has the reward {rewards[step]:g}, but {source}['{PLAYER_REWARDS}'] gives its mover "
            f"{own[step]:g}. The reward must be the mover's own, so whatever changes one must change both."
        )


def player_indices(players: Any, n_players: int, source: str) -> np.ndarray:
    """Returns the players of a game with `PLAYER_REWARDS` as integers, which must count from 0."""
    named = set(np.ravel(players).tolist())
    if not named.issubset(range(n_players)):
        raise UsageError(
            f"With '{PLAYER_REWARDS}' for {n_players} players, {source}['player'] must name the mover by a "
            f'number from 0 to {n_players - 1}, but it gives {sorted(named, key=str)}.'
        )
    return np.asarray(players, np.int64)


def from_seat(values: np.ndarray, seat: Any) -> np.ndarray:
    """Turns each row of `[..., P]` values so that its element `seat` comes first. `-seat` turns it back.

    With the mover as `seat`, it takes numbers in the players' own order to the order of a value.
    """
    n_players = values.shape[-1]
    order = (np.expand_dims(seat, -1) + np.arange(n_players)) % n_players
    return np.take_along_axis(values, np.broadcast_to(order, values.shape), -1)


def mover(info: dict[str, Any], seen: set[Any]) -> Any:
    """Returns the player to move, or `None`, and checks them against those that a search has `seen`."""
    player = info.get('player')
    if isinstance(player, (np.ndarray, np.generic)):
        player = player.item()
    if player not in seen:
        seen.add(player)
        check_players(seen, "info['player']")
    return player
