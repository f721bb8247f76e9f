"""The `compare` command: from tables of results to the verdicts of a report."""

from .cli import main

__all__ = ["main"]
