"""The strides and types in which the kernels read and write tensors."""

import torch
from torch import Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)


def unit_stride(x: Tensor) -> Tensor:
    """x, copied only if it is not contiguous along its last dimension."""
    if x.stride(-1) == 1 and not x.is_neg():
        return x
    return x.clone(memory_format=torch.contiguous_format)


def heads_layout(like: Tensor, dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a result [batch, heads, positions, dim].

    Its heads lie side by side if they do in `like`, so that merging them is free.
    """
    batch, heads, positions, _ = like.shape
    _, head_stride, position_stride, _ = like.stride()
    inner = (dim, heads * dim) if 0 < head_stride < position_stride else (positions * dim, dim)
    return (batch, heads, positions, dim), (heads * positions * dim, *inner, 1)


def widened(x: Tensor) -> Tensor:
    """x in its working type and with a unit stride, as the CPU backends read it."""
    return unit_stride(x.float() if x.dtype in HALF_TYPES else x)


def narrowed(result: Tensor, operand: Tensor) -> Tensor:
    return result if result.dtype == operand.dtype else result.to(operand.dtype)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of scores, weights and sums."""
    return torch.float64 if dtype == torch.float64 else torch.float32
