"""Agents that plan: tree search, best-first search and random shooting."""
