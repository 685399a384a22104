"""Plays agents in environments, batching their network calls."""
