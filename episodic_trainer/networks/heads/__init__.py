"""The Keras side of each kind of head."""

from episodic_trainer.support.old_paths import moved_names

__getattr__ = moved_names(__name__)
