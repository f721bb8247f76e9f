"""Running sums and products."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...ops.reductions import cumsum
from ...ops.scans import cumprod, logcumsumexp
from ...ops.value import Value
from .arithmetic import in_type
from .rules import composes, lowers, require


def _scanned(scan: Callable[[Value, int], Value], x: Value, dim: int, *, dtype: Any = None) -> Value:
    return in_type(lambda x: scan(x.atleast_1d(), dim).reshape(*x.shape), x, dtype)


for _scan in (cumsum, cumprod, logcumsumexp):
    lowers(_scan.__name__)(partial(_scanned, _scan))


@composes("prod")
def product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    require(x.numel(), "no elements")
    if dim is None or not x.ndim:
        return x.flatten().cumprod(0, dtype=dtype)[-1].clone()
    last = x.cumprod(dim, dtype=dtype).select(dim, -1).clone()
    return last.unsqueeze(dim) if keepdim else last
