"""A stand-in for a GPU, on which the code around the kernels runs unchanged, and with real values."""

import os

os.environ["TRITON_INTERPRET"] = "0"  # a parent process may have asked for it, and launches are caught here
