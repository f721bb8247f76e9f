"""Turns a graph into Triton kernels that take its step for a whole stack of runs."""
