"""The training data as tensors of rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench_kernels.errors import InputError


def as_columns(data: Any, device: torch.device) -> tuple[Tensor, ...]:
    """Contiguous tensors of one length. NumPy's floats become PyTorch's default type, its integers int64."""
    data = getattr(data, "tensors", data)  # a TensorDataset
    if isinstance(data, Tensor | np.ndarray):
        data = (data,)
    if not isinstance(data, tuple | list) or not data:
        raise InputError(f"the data must be a tuple of tensors, such as (x, y), not {_describe(data)}")
    columns = tuple(
        as_tensor(column, f"data[{index}]").to(device).contiguous() for index, column in enumerate(data)
    )
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise InputError(f"the data's tensors must have the same number of rows, but have {lengths}")
    if not lengths[0]:
        raise InputError("the data has no rows")
    return columns


def as_tensor(column: Any, what: str) -> Tensor:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        dtype = {"b": torch.bool, "f": torch.get_default_dtype()}.get(column.dtype.kind, torch.int64)
        column = torch.from_numpy(np.array(column, order="C")).to(dtype)
    if not isinstance(column, Tensor) or column.dim() == 0:
        raise InputError(f"{what} must be a tensor or numeric array of rows, not {_describe(column)}")
    return column.detach()


def _describe(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"one of type {value.dtype} and shape {list(value.shape)}"
    return "an empty one" if isinstance(value, tuple | list) and not value else type(value).__name__
