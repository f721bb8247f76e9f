"""PyTorch's sparse tensors, as the dense ones that they consist of."""

import torch
from torch import Tensor


def dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """They share its memory. The values come last."""
    if tensor.layout == torch.strided:
        return (tensor,)
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
