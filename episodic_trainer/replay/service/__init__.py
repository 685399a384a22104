"""The replay buffer as a service, which many processes share."""

from episodic_trainer.support.old_paths import moved_names

__getattr__ = moved_names(__name__)
