"""Turns episodes into training steps. Knows networks only by protocol."""
