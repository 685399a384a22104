"""Reads Minari datasets."""

import pathlib


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a file of a Minari dataset."""
    return path.name == 'metadata.json' and b'"total_episodes"' in path.read_bytes()
