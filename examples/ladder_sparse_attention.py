"""Gain-sparse attention on the ladder, at a context of 256, beside a sliding window of as many pairs.

`--set against=window` compares it with the window, in place of dense attention.
"""

import functools

import torch

from stagebench import Arm, Cyclic, GainGraph, Pattern, ladder, sparse_attention
from stagebench.models import Gpt, RotaryAttention


@functools.cache
def gain_graph(context, seed):
    """As many edges per position as in the built-in study: 51 to 32."""
    return GainGraph.random(context, Cyclic(4), edges=context * 51 // 32, seed=seed).pattern().to_causal()


@functools.cache
def window(context, seed):
    """The nearest pairs."""
    pairs = torch.tril_indices(context, context)
    nearest = (pairs[0] - pairs[1]).argsort(stable=True)[: gain_graph(context, seed).pair_count]
    return Pattern(pairs[:, nearest], (context, context))


class Sparse(RotaryAttention):
    def __init__(self, width, pattern):
        super().__init__(width, context=pattern.shape[0])
        self.pattern = pattern

    def attend(self, q, k, v):
        return sparse_attention(q, k, v, self.pattern)


def gpt_on(pattern_of):
    def gpt(data, width, seed):
        return Gpt(data.outputs, width, attention=lambda width: Sparse(width, pattern_of(data.inputs, seed)))

    return gpt


def study(against="dense", context=256):
    gain, sliding = Arm("gain-sparse", gpt_on(gain_graph)), Arm("sliding window", gpt_on(window))
    ideas, baseline = {"dense": ([gain, sliding], Arm("dense")), "window": (gain, sliding)}[against]
    return ladder(f"sparse_against_{against}", ideas, baseline, context=context)
