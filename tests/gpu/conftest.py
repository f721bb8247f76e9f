import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


@pytest.fixture
def triton_device():
    """A real GPU if there is one, or else Triton's interpreter on CPU tensors."""
    pytest.importorskip("triton")
    return "cuda" if torch.cuda.is_available() else "cpu"
