"""Trains many runs of one recipe, on the eager, vmap or native engine."""
