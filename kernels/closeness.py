"""The one test of whether two computations agree."""

from typing import Any

import torch
from torch import Tensor


def is_close(found: Tensor, expected: Tensor, allowed: Any, by_row: bool = False) -> bool:
    """Whether their distance is no more than that, as a whole or in each row. NaN matches only NaN."""
    return found.shape == expected.shape and bool((distance(found, expected, by_row) <= allowed).all())


def distance(found: Tensor, expected: Tensor, by_row: bool = False) -> Tensor:
    found, expected = _as_floats(found), _as_floats(expected)
    if (result := length(difference := found - expected, by_row)).isfinite().all():
        return result
    same = (found == expected) | (found.isnan() & expected.isnan())  # a buffer may hold infinity
    return length(difference.masked_fill(same, 0), by_row)


def norm(tensor: Tensor, by_row: bool = False) -> Tensor:
    """Of its finite elements."""
    result = length(tensor, by_row)
    return result if result.isfinite().all() else length(_as_floats(tensor).nan_to_num(0, 0, 0), by_row)


def length(tensor: Tensor, by_row: bool = False) -> Tensor:
    """In double precision, where the squares of float32 neither overflow nor vanish."""
    rows = _as_floats(tensor)[..., None].flatten(int(by_row))
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.promote_types(rows.dtype, torch.float64))


def _as_floats(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()
