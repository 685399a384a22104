"""Heads, models, losses and the training step: the only Keras code."""
