"""Keras, imported on first use, so that gin can check a config without waiting for TensorFlow."""

from typing import Any, TypeAlias

from episodic_trainer.support.imports import LazyModule

keras: Any = LazyModule('keras')
own_layers: Any = LazyModule('episodic_trainer.networks.models.layers')

Tensor: TypeAlias = Any
"""A symbolic Keras tensor while a model is built, and a TensorFlow tensor while it runs."""
