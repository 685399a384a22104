"""Sokoban: the environment, its levels and their files."""

from episodic_trainer.support.old_paths import moved_names

__getattr__ = moved_names(__name__)
