"""Multi-head self-attention over a pattern."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import InputError
from .function import sparse_attention
from .pattern import Pattern


class SparseSelfAttention(nn.Module):
    """nn.MultiheadAttention(embed_dim, num_heads, batch_first=True) on one input, restricted to a pattern.

    It has that module's parameters, so each loads the other's state dict, and from the same seed both
    start with the same weights. `bias` says whether the two projections have one.
    """

    def __init__(self, embed_dim: int, num_heads: int, pattern: Pattern, bias: bool = True) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise InputError(f"embed_dim {embed_dim} is not a positive multiple of num_heads {num_heads}")
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.pattern = pattern
        self.in_proj_weight = nn.Parameter(torch.empty(3 * embed_dim, embed_dim))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * embed_dim)) if bias else None
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias=bias)
        nn.init.xavier_uniform_(self.in_proj_weight)
        if bias:
            nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Tensor, pair_bias: Tensor | None = None) -> Tensor:
        """x is [..., positions, embed_dim], as is the result. `pair_bias` is [heads, pairs]."""
        if x.dim() < 2 or x.shape[-1] != self.embed_dim:
            raise InputError(f"x must have the shape [..., positions, {self.embed_dim}], not {list(x.shape)}")
        packed = F.linear(x, self.in_proj_weight, self.in_proj_bias)
        heads = packed.view(*x.shape[:-1], 3 * self.num_heads, self.embed_dim // self.num_heads)
        q, k, v = heads.transpose(-3, -2).chunk(3, dim=-3)
        mixed = sparse_attention(q, k, v, self.pattern, bias=pair_bias)
        return self.out_proj(mixed.transpose(-3, -2).reshape(x.shape))

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, {self.pattern}"
