"""Puzzles whose moves can be undone: sliding tiles and Rubik's cube."""
