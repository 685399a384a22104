"""What every game says about moves."""

from episodic_trainer.core.errors import UsageError


def illegal_move(action: int, legal: list[int]) -> UsageError:
    """Returns the refusal of a move."""
    return UsageError(
        f'Action {action} is not among the legal moves, {legal!s:.200}. '
        "Choose by info['action_mask'], and reset once the game is over."
    )
