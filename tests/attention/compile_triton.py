"""Compiles the launches of a forward and backward pass for real GPUs, and prints one JSON line for each.

A script, since a process that interprets Triton cannot also compile it. It needs no GPU. Each argument is a
case, such as `bfloat16,64,tiles,extras`: the type, the head size, `tiles` or `sparse`, and `extras` (a bias
and dropout) or `plain`.
"""

import sys

import torch
from triton.runtime.jit import JITFunction

from stagebench_kernels.attention import Pattern, triton_backend
from stagebench_kernels.attention.call import Call
from tests.attention.checks import window_with_global_tokens
from tests.gpu.compile_kernels import compile_instead

if __name__ == "__main__":
    JITFunction.run = compile_instead
    for case in sys.argv[1:]:
        dtype, d, kind, extras = case.split(",")
        # Triton compiles arguments that equal 1 into constants, as with a single position.
        length = 2048 if kind == "tiles" else min(int(d), 40)
        pattern = window_with_global_tokens(length, 64, 16) if kind == "tiles" else Pattern.band(length, 1)
        x = torch.zeros(2, 2, length, int(d), dtype=getattr(torch, dtype))
        bias, seeds = (
            torch.zeros(2, 2, n) if extras == "extras" else None for n in (pattern.pair_count, length)
        )
        call = Call(x, x, x, bias, seeds, pattern, 0.5, 0.1)
        triton_backend.backward(call, *triton_backend.forward(call), x, bias is not None)
