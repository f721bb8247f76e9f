"""What every backend takes."""

from typing import NamedTuple

from torch import Tensor

from .pattern import Pattern

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]  # of q, k, v and the bias


class Call(NamedTuple):
    """Checked operands, none of them empty.

    A backend is a module with `forward(call) -> (out, saved)` and
    `backward(call, out, saved, grad_out, bias_needs_grad) -> Gradients`. Only the backend reads `saved`.
    """

    q: Tensor  # [batch, heads, queries, d]
    k: Tensor  # [batch, heads, keys, d]
    v: Tensor  # [batch, heads, keys, dv]
    bias: Tensor | None  # [batch, heads, pairs], in the working type
    pattern: Pattern
    scale: float
