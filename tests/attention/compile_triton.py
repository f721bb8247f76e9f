"""Compiles the launches of a forward and backward pass for real GPUs, and prints one JSON line for each.

A script, since a process that interprets Triton cannot also compile it. It needs no GPU.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from stagebench_kernels.attention import Pattern, gpu, triton_kernels
from stagebench_kernels.attention.call import Call

# type, head size, heads, with a bias. Triton compiles arguments that equal 1 into constants.
CASES = [(torch.float32, 64, 2, True), (torch.float16, 24, 2, False), (torch.bfloat16, 1, 1, True)]


def compile_instead_of_launching(kernel):
    def run(*arguments, grid, warmup, **constants):
        for capability in (80, 90):
            target = GPUTarget("cuda", capability, 32)
            backend = make_backend(target)
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            _, *typed = kernel._pack_args(backend, constants, *bind(*arguments, **constants))
            code = triton.compile(ASTSource(kernel, *typed), target=target).asm
            print(json.dumps({"kernel": kernel.__name__, "cubin": len(code["cubin"]), "ptx": code["ptx"]}))

    kernel.run = run


if __name__ == "__main__":
    for kernel in (triton_kernels.forward, triton_kernels.backward_queries, triton_kernels.backward_keys):
        compile_instead_of_launching(kernel)
    for dtype, d, heads, with_bias in CASES:
        pattern = Pattern.band(1 if d == 1 else 40, 2)
        x = torch.zeros(2, heads, pattern.shape[0], d, dtype=dtype)
        call = Call(x, x, x, torch.zeros(2, heads, pattern.pair_count) if with_bias else None, pattern, 0.5)
        gpu.backward(call, *gpu.forward(call), x, with_bias)
