"""Games as environments, in which one agent plays both sides.

The observation is for the player to move, whom `info['player']` names, `info['action_mask']` gives the
legal moves, and a reward goes to the player who has just moved.
"""

from episodic_trainer.support.old_paths import moved_names

__getattr__ = moved_names(__name__)
