"""The version. setup.py and the command's parser read it without importing the rest of the package."""

__version__ = '0.2.0'
