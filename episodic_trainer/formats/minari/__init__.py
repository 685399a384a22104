"""Minari datasets: reading their three storages, and writing HDF5."""
