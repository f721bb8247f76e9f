"""The public function."""

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .pattern import Pattern
from .reference import reference_attention


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """softmax(scale * q kᵀ + bias) v over the pairs of `pattern` alone."""
    operands = (q, k, v) if bias is None else (q, k, v, bias)
    if has_torch_function(operands):
        return handle_torch_function(sparse_attention, operands, q, k, v, pattern, bias=bias, scale=scale)
    return reference_attention(q, k, v, pattern.pairs, bias, q.shape[-1] ** -0.5 if scale is None else scale)
