"""Kernels for a stack of models on a GPU, each beside its reference. The first axis is the stack's."""
