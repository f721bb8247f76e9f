"""Stacks, grids, diagonals and differences, made of views and simpler calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.strides import broadcast_shape
from ..calls import listed
from .rules import composes, require


def _at_least(rank: int, *tensors: Any) -> Any:
    def raised(x: Tensor) -> Tensor:
        for axis in (0, 0, 2)[x.ndim : rank]:
            x = x.unsqueeze(axis)
        return x

    alone = len(tensors) == 1 and isinstance(tensors[0], Tensor)
    return raised(tensors[0]) if alone else tuple(map(raised, listed(tensors)))


for _rank in (1, 2, 3):
    composes(getattr(torch, f"atleast_{_rank}d"))(partial(_at_least, _rank))

composes(torch.hstack)(lambda tensors: torch.cat(_at_least(1, tensors), int(tensors[0].ndim > 1)))
composes(torch.vstack, torch.row_stack)(lambda tensors: torch.cat(_at_least(2, tensors)))
composes(torch.dstack)(lambda tensors: torch.cat(_at_least(3, tensors), 2))
composes(torch.column_stack)(
    lambda tensors: torch.cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in tensors], 1)
)
composes("fliplr")(lambda x: x.flip(1))
composes("flipud")(lambda x: x.flip(0))
composes(F.channel_shuffle)(
    lambda x, groups: x.unflatten(1, (groups, x.shape[1] // groups)).transpose(1, 2).flatten(1, 2).clone()
)


def _copy_of(view: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    views = view(*args, **kwargs)
    return views.clone() if isinstance(views, Tensor) else tuple([each.clone() for each in views])


_VIEWS = (
    "diagonal expand narrow permute split split_with_sizes squeeze t transpose unbind unfold unsqueeze view"
)
for _name in _VIEWS.split():
    composes(f"{_name}_copy")(partial(_copy_of, getattr(Tensor, _name)))


@composes(torch.broadcast_tensors)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = broadcast_shape(*(tuple(x.shape) for x in tensors))
    return tuple([x if x.shape == shape else x.expand(shape) for x in tensors])


@composes("tile")
def tile(x: Tensor, *counts: Any, dims: Sequence[int] = ()) -> Tensor:
    repeats = listed(counts) or dims
    return x.repeat((*[1] * (x.ndim - len(repeats)), *repeats))


@composes("rot90")
def quarter_turns(x: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    flipped = x.flip(list([[], dims[1:], dims, dims[:1]][k % 4]))
    return flipped.transpose(*dims) if k % 2 else flipped


@composes("sum_to_size")
def sum_to_size(x: Tensor, *size: Any) -> Tensor:
    shape = tuple(listed(size))
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis in range(x.ndim) if padded[axis] != x.shape[axis]]
    return (x.sum(axes) if axes or not shape else x).reshape(shape)


@composes(torch.meshgrid)
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    lines = listed(tensors)
    if indexing == "xy" and len(lines) > 1:
        second, first, *others = meshgrid(lines[1], lines[0], *lines[2:])
        return first, second, *others
    shape = [x.numel() for x in lines]
    return tuple(
        [x.reshape(x.numel(), *[1] * (len(lines) - n - 1)).expand(shape) for n, x in enumerate(lines)]
    )


@composes(torch.cartesian_prod)
def cartesian_product(*tensors: Tensor) -> Tensor:
    return torch.stack([x.flatten() for x in meshgrid(tensors)], 1) if len(tensors) > 1 else tensors[0]


@composes(torch.combinations)
def combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    return x[torch.combinations(torch.arange(len(x)), r, with_replacement)] if r else x.new_empty(0)


@composes("diag_embed")
def diagonal_matrices(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side = x.shape[-1] + abs(offset)
    matrices = x.new_zeros((*x.shape[:-1], side, side))
    matrices.diagonal(offset, -2, -1).copy_(x)
    return matrices.movedim((-2, -1), (dim1, dim2))


composes("diagflat")(lambda x, offset=0: diagonal_matrices(x.flatten(), offset))
composes("diag")(
    lambda x, diagonal=0: diagonal_matrices(x, diagonal) if x.ndim == 1 else x.diagonal(diagonal).clone()
)


@composes(torch.block_diag)
def block_diagonal(*tensors: Tensor) -> Tensor:
    blocks, start, rows = _at_least(2, tensors), 0, []
    width = sum(block.shape[1] for block in blocks)
    for block in blocks:
        rows.append(F.pad(block, (start, width - start - block.shape[1])))
        start += block.shape[1]
    return torch.cat(rows)


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the last, and all but the first."""
    count = max(x.shape[dim] - 1, 0)
    return x.narrow(dim, 0, count), x.narrow(dim, x.shape[dim] - count, count)


@composes("diff")
def differences(
    x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if not n:
        return x.clone()
    parts = [part for part in (prepend, x, append) if part is not None]
    x = torch.cat(parts, dim) if len(parts) > 1 else x
    for _ in range(n):
        before, after = _neighbours(x, dim)
        x = after != before if x.dtype == torch.bool else after - before
    return x


def _trapezoids(total: str, y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    dim = dim % y.ndim - y.ndim
    if x is not None:
        x = x.reshape(len(x), *[1] * (-dim - 1)) if x.ndim == 1 else x[(None,) * (y.ndim - x.ndim)]
        require(x.ndim == y.ndim, "more axes in `x` than in `y`")
    before, after = _neighbours(y, dim)
    return getattr((before + after) * (dx if x is None else x.diff(dim=dim)), total)(dim) / 2


composes(torch.trapezoid, torch.trapz)(partial(_trapezoids, "sum"))
composes(torch.cumulative_trapezoid)(partial(_trapezoids, "cumsum"))
