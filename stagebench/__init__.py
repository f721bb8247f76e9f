"""Tells in seconds whether a training idea beats a tuned baseline."""

__version__ = "0.1.0"
