"""The JAX back end."""

from episodic_trainer.networks.backends.jax.backend import JaxBackend
from episodic_trainer.networks.backends.jax.endings import note_logits_in_keras

BACKEND = JaxBackend
note_logits_in_keras()
