"""What a job asks of a GPU, whatever its engine."""

from collections.abc import Iterator
from contextlib import contextmanager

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
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = {each: each.fp32_precision for each in (cudnn.conv, cudnn.rnn, matmul)}  # type: ignore[attr-defined]
    # These older switches set the newer ones too. PyTorch raises where it finds the two kinds at odds.
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        conv, _, products = before.values()
        cudnn.allow_tf32, matmul.allow_tf32 = conv == "tf32", products == "tf32"
        for each, precision in before.items():
            each.fp32_precision = precision
