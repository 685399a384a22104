"""The buffer's compiled loops. Every index in them is checked."""
