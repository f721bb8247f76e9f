"""What mathematics leaves open, and PyTorch settles by version or by machine. It is asked once."""

import itertools
import math
from functools import cache

import torch
from torch import Tensor


@cache
def slopes(function: str, tensors: tuple[float, ...], *numbers: float) -> tuple[float, ...]:
    """The gradient of torch.function(*tensors, *numbers) by each of the tensors."""
    with torch.enable_grad():
        points = [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in tensors]
        return tuple(map(float, torch.autograd.grad(getattr(torch, function)(*points, *numbers), points)))


@cache
def clamp_slopes() -> Tensor:
    """For x and two bounds. The row has a ternary digit for each pair's order; the last is for NaN."""
    table = torch.zeros(28, 3, dtype=torch.float32)
    for points in itertools.product((0.0, 1.0, 2.0), repeat=3):
        first, second, third = ((a > b) + (a >= b) for a, b in itertools.combinations(points, 2))
        table[9 * first + 3 * second + third] = torch.tensor(slopes("clamp", points))
    return table


@cache
def beyond_range(dtype: torch.dtype) -> list[int]:
    """The integers that NaN, a float too large and a float too small are cast to."""
    return torch.tensor([math.nan, math.inf, -math.inf], dtype=torch.float32).to(dtype).tolist()
