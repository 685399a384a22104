"""Trains Keras networks from episodes."""
