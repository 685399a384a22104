"""Ready-made models, and any model brought to one form."""

from episodic_trainer.support.old_paths import moved_names

__getattr__ = moved_names(__name__)
