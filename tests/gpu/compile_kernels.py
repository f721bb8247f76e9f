"""Compiles the stack's kernels for real GPUs, and prints one JSON line for each.

A script, since a process that interprets Triton cannot also compile it. It needs no GPU. Its arguments
are the widths of the scans.
"""

import json
import re
import subprocess
import sys
import tempfile
import typing

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from stagebench_kernels.stacked.draws import Distribution, triton_draw
from stagebench_kernels.stacked.recurrent import triton_scan


def compile_instead(kernel, *arguments, grid, warmup, **constants):
    for capability in (80, 90):
        target = GPUTarget("cuda", capability, 32)
        backend = make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *typed = kernel._pack_args(backend, constants, *bind(*arguments, **constants))
        code = triton.compile(ASTSource(kernel, *typed), target=target, options=vars(options)).asm
        with tempfile.NamedTemporaryFile() as file:
            file.write(code["cubin"])
            file.flush()
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
            )
        used = {name.lower(): int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
        print(json.dumps({"kernel": kernel.__name__, "target": capability, **used}))


if __name__ == "__main__":
    JITFunction.run = compile_instead
    for kind in typing.get_args(Distribution):
        triton_draw(kind, torch.zeros(2, dtype=torch.int64), 0, 100, 0.5)
    for parts in (1, 2):
        for width in map(int, sys.argv[1:]):
            gates = (2 + parts) * width
            shapes = (2, 3, 4, gates), (2, gates, width), (2, gates), (2, parts, 4, width)
            triton_scan(*[torch.zeros(shape, requires_grad=True) for shape in shapes]).sum().backward()
