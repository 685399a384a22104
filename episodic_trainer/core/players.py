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
            'one player, or two of zero sum who are named at every step. If they share one reward, name them '
            'under another key. Otherwise write an agent or a target function for this game.'
        )


def mover(info: dict[str, Any], seen: set[Any]) -> Any:
    """Returns the player to move, or `None`, and checks them against those that a search has `seen`."""
    player = info.get('player')
    if isinstance(player, (np.ndarray, np.generic)):
        player = player.item()
    if player not in seen:
        seen.add(player)
        check_players(seen, "info['player']")
    return player
