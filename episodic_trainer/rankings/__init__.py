"""The record that a sweep keeps on disk, and the ranking read from it, for sweeps and reports alike."""
