"""What the three gain-sparse studies share: a transformer layer, and the pattern that makes it sparse."""

import functools

import torch.nn.functional as F
from torch import nn

from stagebench import Cyclic, GainGraph, sparse_attention


@functools.lru_cache(32)
def gain_pattern(positions, seed):
    """As many edges per position as in the built-in study: 51 to 32."""
    return GainGraph.random(positions, Cyclic(4), edges=positions * 51 // 32, seed=seed).pattern()


class Layer(nn.Module):
    """Pre-norm, on [batch, positions, width]. Without a pattern, every position attends to every other."""

    def __init__(self, width, heads, pattern=None, causal=False):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.pattern = pattern.to_causal() if causal and pattern else pattern
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2).chunk(3, dim=1)
        if self.pattern is None:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        else:
            attended = sparse_attention(q, k, v, self.pattern)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)
