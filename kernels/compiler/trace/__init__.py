"""From PyTorch calls to a graph."""
