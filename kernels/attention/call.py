"""What every backend takes."""

from typing import NamedTuple

from torch import Tensor

from .pattern import Pattern

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]  # of q, k, v and the bias


class Call(NamedTuple):
    """Checked operands, none of them empty. The first four get gradients.

    A backend is a module with `forward(call) -> (out, saved)` and
    `backward(call, out, saved, grad_out, bias_needs_grad) -> Gradients`. Only the backend reads `saved`,
    which is [batch, heads, saved_length(call)] in the working type.
    """

    q: Tensor  # [batch, heads, queries, d]
    k: Tensor  # [batch, heads, keys, d]
    v: Tensor  # [batch, heads, keys, dv]
    bias: Tensor | None  # [batch, heads, pairs], in the working type
    seeds: Tensor | None  # [batch, heads, queries] in fp32, for dropout: see reference.py
    pattern: Pattern
    scale: float
    dropout_p: float = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether nothing is done to single pairs, so that a mask can stand for the pattern."""
        return self.bias is None and self.seeds is None
