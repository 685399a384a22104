"""The TensorFlow back end."""

from episodic_trainer.networks.backends.tensorflow.backend import TensorFlowBackend

BACKEND = TensorFlowBackend
