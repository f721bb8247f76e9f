"""Hands a scheduled graph and a run's tensors to csrc/cpu."""
