"""The memory layouts that the kernels read and write."""

import torch
from torch import Tensor


def unit_stride(x: Tensor) -> Tensor:
    """x, copied only if it is not contiguous along its last dimension."""
    if x.stride(-1) == 1 and not x.is_neg():
        return x
    return x.clone(memory_format=torch.contiguous_format)


def empty_heads(like: Tensor, dim: int) -> Tensor:
    """[batch, heads, positions, dim]. Heads lie side by side if they do in `like`, so merging them is free."""
    batch, heads, positions, _ = like.shape
    if 0 < like.stride(1) < like.stride(2):
        strides = (positions * heads * dim, dim, heads * dim, 1)
        return like.new_empty_strided((batch, heads, positions, dim), strides)
    return like.new_empty((batch, heads, positions, dim))


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of scores, weights and sums."""
    return torch.float64 if dtype == torch.float64 else torch.float32
