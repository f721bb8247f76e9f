"""Running products, and running sums of exponentials."""

import torch

from ...ops.scans import cumprod, logcumsumexp
from ...ops.value import Value
from .arithmetic import cast
from .scatters import as_vector
from .table import lowers


@lowers("cumprod")
def cumulative_product(x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    products = cumprod(as_vector(cast(x, dtype or x.dtype)), dim).reshape(*x.shape)
    return cast(products, dtype or products.dtype)


lowers("logcumsumexp")(lambda x, dim: logcumsumexp(as_vector(x), dim).reshape(*x.shape))
