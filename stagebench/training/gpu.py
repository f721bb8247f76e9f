"""What a job asks of a GPU, whatever its engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def free_memory(device: torch.device) -> int:
    """The driver counts the blocks that PyTorch has cached as used, though the next job can have them."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns TF32 off. By default cuDNN has it and cuBLAS does not, and the engines use them differently."""
    if device.type != "cuda":
        yield
        return
    backends: Any = torch.backends
    settings = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    before = conv, _, products, on_cpu = [each.fp32_precision for each in settings]
    # These older switches set the newer ones too. PyTorch raises where it finds the two kinds at odds.
    backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        backends.cudnn.allow_tf32 = conv == "tf32"
        if products == "tf32":
            torch.set_float32_matmul_precision("medium" if on_cpu == "bf16" else "high")
        for each, precision in zip(settings, before, strict=True):
            each.fp32_precision = precision
