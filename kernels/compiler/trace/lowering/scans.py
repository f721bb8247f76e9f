"""Running products, and running sums of exponentials."""

from typing import Any

import torch
from torch import Tensor

from ...ops.scans import cumprod, logcumsumexp
from ...ops.value import Value
from .arithmetic import cast
from .scatters import as_vector
from .table import composes, lowers, require


@lowers("cumprod")
def cumulative_product(x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    products = cumprod(as_vector(cast(x, dtype or x.dtype)), dim).reshape(*x.shape)
    return cast(products, dtype or products.dtype)


@composes("prod")
def product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    require(x.numel(), "no elements")
    if dim is None or not x.ndim:
        return x.flatten().cumprod(0, dtype=dtype)[-1].clone()
    last = x.cumprod(dim, dtype=dtype).select(dim, -1).clone()
    return last.unsqueeze(dim) if keepdim else last


lowers("logcumsumexp")(lambda x, dim: logcumsumexp(as_vector(x), dim).reshape(*x.shape))
