"""Saved runs: their file, and how to tell whether they still belong to a study."""
