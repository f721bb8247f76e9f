"""A stand-in for a GPU, on which the code around the kernels runs unchanged, and with real values."""
