"""Gin configs: the only package that imports gin."""
