"""The JAX back end."""

from episodic_trainer.networks.backends.jax.backend import JaxBackend
from episodic_trainer.networks.backends.jax.endings import note_logits_in_keras
from episodic_trainer.networks.keras_private import leave_tensorflow_unimported

BACKEND = JaxBackend
note_logits_in_keras()
leave_tensorflow_unimported()
