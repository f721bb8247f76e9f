"""Launches attention's kernels. On a sparse pattern, Triton's own dispatch takes longer than they do."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .triton_walk import DISGUISE

_VECTOR = 8  # elements; 16 bytes in half precision
_BASE = DISGUISE.value
_KEEP = nullcontext()

_compiled: dict[tuple[Any, ...], Any] = {}


class Variant(NamedTuple):
    """With the operands' types and alignment, it decides which compiled kernel serves."""

    width: int
    rows: int
    warps: int
    stages: int
    has_tiles: bool
    has_dropout: bool


def disguised(*numbers: int) -> tuple[int, ...]:
    return tuple([_BASE + 16 * each for each in numbers])


def matrix(x: Tensor, unit: int = 1) -> tuple[Any, ...]:
    batch, head, position = x.stride()[:3]
    scale = 16 // unit
    return (
        x,
        _BASE + scale * batch,
        _BASE + scale * head,
        _BASE + scale * position,
        _BASE + scale * x.shape[-1],
    )


def launch(
    kernel: Any,
    programs: int,
    variant: Variant,
    heads: Sequence[Tensor | None],
    others: Sequence[Tensor | None],
    *rest: Any,
) -> None:
    """`heads` and `others` become matrices. A row of the former is one position of a head."""
    low_bits = 0
    for x in heads:
        if x is not None:
            batch, head, position, _ = x.stride()
            low_bits |= batch | head | position | x.shape[3]
    unit = 1 if low_bits % _VECTOR else _VECTOR
    matrices = [x if x is None else matrix(x, unit) for x in heads] + [
        x if x is None else matrix(x) for x in others
    ]
    arguments: Any = *matrices, *rest, unit, variant.width, variant.rows
    kinds = [x if x is None else (x[0].dtype, x[0].data_ptr() % 16 == 0) for x in matrices]
    key = kernel, variant, unit, (device := arguments[0][0].get_device()), *kinds
    with _KEEP if device < 0 or device == torch.cuda.current_device() else torch.cuda.device(device):
        if known := _compiled.get(key):
            known[programs, 1, 1](*arguments)
        else:
            _compiled[key] = kernel[programs,](*arguments, num_warps=variant.warps, num_stages=variant.stages)
