"""Compiles a plan's kernels, and launches them on a stack's tensors."""

import functools
import hashlib
import linecache
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ...attention import triton_backend
from ...attention.call import Call
from ...attention.pattern import Pattern
from ...resources import usable_cores
from ..ir.graph import Instruction, is_wide
from . import tiles
from .plan import Kernel, Plan

_OPTIONS = {"num_warps": 4, "num_stages": 3}  # with 8 warps, Triton 3.6 made a kernel that left its memory

Buffers = Mapping[int, Tensor]  # each [runs, elements], with adjacent elements


class Program:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._patterns = {each: _pattern_of(each) for each in plan.launches if isinstance(each, Instruction)}
        self._last_use = {
            buffer: place for place, each in enumerate(plan.launches) for buffer in _buffers_of(each)
        }
        self._is_compiled = False

    def run(self, given: Buffers) -> None:
        """`given` has the graph's inputs, and room for its results."""
        with torch.cuda.device_of(given[self.plan.graph.loss.buffer]):
            if not self._is_compiled:
                self._compile(given)
            for launch, tensors in self._with_tensors(given):
                if isinstance(launch, Kernel):
                    grid = (launch.programs * len(tensors[0]),)
                    _jitted(launch.source)[grid](*tensors, _strides(tensors), **_OPTIONS)
                else:
                    _attend(launch, self._patterns[launch], tensors)

    def _compile(self, given: Buffers) -> None:
        """On all cores, where the first launches would compile one kernel after another."""

        def compile_one(source: str, tensors: list[Tensor]) -> None:
            with torch.cuda.device_of(tensors[0]):
                if kernel := _jitted(source).warmup(*tensors, _strides(tensors), grid=(1,), **_OPTIONS):
                    kernel[1, 1, 1]  # builds its launcher

        launches = self._with_tensors({buffer: tensor[:1] for buffer, tensor in given.items()})
        distinct = {each.source: tensors for each, tensors in launches if isinstance(each, Kernel)}
        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(compile_one, distinct, distinct.values()))
        self._is_compiled = True

    def _with_tensors(self, given: Buffers) -> Iterator[tuple[Kernel | Instruction, list[Tensor]]]:
        """Each other buffer lives from its first launch to its last, so PyTorch can reuse its memory."""
        graph, alive = self.plan.graph, dict(given)
        like = given[graph.loss.buffer]
        for place, launch in enumerate(self.plan.launches):
            for buffer in set(_buffers_of(launch)) - alive.keys():
                size, dtype = graph.buffers[buffer]
                alive[buffer] = like.new_empty(
                    (len(like), size), dtype=torch.int64 if is_wide(dtype) else None
                )
            yield launch, [alive[buffer] for buffer in _buffers_of(launch)]
            alive = {buffer: x for buffer, x in alive.items() if self._last_use.get(buffer, 0) > place}


def _buffers_of(launch: Kernel | Instruction) -> tuple[int, ...]:
    return launch.buffers if isinstance(launch, Kernel) else tuple(view.buffer for view in launch.views)


def _strides(tensors: list[Tensor]) -> tuple[int, ...]:
    return tuple(tensor.stride(0) for tensor in tensors)


@functools.cache
def _jitted(source: str) -> Any:
    filename = f"<stagebench {hashlib.sha1(source.encode()).hexdigest()}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename  # Triton reads it back
    defined: dict[str, Any] = {}
    exec(
        compile(source, filename, "exec"),
        {"__name__": __name__, "tl": tl, "tiles": tiles, "libdevice": libdevice},
        defined,
    )
    return triton.jit(*defined.values())


def _pattern_of(attention: Instruction) -> Pattern:
    queries, keys = (view.shape[2] for view in attention.reads[:2])
    return Pattern.from_mask(np.tri(queries, keys, 0 if attention.attribute("causal") else keys, bool))


def _attend(instruction: Instruction, pattern: Pattern, tensors: list[Tensor]) -> None:
    """The runs are folded into the batch. A result that cannot be folded raises, as a copy would lose it."""
    stacked = [
        x.as_strided((len(x), *view.shape), (x.stride(0), *view.strides), x.storage_offset() + view.offset)
        for x, view in zip(tensors, instruction.views, strict=True)
    ]
    inputs = len(instruction.reads)
    q, k, v, *others = (x.flatten(0, 1).float() for x in stacked[:inputs])
    results = [x.view(-1, *x.shape[2:]) for x in stacked[inputs:]]
    call = Call(q, k, v, None, None, pattern, instruction.attribute("scale"))
    if instruction.op == "attention":
        triton_backend.forward_into(call, *results)
    else:
        (out, stats, grad_out), (grad_q, grad_k, grad_v) = others, results
        triton_backend.backward_into(call, out, stats, grad_out, (grad_q, grad_k, grad_v, None))
