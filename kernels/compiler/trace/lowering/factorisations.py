"""Optimisers such as SOAP factorise many small matrices, on which LAPACK is slow. All else is foreign."""

from typing import Any

import torch

from ...ops.value import Value
from .rules import lowers, require

_MOST_ELEMENTS = 1 << 15


@lowers(torch.linalg.qr)
def qr(x: Value, mode: str = "reduced") -> Any:
    is_small = x.rank == 2 and x.shape[0] >= x.shape[1] and x.size <= _MOST_ELEMENTS
    require(is_small and mode == "reduced" and x.dtype is torch.float32, "this shape or mode")
    require(not (x.tracked and x.builder.tracking), "a gradient")
    return vars(torch.return_types)["linalg_qr"](x.builder.emit("qr", x))
