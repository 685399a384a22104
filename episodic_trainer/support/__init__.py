"""Plumbing: saved files, text, lazy imports, locks and seeds."""
