"""Inputs, targets, masks and weights (episode to array), and transforms (rows to rows)."""
