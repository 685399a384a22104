"""Games as environments, in which one agent plays every side.

The observation is for the player to move, whom `info['player']` names, `info['action_mask']` gives the
legal moves, and a reward goes to the player who has just moved. Unless there is one player, or two of zero
sum, `info['player_rewards']` gives everyone's reward too.
"""

from episodic_trainer.core.errors import UsageError
from episodic_trainer.support.old_paths import moved_names

__getattr__ = moved_names(__name__)


def illegal_move(action: int, legal: list[int]) -> UsageError:
    """Returns the refusal of a move."""
    return UsageError(
        f'Action {action} is not among the legal moves, {legal!s:.200}. '
        "Choose by info['action_mask'], and reset once the game is over."
    )
